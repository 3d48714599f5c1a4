"""V4.1's Triton kernels against the reference: at its true shapes on a GPU, else at tiny ones."""

import math
from dataclasses import replace

import pytest
import torch

from finback.core.config import Sharing
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import (
    PADDING_END,
    Experts,
    HyperConnection,
    NgramHash,
    PagedKV,
    Recent,
    Residual,
    Router,
)
from finback.ops.reference.attention import among_candidates, block_scores, index_scores
from finback.ops.reference.backend import ReferenceOps
from finback.ops.reference.rounding import Fp4Entries
from finback.ops.triton import indexer
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.topk import select_topk
from finback.weights.formats import F16, IQ2_XXS, Q2_K, Q8_0
from support.twins import FLASH, INTERPRETED, TINY, Twins, cases, error

SHARING = Sharing(kv_sources=(1, 2), index_sources=(1, 2), candidate_blocks=2048)
LAYERS = {"ratios": (0, 2, 1), "norm_eps": 1e-20, "hash_layers": 0}
V41_FLASH = replace(
    FLASH, hidden_size=5120, q_rank=1280, index_heads=32, experts=384, expert_size=2304,
    sharing=SHARING, **LAYERS,
)  # fmt: skip
V41_TINY = replace(TINY, hidden_size=384, sharing=replace(SHARING, candidate_blocks=20), **LAYERS)

# Spans as (start, length): at the start, across the edges of pairs, pages and lists, and deep.
SPANS = {
    "few": [(0, 2), (127, 2), (1101, 1)],
    "many": [(0, 63), (330, 3)],
    "one": [(40_003, 1)],
    "batch": [(0, 3), (510, 4), (1023, 4), (16_381, 6), (16_391, 2), (70_001, 3)],
    "prompt": [(0, 140), (990, 70), (16_370, 41), (33_001, 9)],
}
ON_A_GPU = ["one", "batch", "prompt"]


def with_spans(interpreted=("few",), gpu=ON_A_GPU, long=()):
    slower = [pytest.param("cpu", each, marks=[INTERPRETED, pytest.mark.long]) for each in long]
    every = [*cases(interpreted, gpu), *slower]
    return pytest.mark.parametrize(("twins", "spans"), every, indirect=["twins"])


with_ratios = pytest.mark.parametrize("ratio", [1, 2])


@pytest.fixture
def twins(request):
    twins = Twins(request.param)
    twins.config = V41_TINY if request.param == "cpu" else V41_FLASH
    twins.kernels = TritonOps(twins.config, twins.device, twins.kernels.launch.target)
    twins.reference, twins.kv_codec = ReferenceOps(twins.config, twins.device), Fp4Entries()
    return twins


def padded_step(twins, spans):
    """Returns a step that ends with a token of padding, whose slot is a real span's."""
    step = twins.step(SPANS[spans])
    padding = step.places.new_tensor([[0, 0, 0, PADDING_END]])
    tokens = torch.cat([step.tokens, step.tokens[:1]])
    return replace(step, tokens=tokens, places=torch.cat([step.places, padding]))


def recent(twins, step, size, width, dtype=torch.float32):
    unpadded = twins.recent(replace(step, places=step.places[:-1]), size, width, dtype)
    return Recent(twins.normal(len(step.places), 2 * width).to(dtype)[:, :width], unpadded.ring)


def visible_entries(step, ratio):
    return torch.where(step.places[:, 3] == PADDING_END, 0, (step.places[:, 0] + 1) // ratio)


def assert_same_rounding(found, expected):
    """A value on the edge of two roundings may go either way, and so may its block's scale."""
    assert (found != expected).float().mean() < 2e-3
    assert error(found, expected) < 0.12


def after_experts(twins, num_tokens, dtype=torch.float32):
    width, used = twins.config.hidden_size, twins.config.experts_used
    outputs = (
        100 * twins.normal(num_tokens, used, width).to(dtype),
        1000 * twins.normal(num_tokens, 1, width),
    )
    hidden, pre = 1000 * twins.normal(num_tokens, 4, width), twins.normal(num_tokens, 4).sigmoid()
    fn = (twins.normal(24, 4 * width) / (4 * width) ** 0.5).half()
    hc = HyperConnection(fn, twins.normal(24), 1 + twins.normal(3) / 4, twins.normal(width))
    return Residual(hidden, twins.normal(num_tokens, 5, 4), outputs, pre), hc


def start_sub_layer(ops, residual, hc):
    x, started = ops.hc_pre(replace(residual, hidden=residual.hidden.clone()), hc)
    mixed = ops.hc_mixing(started, hc)
    return x, mixed.hidden, mixed.mixing, mixed.pre


@pytest.mark.parametrize(("twins", "num_tokens"), cases([5], [1, 37, 300]), indirect=["twins"])
def test_the_input_is_mixed_by_the_weights_of_the_sub_layer_before(twins, num_tokens):
    residual, hc = after_experts(twins, num_tokens)
    before = residual.pre.clone()
    found = start_sub_layer(twins.kernels, residual, hc)
    expected = start_sub_layer(twins.reference, residual, hc)
    for ours, theirs, limit in zip(found, expected, (5e-4, 1e-6, 1e-4, 1e-4), strict=True):
        assert error(ours, theirs) < limit
    assert torch.equal(residual.pre, before)


@pytest.mark.parametrize(("twins", "num_tokens"), cases([9], [37]), indirect=["twins"])
def test_mhc_gives_a_token_the_same_bits_alone_and_after_a_cut(twins, num_tokens):
    residual, hc = after_experts(twins, num_tokens)
    among = start_sub_layer(twins.kernels, residual, hc)
    alone = Residual(twins.kernels.hc_post(residual)[-1:], pre=residual.pre[-1:].clone())
    for ours, theirs in zip(start_sub_layer(twins.kernels, alone, hc), among, strict=True):
        assert torch.equal(ours, theirs[-1:])


@pytest.mark.parametrize(("twins", "num_tokens"), cases([1], [1]), indirect=["twins"])
def test_paddings_zeros_stay_finite_under_the_tiny_epsilon(twins, num_tokens):
    residual, hc = after_experts(twins, num_tokens)
    zeros = Residual(0 * residual.hidden, pre=residual.pre)
    assert all(each.isfinite().all() for each in start_sub_layer(twins.kernels, zeros, hc))


@with_spans(gpu=["prompt"])
def test_entries_and_keys_are_rounded_as_the_reference_does(twins, spans):
    config, step = twins.config, twins.step(SPANS[spans])
    cos_sin = twins.cos_sin(step, 2).group

    def both(op, width):
        # The gains' sizes reach the floor of a block's scale, and FP8's subnormals.
        gain = twins.normal(width) * (4.0 ** -twins.integers(7, width // 32)).repeat_interleave(32)
        x = 1000 * twins.inputs(len(cos_sin), 2 * width).float()[:, width:]
        return [getattr(ops, op)(x, gain, cos_sin) for ops in (twins.kernels, twins.reference)]

    assert_same_rounding(*both("window_kv", config.head_dim))
    for op, width, codec in [
        ("encode_kv", config.head_dim, twins.kv_codec),
        ("encode_keys", config.index_dim, twins.key_codec),
    ]:
        found, expected = both(op, width)
        assert (found != expected).float().mean() < 2e-3
        parts = (each.tensor_split([width // 2], dim=1) for each in (found, expected))
        assert_same_rounding(*(codec.decode(*each) for each in parts))


@with_spans(gpu=["prompt"])
def test_pool(twins, spans):
    step, width = padded_step(twins, spans), twins.config.head_dim
    values, gates = (recent(twins, step, 2 + SPARE_POSITIONS, width) for _ in "ab")
    gates.fresh[:, 0] *= 200
    found, expected = (ops.pool(values, gates, 2, step) for ops in (twins.kernels, twins.reference))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@with_ratios
@with_spans(gpu=["prompt"])
def test_store_entries(twins, spans, ratio):
    config, step = twins.config, padded_step(twins, spans)
    for width, codec in [(config.head_dim, twins.kv_codec), (config.index_dim, twins.key_codec)]:
        found = twins.paged(step, ratio, width, codec)
        expected = PagedKV(found.values.clone(), found.exponents.clone(), ratio)
        entries = torch.cat(codec.encode(twins.normal(len(step.places), width)), dim=1)
        twins.kernels.store_entries(entries, found, step)
        twins.reference.store_entries(entries, expected, step)
        assert torch.equal(found.values, expected.values)
        assert torch.equal(found.exponents, expected.exponents)


def attention_operands(twins, step, ratio):
    config, num_tokens, paged, chosen = twins.config, len(step.places), None, None
    if ratio:
        noise = twins.normal(num_tokens, max(config.index_top_k, step.reach // ratio))
        entries = torch.arange(noise.shape[1], device=twins.device)
        noise.masked_fill_(entries >= visible_entries(step, ratio)[:, None], -1e9)
        chosen = noise.topk(config.index_top_k).indices.sort().values.int()
        chosen = torch.where(noise.gather(1, chosen.long()) > -1e9, chosen, 2**30)
        paged = twins.paged(step, ratio, config.head_dim, twins.kv_codec)
        # Some blocks are faint, so that their scales are subnormal.
        paged.exponents[..., 3] = twins.integers(8, *paged.exponents.shape[:2], dtype=torch.uint8)
    window = recent(twins, step, config.window + SPARE_POSITIONS, config.head_dim, torch.half)
    return [
        (1.5 * twins.normal(num_tokens, config.heads * config.head_dim)).half(),
        2 + 2 * twins.normal(config.heads),
        twins.cos_sin(step, ratio).token,
        Recent(window.fresh.contiguous(), window.ring),
        paged,
        chosen,
        step,
    ]


@pytest.mark.parametrize("ratio", [0, 1, 2])
@with_spans()
def test_attend(twins, spans, ratio):
    """Whatever a list holds past a token's entries would be out of bounds, and so is padding's."""
    queries, *others = attention_operands(twins, padded_step(twins, spans), ratio)
    found = twins.kernels.attend(queries, *others)
    assert error(found, twins.reference.attend(queries.float(), *others)) < 3e-3


@with_spans([], ["batch"], long=["few"])
def test_attention_gives_a_token_the_same_bits_alone(twins, spans):
    operands = attention_operands(twins, padded_step(twins, spans), 1)
    queries, sinks, cos_sin, window, paged, chosen, step = operands
    token = int(step.places[:, 2].argmax())  # the first of the deepest span
    own = slice(token, token + 1)
    window = Recent(window.fresh[own], window.ring)
    step = replace(step, tokens=step.tokens[own], places=step.places[own])
    alone = twins.kernels.attend(
        queries[own], sinks, cos_sin[own], window, paged, chosen[own], step
    )
    assert torch.equal(alone, twins.kernels.attend(*operands)[own])


def indexer_operands(twins, spans, ratio):
    config, step = twins.config, padded_step(twins, spans)
    num_tokens = len(step.places)
    weights = twins.normal(num_tokens, config.index_heads)
    weights[-2] *= num_tokens < 3  # every score ties
    return (
        twins.inputs(num_tokens, config.index_heads * config.index_dim),
        weights,
        twins.cos_sin(step, ratio).token,
        twins.paged(step, ratio, config.index_dim, twins.key_codec),
        replace(step, reach=step.reach + 1000),  # as in a graph
    )


def each_tokens_scores(twins, queries, *rest):
    """Yields each real token's row in the step, and the reference's scores of what it sees."""
    visible = visible_entries(rest[-1], rest[-2].ratio).tolist()
    for run, scores in index_scores(twins.config, queries.float(), *rest, twins.key_codec):
        for row, own in zip(range(run.rows.start, run.rows.stop), scores, strict=True):
            if visible[row]:
                yield row, own[: visible[row]]


def assert_best(found, scores):
    """Asserts that a list has the best scores, but for near-ties, and of true ties the first."""
    count, usable = min(len(found), int((scores > -math.inf).sum())), scores[scores.isfinite()]
    found, best = found[:count].long(), scores.argsort(descending=True, stable=True)[:count]
    assert (found.diff() > 0).all()
    assert 0 <= found[0] <= found[-1] < len(scores)
    if not torch.equal(found, best.sort().values):
        assert scores[best[-1]] - scores[found].min() < 0.05 * usable.std()
        assert len({*best.tolist()} - {*found.tolist()}) <= 1 + count // 100


@with_spans()
def test_indexer_topk(twins, spans):
    operands = indexer_operands(twins, spans, 2)
    found = twins.kernels.indexer_topk(*operands)
    for row, scores in each_tokens_scores(twins, *operands):
        assert_best(found[row], scores)


@with_spans(long=["many"])
def test_topk_in_two_levels(twins, spans, monkeypatch):
    operands = indexer_operands(twins, spans, 1)
    if spans in ("many", "prompt"):  # in three slabs
        scores = (len(operands[0]) // 3 + 1) * (operands[-1].reach + 128)
        monkeypatch.setattr(indexer, "MAX_SLAB_SCORES", scores)
    chosen, candidates = twins.kernels.indexer_candidates(*operands)
    for row, scores in each_tokens_scores(twins, *operands):
        visible = torch.tensor([len(scores)], device=twins.device)
        blocks = block_scores(scores[None], visible)[0]
        assert_best(chosen[row], scores)
        assert_best(candidates[row], blocks)
        assert candidates[row, : len(blocks)][-1] == len(blocks) - 1
        candidates[row, len(blocks) :] = 2**27
    candidates[-1] = 2**27

    later = (operands[0].flip(0), *operands[1:])
    chosen = twins.kernels.indexer_topk_among(*later, candidates)
    for row, scores in each_tokens_scores(twins, *later):
        visible = torch.tensor([len(scores)], device=twins.device)
        assert_best(chosen[row], among_candidates(scores[None], visible, candidates[row, None])[0])


@pytest.mark.parametrize(("twins", "blocks"), cases([20_001], [131_072]), indirect=["twins"])
def test_a_selection_of_2048_blocks_is_stable(twins, blocks):
    """The second token's best ranks all fall in a few columns when they are folded."""
    number = torch.arange(-(-blocks // 128) * 128, device=twins.device)
    noise = twins.integers(2**30, len(number))
    ranks = 1 + torch.stack([noise % 3, noise % 999 + 2**30 * (number % 8192 < 2047)])
    ranks[:, blocks:] = 0
    expected = ranks.sort(descending=True, stable=True).indices[:, :2048].sort().values
    places, found = twins.integers(1, 2, 4) + 8 * blocks - 3, twins.integers(1, 2, 2048)
    launch, ranks = twins.kernels.launch, ranks.int().view(torch.uint32)
    select_topk(launch, ranks, places, 1, found, of_blocks=True)
    assert torch.equal(found.long(), expected)


@with_spans(gpu=["prompt"])
def test_engram_rows_and_the_ring_of_tokens(twins, spans):
    step, vocab, rings = padded_step(twins, spans), twins.config.vocab, []
    primes = 16_000_057 + 6 * torch.arange(24, device=twins.device)
    multipliers = 2 * twins.integers(2**63 // 99_092 // 2, 4, dtype=torch.int64) + 1
    classes = twins.integers(99_092, vocab, dtype=torch.int64)
    ngram_hash = NgramHash(classes, 2, multipliers, primes, primes.cumsum(0) - primes)
    ring = twins.integers(vocab, len(step.page_table), 3 + SPARE_POSITIONS, 1).float()
    found = []
    for ops in (twins.kernels, twins.reference):
        tokens = Recent(step.tokens.float()[:, None], ring.clone())
        found.append(ops.engram_rows(tokens, ngram_hash, step))
        ops.store_window([tokens], step)
        rings.append(tokens.ring)
    assert torch.equal(*found)
    assert torch.equal(*rings)


@pytest.mark.parametrize(("twins", "num_tokens"), cases([3], [70]), indirect=["twins"])
def test_engram_gate(twins, num_tokens):
    width = twins.config.hidden_size
    hidden, kv = twins.normal(num_tokens, 4, width), twins.normal(num_tokens, 5 * width)
    hidden[0, 1], gain = 0, twins.normal(4, width)
    expected = twins.reference.engram_gate(hidden, kv, gain)
    assert error(twins.kernels.engram_gate(hidden, kv, gain), expected) < 1e-4


@pytest.mark.parametrize(("twins", "num_tokens"), cases([], [1, 40]), indirect=["twins"])
def test_products_whose_sizes_are_not_powers_of_two(twins, num_tokens):
    for format, *shape in [(Q8_0, 1792, 5120), (Q8_0, 32768, 1280), (F16, 32, 5120)]:
        matrix, x = twins.matrix(format, 1, *shape), twins.inputs(num_tokens, shape[1])
        found = twins.kernels.linear(x, twins.kernels.pack(matrix))
        assert error(found, twins.reference.linear(x.float(), matrix)) < 2e-3


@pytest.mark.parametrize(("twins", "num_tokens"), cases([], [1, 300]), indirect=["twins"])
def test_routed_experts_of_nine_blocks(twins, num_tokens):
    config, ops = twins.config, twins.kernels
    logits, tokens = twins.normal(num_tokens, config.experts), twins.integers(9, num_tokens)
    router = Router(twins.normal(config.experts), None)
    routing = ops.route(logits, router, tokens)
    assert torch.equal(routing.experts, twins.reference.route(logits, router, tokens).experts)

    routing, shape = replace(routing, experts=routing.experts % 8), (2304, 5120)
    gate, up = (twins.matrix(IQ2_XXS, 8, *shape) for _ in "ab")
    stored, x = [gate, up, twins.matrix(Q2_K, 8, *shape[::-1])], twins.inputs(num_tokens, 5120)
    found = ops.moe(x, Experts(*map(ops.pack, stored), 10.0), routing).float()
    assert error(found, twins.reference.moe(x.float(), Experts(*stored, 10.0), routing)) < 0.05
