"""MTP and DSpark against DeepSeek's numbers, and what a verify loop relies on."""

from dataclasses import replace

import pytest
import torch

from finback.core.pausable import finish
from finback.ops.operands import SamplingBatch
from finback.ops.reference.backend import ReferenceOps
from support.drafting import Pair
from support.golden import LOW_PRECISION, agreement, load_golden
from support.stages import text

pytestmark = pytest.mark.parametrize("kind", ["mtp", "dspark"])


@pytest.fixture
def pair(mini_q2, mini_drafters, kind, decode_once):
    """A drafter and only the layers that DSpark taps, which are model enough."""
    return Pair(mini_q2, mini_drafters[kind], layers=range(3, 6))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def along_the_golden_text(pair, golden):
    tokens, start = golden["tokens"].tolist(), 0
    for position in golden["positions"].tolist():
        yield pair.after(tokens[: position + 2], start=start, count=golden["drafts"].shape[1])
        start = position + 1


def test_drafts_match_deepseeks(mini_q2, mini_drafters, kind, decode_once):
    golden = load_golden(f"mini-{kind}")
    drafts, logits = zip(
        *along_the_golden_text(Pair(mini_q2, mini_drafters[kind]), golden), strict=True
    )
    print("largest error", (torch.cat(logits)[..., ::4] - golden["logits"]).abs().max())
    assert_close(torch.cat(logits)[..., ::4], golden["logits"])
    assert torch.equal(torch.cat(drafts), golden["drafts"])


def test_a_batch_with_padding_drafts_as_its_sequences_do_alone(pair):
    first, second = text(9, seed=1), text(4, seed=2)
    alone = [pair.after(first, slot=0), pair.after(second, slot=1)]
    before = pair.windows()
    hidden = pair.run(
        [(2, 0, second[:-1]), (1, 0, first[:-1])], [(2, second[-1]), (10, first[-1])], padding=2
    )
    _, logits = pair.draft(hidden, [(10, 1, 7, first[-1]), (0, 3, -1, -1), (2, 2, 2, second[-1])])
    assert_close(logits[::2], torch.cat([each for _, each in alone]))
    assert logits[1].isfinite().all()
    assert torch.equal(pair.windows()[:, 0], before[:, 0])  # the slot that padding names


@pytest.mark.long
def test_drafting_rejections_and_pauses_leave_no_trace(pair):
    """The text outruns the rings, so an entry written too far ahead would replace one in use."""
    tokens, wrong = text(156), text(7, seed=1)
    most = pair.weights.design.block_size or 7  # MTP has no block
    _, expected = pair.after(tokens)

    pair.after(tokens[:151], slot=1, count=most)
    # One draft is accepted and six are not, and no drafting follows.
    pair.run([(1, 150, tokens[150:152] + wrong[:6])], enumerate([*tokens[151:153], *wrong[1:]]))
    # All seven are rejected.
    hidden = pair.run([(1, 152, [tokens[152], *wrong])], [(0, tokens[153])])
    pair.draft(hidden, [(0, 1, 152, tokens[153])], most)
    assert_close(pair.after(tokens, slot=1, start=153)[1], expected)


def test_observing_does_not_mix_sequences(pair):
    pair.run([(0, 0, text(5)), (1, 0, [7])])
    before = pair.windows()[:, 0]
    pair.run([(0, 0, text(5)), (1, 0, [8])])
    assert_close(pair.windows()[:, 0], before)


def test_observed_kv_is_shown_to_a_step_that_saves(pair):
    shown = []
    step = replace(pair.step([(1, 0, text(3))]), watch=shown.extend)
    hidden = pair.embedded(step)
    pair.drafter.observe(step, hidden, [hidden.values.mean(1)] * 3, step.tokens)
    assert torch.equal(torch.stack([each.fresh for each in shown]), pair.windows()[:, 1, :3])


def test_each_draft_has_the_noise_of_the_position_that_it_stands_for(pair):
    drafts, logits = pair.after(text(6), temperature=20.0, seed=5)
    options = pair.tips([(0, 0, 0, 0)] * 3, temperature=20.0, seed=5).sampling
    integers = pair.integers([(0, position, 5, 0) for position in (6, 7, 8)])
    expected = pair.ops.sample(logits[0], SamplingBatch(integers, options.floats))
    assert drafts[0].tolist() == expected.tolist() != logits[0].argmax(1).tolist()


def test_a_broken_window_still_gives_valid_tokens(pair):
    hidden = pair.run([(0, 0, text(3))])
    drafts, logits = pair.draft(hidden, [(2, 1, 2, 5)])  # a slot that was never written
    assert logits.isnan().all()
    assert drafts.tolist() == [[0, 0, 0]]


def test_taps_leave_the_main_models_bits_alone(pair):
    step = pair.step([(0, 0, text(6))])
    tapped, means = finish(
        pair.model.forward_by_layer(pair.embedded(step), step, pair.drafter.taps)
    )
    assert torch.equal(tapped.values, pair.model.forward(pair.embedded(step), step).values)
    assert len(means) == len(pair.drafter.taps)


class HalfInputs(ReferenceOps):
    """Holds inputs in f16, as the GPU's kernels do."""

    def linear(self, x, matrix, *, as_input=False):
        return super().linear(x.half().float(), matrix)


def test_hidden_states_beyond_f16_are_observed(mini_q2, mini_drafters, kind):
    pair = Pair(mini_q2, mini_drafters[kind], backend=HalfInputs, layers=range(3, 6))
    step, windows = pair.step([(0, 0, text(4))]), []
    for size in (1, 1e5):
        hidden = pair.embedded(step)
        hidden = replace(hidden, values=size * hidden.values)
        pair.drafter.observe(step, hidden, [hidden.values.mean(1)] * 3, step.tokens)
        windows.append(pair.windows().float())
    assert (windows[1] - windows[0]).norm() < 0.05 * windows[0].norm()


@pytest.mark.gpu
def test_kernels_match_deepseeks_first_drafts(mini_q2, mini_drafters, kind):
    """Later drafts follow from a choice of token, which low precision may flip."""
    from finback.ops.triton.backend import TritonOps

    golden, pair = (
        load_golden(f"mini-{kind}"),
        Pair(mini_q2, mini_drafters[kind], "cuda:0", TritonOps),
    )
    logits = torch.cat([each[:, 0, ::4].cpu() for _, each in along_the_golden_text(pair, golden)])
    found = agreement(logits, golden["logits"][:, 0], logits.isfinite())
    print(kind, found)
    assert found.within(LOW_PRECISION)


@pytest.mark.gpu
def test_a_cuda_graph_drafts_the_same(mini_q2, mini_drafters, kind):
    from finback.ops.triton.backend import TritonOps

    pair = Pair(mini_q2, mini_drafters[kind], "cuda:0", TritonOps)
    step, tips = pair.step([(1, 0, text(6))], 2), pair.tips([(5, 1, 5, 9), (0, 3, -1, -1)], 1.0)
    hidden, tapped = finish(
        pair.model.forward_by_layer(pair.embedded(step), step, pair.drafter.taps)
    )

    def observe_and_draft():
        pair.drafter.observe(step, hidden, tapped, step.tokens)
        return pair.drafter.draft(hidden, tips, 3)

    expected, graph = observe_and_draft(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = observe_and_draft()
    pair.forget()
    graph.replay()
    assert torch.equal(found, expected)
