"""The CPU's kernels for V4.1 against the reference, op by op."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from finback.core.config import Sharing
from finback.ops.cpu import compiler
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.target import Target
from finback.ops.cpu.v41 import CpuV41Ops
from finback.ops.operands import PADDING_END, HyperConnection, NgramHash, Recent, Residual
from finback.ops.reference.backend import ReferenceOps
from finback.ops.reference.rounding import Fp4Entries
from support.twins import TINY, Twins, error, simd_ops

BLOCKS = 5
CONFIG = replace(
    TINY,
    norm_eps=1e-20,
    ratios=(0, 2, 1),
    hash_layers=0,
    sharing=Sharing(kv_sources=(1, 2), index_sources=(1, 2), candidate_blocks=BLOCKS),
)
# These start at 0, in an open pair, where choices and candidates begin, and past a segment.
SPANS = [(0, 5), (7, 2), (20, 70), (601, 3)]


@functools.cache
def kernels_for(kind):
    return CpuV41Ops(CONFIG, Launcher(simd_ops(TINY, kind).launcher.compiler.target))


OTHER_PROCESSORS = [pytest.param(k, marks=pytest.mark.long) for k in ("simd-avx2", "simd-portable")]


@pytest.fixture(params=["simd", *OTHER_PROCESSORS])
def twins(request):
    twins = Twins(request.param)
    twins.config, twins.kernels = CONFIG, kernels_for(request.param)
    twins.reference, twins.kv_codec = ReferenceOps(CONFIG, twins.device), Fp4Entries()
    return twins


def both(twins, op, *operands):
    """The reference runs first, since a kernel may overwrite an operand."""
    expected = getattr(twins.reference, op)(*operands)
    return getattr(twins.kernels, op)(*operands), expected


def with_padding(step):
    """Adds a padding token, which names a slot that is in use."""
    places = torch.cat([step.places, step.places.new_tensor([[0, 0, 0, PADDING_END]])])
    return replace(step, tokens=torch.cat([step.tokens, step.tokens[:1]]), places=places)


def seen(step, ratio):
    return torch.where(step.places[:, 3] == PADDING_END, 0, (step.places[:, 0] + 1) // ratio)


def assert_same_lists(found, expected, lengths):
    listed = torch.arange(found.shape[1], device="cpu") < lengths[:, None]
    assert torch.equal(found[listed], expected[listed])


def test_a_sub_layer_mixes_by_the_weights_of_the_one_before(twins):
    size, pre = CONFIG.hidden_size, twins.normal(7, 4)
    weights = twins.normal(24, 4 * size) / 32, twins.normal(24), twins.normal(3), twins.normal(size)
    before = pre.clone()
    residual = Residual(
        twins.normal(7, 4, size), twins.normal(7, 5, 4), (twins.normal(7, 2, size),), pre
    )
    (x, found), (wanted, expected) = both(twins, "hc_pre", residual, HyperConnection(*weights))
    assert error(x, wanted) < 1e-5
    assert error(found.mixing, expected.mixing) < 1e-5
    assert error(found.pre, expected.pre) < 1e-5
    assert torch.equal(pre, before)


@pytest.mark.parametrize("op", ["window_kv", "encode_kv", "encode_keys"])
def test_entries_are_rounded_as_the_reference_rounds_them(twins, op):
    """The gains take blocks from under the floor of their scale to over its limit."""
    step, width = twins.step(SPANS), CONFIG.head_dim
    x = twins.inputs(len(step.tokens), 2 * width)[:, :width]
    x[0] = 0
    for loudness in (1e-6, 3e-3, 1, 3000):
        operands = x, loudness * twins.normal(width), twins.cos_sin(step, 2).group
        found, expected = both(twins, op, *operands)
        if op != "window_kv":
            codec = twins.kv_codec if op == "encode_kv" else twins.key_codec
            found, expected = (codec.decode(*e.split(width // 2, 1)) for e in (found, expected))
        assert (found != expected).sum() <= 1  # the norm's last bit may flip a rounding


def test_pairs_are_pooled_across_steps(twins):
    step = with_padding(twins.step(SPANS))
    values, gates = (twins.recent(twins.step(SPANS), 18, CONFIG.head_dim) for _ in range(2))
    values, gates = (
        Recent(twins.inputs(81, CONFIG.head_dim), each.ring) for each in (values, gates)
    )
    torch.testing.assert_close(*both(twins, "pool", values, gates, 2, step))


@pytest.mark.parametrize("ratio", [1, 2])
def test_only_real_tokens_that_end_a_group_store_an_entry(twins, ratio):
    step = with_padding(twins.step(SPANS))
    for codec in (twins.kv_codec, twins.key_codec):
        found = twins.paged(step, ratio, CONFIG.head_dim, codec)
        expected = replace(found, values=found.values.clone(), exponents=found.exponents.clone())
        entries = torch.cat(codec.encode(twins.normal(len(step.tokens), CONFIG.head_dim)), dim=1)
        twins.kernels.store_entries(entries, found, step)
        twins.reference.store_entries(entries, expected, step)
        assert torch.equal(found.values, expected.values)
        assert torch.equal(found.exponents, expected.exponents)


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize("tied", [False, True])
def test_the_two_levels_of_top_k(twins, ratio, tied):
    step = with_padding(twins.step(SPANS))
    keys, count = twins.paged(step, ratio, CONFIG.index_dim, twins.key_codec), len(step.tokens)

    def operands():
        queries = twins.normal(count, CONFIG.index_heads * CONFIG.index_dim)
        weights = twins.normal(count, CONFIG.index_heads) * (not tied)
        return queries, weights, twins.cos_sin(step, ratio).token, keys, step

    visible = seen(step, ratio)
    assert_same_lists(*both(twins, "indexer_topk", *operands()), visible)
    (top_k, blocks), (wanted, candidates) = both(twins, "indexer_candidates", *operands())
    assert_same_lists(top_k, wanted, visible)
    assert_same_lists(blocks, candidates, (visible + 7) // 8)
    later = operands()
    found, expected = both(twins, "indexer_topk_among", *later, candidates)
    assert_same_lists(found, expected, visible)
    assert not torch.equal(found, twins.kernels.indexer_topk(*later)) or tied

    junk = twins.integers(1000, count, BLOCKS)  # as a step whose inputs were lost has
    chosen = twins.kernels.indexer_topk_among(*later, junk)
    assert (chosen < visible.clamp(min=CONFIG.index_top_k)[:, None]).all()


@pytest.mark.parametrize("ratio", [1, 2])
def test_attention_reads_fp4_entries_and_padding_reads_none(twins, ratio):
    step = with_padding(twins.step(SPANS))
    count, visible = len(step.tokens), seen(step, ratio)
    window = twins.recent(twins.step(SPANS), 144, CONFIG.head_dim, torch.float16)
    window = replace(window, fresh=twins.normal(count, CONFIG.head_dim).half())
    paged = twins.paged(step, ratio, CONFIG.head_dim, twins.kv_codec)
    scores = twins.normal(count, 604).masked_fill(
        torch.arange(604, device="cpu") >= visible[:, None], -math.inf
    )
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : CONFIG.index_top_k]
    queries, sinks = twins.normal(count, CONFIG.heads * CONFIG.head_dim), twins.normal(CONFIG.heads)
    angles, chosen = twins.cos_sin(step, ratio).token, chosen.sort().values.int()
    assert error(*both(twins, "attend", queries, sinks, angles, window, paged, chosen, step)) < 1e-5


def test_ngrams_hash_to_the_references_rows(twins):
    step = with_padding(twins.step(SPANS))
    ring = twins.integers(CONFIG.vocab, len(SPANS), 19, 1).float()
    primes = torch.tensor([16_000_057, 16_000_079, 101, 103, 7, 16_000_081], device="cpu")
    classes = twins.integers(99_092, CONFIG.vocab, dtype=torch.int64)
    multipliers = 2 * twins.integers((2**63 - 1) // 99_092 // 2, 4, dtype=torch.int64) + 1
    ngram_hash = NgramHash(classes, 2, multipliers, primes, primes.cumsum(0) - primes)
    tokens = Recent(step.tokens.float()[:, None], ring)
    assert torch.equal(*both(twins, "engram_rows", tokens, ngram_hash, step))
    ring[:2], ring[2:] = math.nan, 1e30  # as a step whose inputs were lost may find
    rows = twins.kernels.engram_rows(tokens, ngram_hash, step)
    assert ((rows >= 0) & (rows < primes.sum())).all()


def test_engrams_gate(twins):
    size = CONFIG.hidden_size
    hidden, kv, gain = twins.inputs(9, 4, size), twins.normal(9, 5 * size), twins.normal(4, size)
    hidden[0] = 0
    assert error(*both(twins, "engram_gate", hidden, kv, gain)) < 1e-5


@pytest.mark.compile
def test_every_kernel_compiles_for_arm_and_calls_no_library():
    arm = Target("aarch64-unknown-linux-gnu", "generic", ("dotprod",))
    for kernel in CpuV41Ops(CONFIG, Launcher(arm)).launcher.kernels.values():
        words = compiler.assembly(kernel.source, kernel.constants, arm).split()
        assert not {"bl", "blr"} & set(words), kernel.source.__name__
