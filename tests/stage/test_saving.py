"""Saved state: the same bytes however it was taken, and the same logits once it is back."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from finback.core.batch import LAST_SAMPLED
from finback.core.sampling import Sampling
from finback.core.saved_kv import PageContents, Restore
from support.saved import assert_same, poison, restoring, resumed, saved_by
from support.stages import logits_of, open_split, open_stage, span, text

TOKENS = text(265)
REFERENCE = pytest.param("reference", marks=pytest.mark.long)
TRITON = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def quick_reference(request):
    if not torch.cuda.is_available():  # a captured graph must not keep what it decoded
        request.getfixturevalue("decode_once")


@pytest.fixture(scope="module", params=["cpu", REFERENCE, TRITON])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def device(backend):
    return "cuda:0" if backend == "triton" else "cpu"


@pytest.fixture(scope="module")
def stage(mini_q2, device, backend):
    with open_stage(mini_q2, device, backend=backend) as stage:
        yield stage


@pytest.fixture(scope="module")
def original(stage):
    """The state after 256 tokens, and the logits of the next 9 with nothing restored."""
    [saved] = saved_by(stage, span(TOKENS[:256], saves=((0, 256),)))
    return saved, logits_of(stage, TOKENS[256:265], start=256)


def test_a_restored_sequence_goes_on_with_the_same_bits_in_another_slot(stage, original):
    saved, expected = original
    poison(stage)
    assert torch.equal(resumed(stage, saved, TOKENS[256:265], slot=2), expected)


def test_each_part_of_a_restore_is_needed(stage, original):
    saved, expected = original
    following = span(TOKENS[256:265], 256, slot=2, wants_logits=True)
    whole = restoring(saved, following).restore
    for part in (replace(whole, snapshot=None), replace(whole, contents=())):
        poison(stage)
        [result] = stage.step([replace(following, restore=part)]).result()
        assert not torch.equal(result.logits, expected)


@pytest.fixture(scope="module")
def unrounded(mini_q2):
    """All of its state is f32, so that spans of other sizes give nearly the same values."""
    with open_stage(mini_q2, layers=range(4), roundings=False) as stage:
        yield stage, saved_by(stage, span(TOKENS[:128], saves=((0, 128),)))[0]


@pytest.mark.parametrize(("first", "end"), [(0, 150), (126, 145), (127, 144)])
def test_a_snapshot_inside_a_span_is_that_of_a_span_that_ends_there(unrounded, first, end):
    stage, expected = unrounded
    poison(stage)
    if first:
        stage.step([span(TOKENS[:first])])
    other = span(text(3, seed=1), slot=1)  # so that the span's rows are not the step's first
    asking = span(TOKENS[first:end], first, saves=((0, 128), (128, 128)))
    whole, bare = stage.step([other, asking]).result()[1].saved
    assert_same(bare.snapshot, whole.snapshot)
    assert all(len(pages) == 0 for pages in bare.pages.values())
    for ours, theirs in ((whole.snapshot, expected.snapshot), (whole.pages, expected.pages)):
        for layer, array in theirs.items():
            np.testing.assert_allclose(ours[layer].view("f4"), array.view("f4"), atol=1e-3)


def test_a_snapshot_inside_a_span_resumes_it(stage):
    asking = span(TOKENS[:150], saves=((0, 128),), wants_logits=True)
    [result] = stage.step([asking]).result()
    poison(stage)
    assert_near(resumed(stage, result.saved[0], TOKENS[128:150], slot=1), result.logits[128:])


def assert_near(logits, expected):
    """Roundings flip, and at a few positions an expert with them. Wrong state moves them all."""
    assert (logits - expected).std(dim=1).median() < 0.15 * expected.std()


def test_a_decode_saves_and_changes_no_bits(stage):
    def decoded(saves):
        drawn = {"sampling": Sampling(seed=1, logprobs=1)}
        steps = [stage.step([span(TOKENS[:126], **drawn)])]
        for at in range(126, 130):
            wanted = saves if at == 127 else ()
            steps.append(stage.step([span([LAST_SAMPLED], at, saves=wanted, **drawn)]))
        return [step.result()[0] for step in steps]

    plain, saving = decoded(()), decoded(((0, 128),))
    assert [each.tokens for each in saving] == [each.tokens for each in plain]
    again = span([saving[2].tokens[0].id], 128, slot=1, sampling=Sampling(seed=1, logprobs=1))
    [result] = stage.step([restoring(saving[2].saved[0], again)]).result()
    assert result.tokens == plain[3].tokens


def test_a_small_step_that_must_be_watched_gives_the_bits_of_one_that_is_not(stage):
    def logits(saves):
        stage.step([span(TOKENS[:120])])
        step = stage.step([span(TOKENS[120:150], 120, saves=saves, wants_logits=True)])
        return step.result()[0].logits

    assert torch.equal(logits(((0, 128),)), logits(()))


def test_nothing_of_an_earlier_sequence_is_saved(stage, original):
    poison(stage)
    [saved] = saved_by(stage, span(TOKENS[:256], saves=((0, 256),)))
    assert_same(saved.pages, original[0].pages)
    assert_same(saved.snapshot, original[0].snapshot)


def test_more_state_than_the_pinned_ring_holds_moves_in_pieces(mini_q2, device, backend, original):
    snapshot, widths = original[0].snapshot, original[0].pages
    count, random = 640, np.random.default_rng(0)
    pages = {n: random.integers(0, 100, (count, a.shape[1]), np.uint8) for n, a in widths.items()}
    assert sum(a.nbytes for a in pages.values()) > 25 * sum(a.nbytes for a in snapshot.values())
    end = 128 * (count + 1)
    with open_stage(mini_q2, device, ctx=end, chunk=128, backend=backend) as stage:
        step = span(TOKENS[:1], end - 1, saves=((0, end),))
        contents = [
            PageContents(step.pages[at : at + 300][: count - at], rows_of(pages, at, at + 300))
            for at in range(0, count, 300)
        ]
        [saved] = saved_by(stage, replace(step, restore=Restore(contents)))
    assert_same(rows_of(saved.pages, 0, count), pages)


def rows_of(layers, start, stop):
    return {layer: array[start:stop] for layer, array in layers.items()}


def test_state_saved_under_one_cut_opens_under_another(mini_q2, device, backend, original):
    saved, expected = original
    with open_split(mini_q2, [device] * 3, [1, 4], backend=backend) as split:
        assert torch.equal(resumed(split, saved, TOKENS[256:265], slot=1), expected)
        [again] = saved_by(split, span(TOKENS[:256], saves=((0, 256),)))
    assert_same(again.pages, saved.pages)
    assert_same(again.snapshot, saved.snapshot)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)
def test_state_crosses_between_backends(mini_q2, original):
    saved, expected = original
    with open_split(mini_q2, ["cpu", "cuda:0"], [3]) as mixed:
        logits = resumed(mixed, saved, TOKENS[256:265])
    assert_near(logits, expected)


def test_arrays_own_their_memory_and_nothing_else_keeps_them(mini_q2, device, backend):
    with open_split(mini_q2, [device] * 2, [3], backend=backend) as split:
        [saved] = saved_by(split, span(TOKENS[:128], saves=((0, 128),), sampling=Sampling()))
        arrays = [*saved.pages.values(), *saved.snapshot.values()]
        assert all(array.base is None and array.flags.c_contiguous for array in arrays)
        following = span(TOKENS[128:129], 128, slot=1, sampling=Sampling())
        split.step([restoring(saved, following)]).result()
        references = [weakref.ref(array) for array in arrays]
        del saved, arrays
        gc.collect()
        assert not any(reference() is not None for reference in references)


def test_mistaken_saves_and_restores_are_refused(stage, original):
    saved, following = original[0], span([1], 256)
    cut = {**saved.snapshot, 2: saved.snapshot[2][1:]}
    signed = {**saved.snapshot, 2: saved.snapshot[2].view(np.int8)}
    mistakes = [
        ("cannot save", replace(following, saves=((0, 256),))),
        ("cannot save", replace(following, saves=((0, 384),))),
        ("cannot save", span([1], 255, saves=((64, 256),))),
        ("cannot save", span([1], 255, saves=((384, 256),))),
        ("for layer 2", replace(following, restore=Restore(snapshot=cut))),
        ("for layer 2", replace(following, restore=Restore(snapshot=signed))),
        ("for layer 0", replace(following, restore=Restore(snapshot={}))),
        ("no snapshot", span([1], 255, restore=Restore(snapshot=saved.snapshot))),
    ]
    for words, pages in (
        ("twice", [1, 1]),
        ("outside", [0, 32]),
        ("outside", [-1, 0]),
        ("shape", [0]),
    ):
        restore = Restore([PageContents(pages, saved.pages)])
        mistakes.append((words, replace(following, restore=restore)))
    for words, mistake in mistakes:
        with pytest.raises(ValueError, match=words):
            stage.step([mistake])
