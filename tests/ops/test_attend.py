"""The attention kernels: against the reference, and a token alone against itself among others."""

from dataclasses import replace

import pytest
import torch

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import PADDING_END, PagedKV, Recent
from support.twins import cases, error

# Spans as (start, length): at the start, across the edges of groups, pages and rings, and deep.
SPANS = {
    "decode": [(0, 1), (127, 1), (515, 1)],
    "mixed": [(0, 5), (126, 4), (383, 1)],
    "prefill": [(0, 60), (250, 8)],
    "long": [(0, 70), (2046, 3)],
    "one": [(8191, 1)],
    "deep-decode": [(0, 1), (127, 1), (2050, 2), (8191, 1), (70_001, 3)],
    "batch": [(131 * seq * seq, 1 + seq % 3) for seq in range(14)] + [(255, 1)],
    "turn": [(100, 30), (8170, 34)],
    "deep-prefill": [(0, 300), (2000, 400), (20_479, 1)],
    "last": [(2**20 - 2, 2)],
}
with_ratios = pytest.mark.parametrize("ratio", [0, 4, 128])


def operands_for(twins, step, ratio):
    """Returns random operands of `Ops.attend`, by name."""
    config, num_tokens, topk_indices = twins.config, len(step.places), None
    if ratio == 4:
        noise = twins.normal(num_tokens, max(config.index_top_k, step.reach // 4))
        visible = torch.arange(noise.shape[1], device=twins.device) < (step.places[:, :1] + 1) // 4
        topk_indices = (
            noise.masked_fill(~visible, -1e9).topk(config.index_top_k).indices.sort().values.int()
        )
    return {
        "queries": 100 * twins.inputs(num_tokens, config.heads * config.head_dim),
        "sinks": 2 + 2 * twins.normal(config.heads),
        "cos_sin": twins.cos_sin(step, ratio).token,
        "window": twins.recent(step, config.window + SPARE_POSITIONS, config.head_dim, torch.half),
        "compressed": twins.paged(step, ratio, config.head_dim, twins.kv_codec) if ratio else None,
        "topk_indices": topk_indices,
        "step": step,
    }


def assert_as_reference(twins, operands, causal=True, within=2e-3):
    queries, *others = operands.values()
    found = twins.kernels.attend(queries, *others, causal=causal)
    assert error(found, twins.reference.attend(queries.float(), *others, causal=causal)) < within


@with_ratios
@pytest.mark.parametrize(
    ("twins", "spans"),
    cases(
        ["decode", "mixed", "prefill"],
        ["one", "deep-decode", "batch", "turn", "deep-prefill", "last"],
        simd=["mixed", "long"],
    ),
    indirect=["twins"],
)
def test_attend(twins, spans, ratio):
    assert_as_reference(twins, operands_for(twins, twins.step(SPANS[spans]), ratio))


@pytest.mark.parametrize(
    ("twins", "blocks"),
    cases([(2, 5)], [(1, 5), (4, 5), (16, 5), (1, BATCH_INVARIANT_TOKENS)]),
    indirect=["twins"],
)
def test_attend_without_a_causal_mask(twins, blocks):
    count, length = blocks
    step = twins.step([(start, length) for start in ([200, 3, 0, 128] * 4)[:count]])
    assert_as_reference(twins, operands_for(twins, step, 0), causal=False)


@pytest.mark.parametrize(
    ("twins", "spans"), cases(["decode"], ["deep-decode", "deep-prefill"]), indirect=["twins"]
)
def test_attend_to_large_values(twins, spans):
    """Queries have an RMS of 1,000, or like each KV entry one value 100 times the rest."""
    operands = operands_for(twins, twins.step(SPANS[spans]), 4)
    queries, window, paged = (operands[name] for name in ("queries", "window", "compressed"))
    queries.copy_(1000 * twins.normal(*queries.shape))
    assert_as_reference(twins, operands)

    queries /= 10
    queries[:, 5::1000] = 10_000
    window.fresh[:, 9], window.ring[..., 9] = 100, 100
    entries = twins.kv_codec.decode(paged.values, paged.exponents)
    entries[..., 70] = 100
    operands["compressed"] = PagedKV(*twins.kv_codec.encode(entries), paged.ratio)
    assert_as_reference(twins, operands)


@pytest.mark.parametrize(("twins", "span"), cases([], [(8191, 1), (2000, 400)]), indirect=["twins"])
def test_attend_to_faint_blocks(twins, span):
    """Only the compressed KV has anything in the first block, whose scale is subnormal in f16."""
    operands = operands_for(twins, twins.step([span]), 4)
    window, paged = operands["window"], operands["compressed"]
    entries = twins.kv_codec.decode(paged.values, paged.exponents)
    entries[..., :64] = 2**-7 * entries[..., :64].abs().clamp(max=1)
    window.fresh[:, :64], window.ring[..., :64] = 0, 0
    operands["compressed"] = PagedKV(*twins.kv_codec.encode(entries), paged.ratio)
    queries, *others = operands.values()
    outputs = (
        twins.kernels.attend(queries, *others),
        twins.reference.attend(queries.float(), *others),
    )
    found, expected = (each.view(-1, twins.config.head_dim)[:, :64] for each in outputs)
    assert error(found, expected) < 5e-3


def rows_of(operands, rows):
    """Returns the operands of a step that holds only the given rows."""
    step, window, topk_indices = (operands[name] for name in ("step", "window", "topk_indices"))
    return operands | {
        "queries": operands["queries"][rows],
        "cos_sin": operands["cos_sin"][rows],
        "window": Recent(window.fresh[rows], window.ring),
        "topk_indices": None if topk_indices is None else topk_indices[rows],
        "step": replace(step, tokens=step.tokens[rows], places=step.places[rows]),
    }


@pytest.mark.parametrize(
    ("twins", "case"),
    cases(
        [(4, 300, (6, 9))],
        [(ratio, start, (3, 6, 9, 16, 32, 64)) for ratio in (0, 4, 128) for start in (60, 200_061)],
    ),
    indirect=["twins"],
)
def test_a_token_gets_the_same_bits_in_any_small_step(twins, case):
    """The token ends a span of three, as a draft would, and is then decoded alone."""
    ratio, start, sizes = case
    operands = operands_for(twins, twins.step([(start, 3), (0, max(sizes) - 3)]), ratio)
    found = [twins.kernels.attend(**rows_of(operands, list(range(size))))[2] for size in sizes]

    drafts = rows_of(operands, [0, 1])
    twins.reference.store_window([drafts["window"]], drafts["step"])
    alone = rows_of(operands, [2])
    alone["step"].places[0, 2] += 2
    expected = twins.kernels.attend(**alone)[0]
    assert expected.isfinite().all()
    assert all(torch.equal(each, expected) for each in found)


@pytest.mark.parametrize(("twins", "real"), cases([2], [2, 40, 300]), indirect=["twins"])
@pytest.mark.parametrize("ratio", [4, 128])
def test_padding_reads_nothing_from_the_cache(twins, real, ratio):
    step = twins.step([(700, real), (0, real // 2)])
    operands = operands_for(twins, step, ratio)
    expected = twins.kernels.attend(**operands)[:real]
    step.places[real:, 0], step.places[real:, 3] = 0, PADDING_END
    operands["compressed"].values[step.page_table[0].long()] = 127  # NaN
    if ratio == 4:
        operands["topk_indices"][real:] = 2**30
    found = twins.kernels.attend(**operands)
    assert found.isfinite().all()
    assert torch.equal(found[:real], expected)
