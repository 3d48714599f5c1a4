"""`finback.load` on a random model: requests must not notice each other, or what came before."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import finback
from finback.planner.options import Options
from finback.planner.preflight import place
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint
from support.golden import F32_PLAIN, LOW_PRECISION, agreement
from support.stages import CPU, GPU

SIZES = {"ctx": 256, "chunk": 128, "max_streams": 4}

pytestmark = pytest.mark.parametrize("device", [CPU, GPU], scope="module")


def options(device):
    """Without the roundings, which only the CPU can skip, a change of batching barely shows."""
    return {"devices": [device], "roundings": device != "cpu", **SIZES}


@pytest.fixture(scope="module")
def model(mini_q2, device):
    with finback.load(mini_q2, **options(device)) as model:
        yield model


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1024), k=length)


def answer(model, tokens, **options):
    """Tokens with their log-probabilities, so that equality means the same bits."""
    options = {"max_tokens": 2, "seed": 1, "logprobs": 2, "ignore_eos": True} | options
    return list(model.submit(tokens, **options))


def assert_agree(logits, expected, device):
    found = agreement(logits, expected, logits.argmax(1) == expected.argmax(1))
    assert found.within(F32_PLAIN if device == "cpu" else LOW_PRECISION), found


def assert_follows(model, tokens, sampled, device):
    """The log-probabilities of each step are those of the whole text, run alone."""
    logits = model.logits(tokens + [token.id for token in sampled[:-1]])[len(tokens) - 1 :]
    errors = sorted(
        abs(row[id].item() - logprob)
        for row, token in zip(logits.log_softmax(1), sampled, strict=True)
        for id, logprob in [(token.id, token.logprob), *token.alternatives]
    )
    if device == "cpu":
        assert errors[-1] < 1e-3
    else:
        assert errors[len(errors) * 9 // 10] < 2 * LOW_PRECISION.p95 * logits.std().item()


@pytest.mark.usefixtures("decode_once")
def test_logits_are_a_cpu_matrix_whatever_the_chunk(model, device):
    whole = model.logits(prompt(140))
    assert (whole.shape, whole.dtype, whole.device.type) == ((140, 1024), torch.float32, "cpu")
    assert_agree(model.logits(torch.tensor(prompt(140), device="cpu"), chunk=50), whole, device)


@pytest.mark.usefixtures("decode_once")
def test_a_sequence_in_a_batch_equals_itself_alone(model, device):
    alone = model.logits(prompt(140))
    with (
        model.submit(prompt(9, seed=1), ignore_eos=True, logprobs=2) as decoding,
        model.submit(prompt(30, seed=2), ignore_eos=True),
    ):
        batched = model.logits(prompt(140), chunk=40)
    assert_agree(batched, alone, device)
    sampled = list(decoding)
    assert len(sampled) >= 4
    assert_follows(model, prompt(9, seed=1), sampled, device)


@pytest.mark.usefixtures("decode_once")
def test_a_preempted_request_continues_where_it_stopped(mini_q2, device, monkeypatch):
    checkpoint = open_checkpoint(mini_q2)
    placement = place(checkpoint, Options(**options(device))).placement
    placement = replace(placement, capacity=replace(placement.capacity, chunk=256, pages=3))
    stage = LocalStage(
        checkpoint, placement.stages[0], placement.capacity, roundings=device != "cpu"
    )
    step, queued, restarts = stage.step, threading.Event(), []

    def watch(batch, **options):
        assert queued.wait(60)
        restarts.extend(span for span in batch if span.start == 0)
        return step(batch, **options)

    monkeypatch.setattr(stage, "step", watch)
    prompts = [prompt(125, seed=1), prompt(126, seed=2)]
    with finback.Model("mini", checkpoint.vocabulary, placement, stage) as model:
        generations = [model.submit(p, max_tokens=6, logprobs=2, ignore_eos=True) for p in prompts]
        queued.set()
        answers = [list(generation) for generation in generations]
        assert len(restarts) == 3
        for tokens, sampled in zip(prompts, answers, strict=True):
            assert len(sampled) == 6
            assert_follows(model, tokens, sampled, device)


def test_later_requests_equal_those_of_a_fresh_model(model, mini_q2, device):
    prompts = [prompt(135, seed=3), prompt(6, seed=4), prompt(21, seed=5)]
    in_a_row = [answer(model, tokens) for tokens in prompts]
    for tokens, expected in zip(prompts[1:], in_a_row[1:], strict=True):
        with finback.load(mini_q2, **options(device)) as fresh:
            assert answer(fresh, tokens) == expected


def test_two_models_do_not_disturb_each_other(model, mini_q4, device):
    mine = answer(model, prompt(12))
    with finback.load(mini_q4, **options(device)) as other, ThreadPoolExecutor(2) as threads:
        theirs = answer(other, prompt(12))
        together = list(threads.map(answer, [model, other], [prompt(12)] * 2))
    assert mine != theirs
    assert together == [mine, theirs]
    assert answer(model, prompt(12)) == mine


def test_a_seed_repeats_and_no_seed_does_not(model):
    def ids(**options):
        return [token.id for token in answer(model, prompt(3), temperature=50, **options)]

    assert ids(seed=7) == ids(seed=7) != ids(seed=8)
    assert ids(seed=None) != ids(seed=None)


def test_requests_in_one_batch_keep_their_own_sampling(model):
    narrow = [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}]
    generations = [
        model.submit(prompt(3), **{"temperature": 50, **each}, max_tokens=2, logprobs=1, seed=1)
        for each in [{}, *narrow]
    ]
    greedy = [[token.id == token.alternatives[0][0] for token in each] for each in generations]
    assert greedy == [[False, False]] + [[True, True]] * 4


def bytes_held(device):
    gc.collect()
    if device != "cpu":
        return torch.cuda.memory_allocated(device)
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def test_close_frees_the_memory_and_the_thread(model, mini_q2, device):
    answer(model, prompt(3))  # whatever torch keeps for itself exists by now
    threads, before = set(threading.enumerate()), bytes_held(device)
    other = finback.load(mini_q2, **options(device))
    unfinished = other.submit(prompt(3), ignore_eos=True)
    next(unfinished)
    assert bytes_held(device) - before > mini_q2.stat().st_size // 2
    other.close()
    assert bytes_held(device) <= before
    assert set(threading.enumerate()) <= threads
    assert "closed" in other.failure
    with pytest.raises(finback.EngineError, match="closed"):
        other.logits(prompt(3))
