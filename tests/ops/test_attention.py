"""The kernels that make, select and attend to KV entries, against the reference."""

import pytest
import torch

from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import Compressor, PagedKV, Recent
from finback.ops.reference.attention import index_scores
from finback.ops.reference.rounding import Fp4Keys, Fp8Entries, rounded
from finback.ops.triton.topk import select_topk
from support.twins import cases, error

# Spans as (start, length): at the start, across the edges of groups, pages and rings, and deep.
SPANS = {
    "decode": [(0, 1), (127, 1), (515, 1)],
    "mixed": [(0, 5), (126, 4), (383, 1)],
    "prefill": [(0, 60), (250, 8)],
    "long": [(0, 70), (2046, 3)],
    "deep-decode": [(0, 1), (127, 1), (2050, 2), (8191, 1), (70_001, 3)],
    "batch": [(131 * seq * seq, 1 + seq % 3) for seq in range(14)] + [(255, 1)],
    "deep-prefill": [(0, 300), (2000, 400), (20_479, 1)],
    "last": [(2**20 - 2, 2)],
}
with_spans = pytest.mark.parametrize(
    ("twins", "spans"),
    cases(
        ["decode", "mixed", "prefill"],
        ["deep-decode", "batch", "deep-prefill", "last"],
        simd=["mixed", "long"],
    ),
    indirect=["twins"],
)


def assert_same_rounding(found, expected):
    """A value on the edge of two roundings may go either way, by one step."""
    assert (found != expected).float().mean() < 2e-3
    assert error(found, expected) < 0.06


@with_spans
def test_rms_norm_and_window_kv(twins, spans):
    config, step = twins.config, twins.step(SPANS[spans])
    both = 1000 * twins.inputs(len(step.places), config.q_rank + config.head_dim).float()
    q, kv = both.split([config.q_rank, config.head_dim], dim=1)
    gain = twins.normal(config.q_rank)
    assert error(twins.kernels.rms_norm(q, gain), twins.reference.rms_norm(q, gain)) < 5e-4

    operands = (kv, twins.normal(config.head_dim), twins.cos_sin(step, 4).token)
    assert_same_rounding(twins.kernels.window_kv(*operands), twins.reference.window_kv(*operands))


@pytest.mark.parametrize(("kind", "ratio"), [("kv", 4), ("kv", 128), ("keys", 4)])
@with_spans
def test_compress(twins, spans, kind, ratio):
    config, step = twins.config, twins.step(SPANS[spans])
    width = config.head_dim if kind == "kv" else config.index_dim
    codec = twins.kv_codec if kind == "kv" else twins.key_codec
    groups = 2 if ratio == 4 else 1
    values, gates = (
        twins.recent(step, groups * ratio + SPARE_POSITIONS, groups * width) for _ in "ab"
    )
    compressor = Compressor(ratio, twins.normal(ratio, groups * width), twins.normal(width))
    before, stored = twins.paged(step, ratio, width, codec), []
    for ops in (twins.kernels, twins.reference):
        paged = PagedKV(before.values.clone(), before.exponents.clone(), ratio)
        compress = getattr(ops, f"compress_{kind}")
        compress(values, gates, compressor, twins.cos_sin(step, ratio).group, paged, step)
        stored.append(codec.decode(paged.values, paged.exponents).flatten(0, 1))

    old = codec.decode(before.values, before.exponents).flatten(0, 1)
    found, expected = ((entries != old).any(1) for entries in stored)
    assert torch.equal(found, expected)
    assert expected.sum() == ((step.places[:, 0] + 1) % ratio == 0).sum() > 0
    assert_same_rounding(stored[0][found], stored[1][expected])


@with_spans
def test_indexer_topk(twins, spans):
    config, step = twins.config, twins.step(SPANS[spans])
    num_tokens, top_k = len(step.places), config.index_top_k
    queries = twins.inputs(num_tokens, config.index_heads * config.index_dim)
    keys = twins.paged(step, 4, config.index_dim, twins.key_codec)
    operands = (
        twins.normal(num_tokens, config.index_heads),
        twins.cos_sin(step, 4).token,
        keys,
        step,
    )
    operands[0][-1] = 0  # every score ties
    found = twins.kernels.indexer_topk(queries, *operands)
    expected = twins.reference.indexer_topk(queries.float(), *operands)

    listed = torch.arange(top_k, device=twins.device) < (step.places[:, :1] + 1) // 4
    differs = ((found != expected) & listed).any(1)
    assert not differs[-1]
    # Selections may differ only where a query's rounding or a near-tie went the other way.
    assert differs.sum() <= 1 + num_tokens // 20
    for run, scores in index_scores(config, queries.float(), *operands, twins.key_codec):
        for ours, theirs, token_scores in zip(
            found[run.rows], expected[run.rows], scores, strict=True
        ):
            if (visible := token_scores[token_scores.isfinite()]).numel() > top_k:
                assert (ours.diff() > 0).all()
                shortfall = visible[theirs.long()].min() - visible[ours.long()].min()
                assert shortfall <= 0.05 * visible.std()


@pytest.mark.parametrize(
    ("twins", "count"), cases([25, 257, 2100], [513, 4097, 262_143]), indirect=["twins"]
)
def test_select_topk_is_stable(twins, count):
    """It matches a stable sort, even on ranks that defeat its folding: clustered or mostly tied."""
    top_k, width = twins.config.index_top_k, -(-count // 128) * 128
    number, noise = torch.arange(width, device=twins.device), twins.integers(2**30, width)
    ranks = 1 + torch.stack(
        [
            noise,
            noise % 3,
            0 * noise,
            number,
            width - number,
            noise % 999 + 2**30 * (number % 16 == 0),
        ]
    )
    ranks[:, count:] = 0
    expected = ranks[:, :count].sort(descending=True, stable=True).indices[:, :top_k].sort().values
    places = torch.full((len(ranks), 4), 4 * count - 1, dtype=torch.int32, device=twins.device)
    topk_indices = twins.integers(1, len(ranks), top_k)
    select_topk(twins.kernels.launch, ranks.int().view(torch.uint32), places, 4, topk_indices)
    assert torch.equal(topk_indices.long(), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("twins", "position"), cases([200], [30_000], [200]), indirect=["twins"])
def test_nan_scores_still_select_real_entries(twins, position):
    config, step = twins.config, twins.step([(position, 1)])
    queries = twins.inputs(1, config.index_heads * config.index_dim)
    keys = twins.paged(step, 4, config.index_dim, twins.key_codec)
    highest_nan = (twins.integers(1, 1, config.index_heads) + 0x7FFFFFFF).view(torch.float32)
    topk_indices = twins.kernels.indexer_topk(
        queries, highest_nan, twins.cos_sin(step, 4).token, keys, step
    )
    assert topk_indices[0].tolist() == list(range(config.index_top_k))


@with_spans
def test_store_window(twins, spans):
    step = twins.step(SPANS[spans])
    recents = [twins.recent(step, 144, 128, torch.float16), twins.recent(step, 24, 256)]
    copies = [Recent(recent.fresh, recent.ring.clone()) for recent in recents]
    twins.kernels.store_window(recents, step)
    twins.reference.store_window(copies, step)
    for found, expected in zip(recents, copies, strict=True):
        assert torch.equal(found.ring.nan_to_num(), expected.ring.nan_to_num())


def test_fp4_rounds_ties_to_even():
    values = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.26, -2.4, -5.1] + [0] * 21
    expected = [6, 0, 1, 1, 2, 2, 4, 4, -0.5, -2, -6] + [0] * 21
    found = rounded(8 * torch.tensor(values, device="cpu"), Fp4Keys())
    assert (found / 8).tolist() == expected


def test_fp8_scale_doubles_only_past_the_limit():
    row = torch.zeros(2, 128, device="cpu")
    row[:, 0] = torch.tensor([448, 448.001], device="cpu")
    assert Fp8Entries(64).encode(row)[1][:, 0].tolist() == [127, 128]
