"""The indexer's kernels on awkward steps and values, and their batch invariance."""

from dataclasses import replace

import pytest
import torch

from finback.ops.operands import PADDING_END
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton import indexer
from finback.ops.triton.backend import TritonOps
from support.twins import cases


def operands(twins, spans):
    """Returns the arguments of `Ops.indexer_topk` for a step of (start, length) spans."""
    config, step = twins.config, twins.step(spans)
    num_tokens = len(step.places)
    return (
        twins.inputs(num_tokens, config.index_heads * config.index_dim),
        twins.normal(num_tokens, config.index_heads),
        twins.cos_sin(step, 4).token,
        twins.paged(step, 4, config.index_dim, twins.key_codec),
        step,
    )


def assert_chooses_as_the_reference(twins, queries, *rest):
    """A near-tie, or a query's value on the edge of two roundings, may change a few entries."""
    found = twins.kernels.indexer_topk(queries, *rest)
    expected = twins.reference.indexer_topk(queries.float(), *rest)
    visible = (rest[-1].places[:, :1] + 1) // 4
    listed = torch.arange(found.shape[1], device=twins.device) < visible
    assert ((found != expected) & listed).any(1).sum() <= 1 + len(found) // 20
    for ours, theirs, own in zip(found, expected, listed, strict=True):
        assert len({*theirs[own].tolist()} - {*ours[own].tolist()}) <= len(own) // 100


@pytest.mark.parametrize(("twins", "length"), cases([3], [3, 100], simd=[3]), indirect=["twins"])
def test_queries_and_keys_of_any_size(twins, length):
    """Queries have an RMS of 1,000 or 0.01 with outliers, and key blocks differ by 2 ** 12."""
    queries, weights, cos_sin, keys, step = operands(
        twins, [(20 * twins.config.index_top_k, length)]
    )
    sizes = torch.where(twins.integers(2, length, 1) == 0, 1000, 0.01)
    queries = sizes * twins.normal(*queries.shape)
    queries[:, ::1000] *= 100
    queries[0, 126:128] = 65_504  # RoPE takes one of these past the largest f16
    queries = queries.clamp(-65_504, 65_504).to(twins.input_dtype)
    keys.exponents.add_(twins.integers(13, *keys.exponents.shape, dtype=torch.uint8)).sub_(6)
    assert_chooses_as_the_reference(twins, queries, weights, cos_sin, keys, step)


@pytest.mark.parametrize(("twins", "length"), cases([2], [2, 45]), indirect=["twins"])
def test_slabs_that_cut_spans_in_a_padded_step(twins, length, monkeypatch):
    """As in a graph, the step reaches further than any span, and ends with padding."""
    edge = 4 * twins.config.index_top_k  # from here on, a token soon sees more than top-k entries
    spans = [(edge + 2, length), (9 * edge, 1), (3, 1), (3 * edge + 509, length), (0, 2)]
    *inputs, step = operands(twins, spans)
    step.places[-2:] = torch.tensor([0, 0, 0, PADDING_END], device=twins.device)
    step = replace(step, reach=2**16 - 1)
    monkeypatch.setattr(indexer, "MAX_SLAB_SCORES", (length + 1) * 2**14)
    assert_chooses_as_the_reference(twins, *inputs, step)


@pytest.mark.parametrize(("twins", "depth"), cases([200], [2100, 33_000]), indirect=["twins"])
def test_a_token_gets_the_same_ranks_in_any_small_step(twins, depth, monkeypatch):
    """Ranks are compared too, since a change in their last bits seldom changes the entries."""
    select, seen = indexer.select_topk, []

    def select_and_keep(launch, ranks, *rest, **options):
        seen.append(ranks.view(torch.int32).clone())
        select(launch, ranks, *rest, **options)

    monkeypatch.setattr(indexer, "select_topk", select_and_keep)
    # The interpreter is slow, so there the other streams are too short to be scored.
    others = 0 if twins.device.type == "cpu" else depth
    streams = [(others + stream, 1) for stream in range(58)]
    queries, weights, cos_sin, keys, step = operands(twins, [(depth - 3, 6), *streams])

    def choice(rows):
        own = replace(step, tokens=step.tokens[rows], places=step.places[rows])
        chosen = twins.kernels.indexer_topk(queries[rows], weights[rows], cos_sin[rows], keys, own)
        row = rows.index(3)
        return chosen[row].tolist(), seen.pop()[row, : (depth + 1) // 4].tolist()

    alone = choice([3])
    assert choice([0, 1, 2, 3, 4, 5]) == alone
    assert choice([*range(6, 14), 3]) == alone
    assert choice([*range(6, 36), 3, 4]) == alone
    assert choice([*range(6, 64), *range(6)]) == alone


@pytest.mark.parametrize(("twins", "length"), cases([], [3, 70]), indirect=["twins"])
def test_fewer_heads_and_entries_than_flash(twins, length):
    twins.config = replace(twins.config, index_heads=5, index_top_k=24)
    twins.kernels = TritonOps(twins.config, twins.device, twins.kernels.launch.target)
    twins.reference = ReferenceOps(twins.config, twins.device)
    assert_chooses_as_the_reference(twins, *operands(twins, [(97, length), (1000, 1)]))
