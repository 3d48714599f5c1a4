"""`--replan`, with workers as real processes that are lost for good, or return."""

import signal
import time

import pytest

import finback
from finback.core.placement import LOCAL
from finback.remote.replanning import MIN_IDLE_SECONDS
from support.cluster import ANSWERS, answer, in_background
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.faults

SKY, SUM = "Why is the sky blue?", "What is 2 plus 2?"
REPLAN = {"replan": True, "worker_grace": 0.2}
FIRST_CUT = [range(2), range(2, 4), range(4, 6)]


def cut(model):
    return [stage.layers for stage in model.placement.stages]


def serves_on(model, nodes):
    return model.failure is None and len({stage.node for stage in model.placement.stages}) == nodes


def sampled(model, seed):
    """Sample hot enough that a token which was lost, repeated or miscomputed changes the rest."""
    prompt = [(seed + 7 * n) % 200 + 20 for n in range(130)]
    generation = model.submit(prompt, max_tokens=40, temperature=3, seed=seed, ignore_eos=True)
    return [token.id for token in generation]


@pytest.mark.parametrize("lost", [0, 1], ids=["the middle", "the head"])
def test_streams_outlive_one_of_two_workers_which_is_later_taken_back(nodes, lost):
    sizes = {"ctx": 1024, "chunk": 64, "speculation": False}
    with finback.load("demo", devices=["cpu"], **sizes) as whole:
        expected = [sampled(whole, seed) for seed in range(2)]
    layers = ["2:3", "4:output"]
    workers = [
        nodes.worker("demo", each, fault=(30, signal.SIGKILL) if index == lost else None)
        for index, each in enumerate(layers)
    ]
    with nodes.load("demo", "0:1", **sizes, **REPLAN) as model:
        streams = [in_background(sampled, model, seed) for seed in range(2)]
        assert [stream.result(PATIENCE) for stream in streams] == expected
        assert workers[lost].status() == -signal.SIGKILL
        assert model.stats().prefilled_tokens < 3 * 130  # they resumed from the prefix cache
        assert serves_on(model, 2)
        assert [layer for stage in cut(model) for layer in stage] == list(range(6))
        assert [each.alive for each in model.stage_health()] == [True, True]

        nodes.worker("demo", layers[lost])
        eventually(lambda: serves_on(model, 3))
        assert cut(model) == FIRST_CUT
        cached = model.stats().cached_tokens
        assert sampled(model, 0) == expected[0]
        assert model.stats().cached_tokens == cached + 128


def test_an_idle_server_heals_alone_and_a_busy_one_takes_nobody_back(nodes):
    worker = nodes.worker("demo", None)
    with nodes.load("demo", None, workers=1, **REPLAN) as model:
        worker.kill()
        eventually(lambda: serves_on(model, 1))
        assert [(stage.node, stage.head) for stage in model.placement.stages] == [(LOCAL, True)]

        returning = nodes.worker("demo", None)
        while "stands by" not in returning.log:
            assert answer(model, SUM) == ANSWERS[SUM]
        for _ in range(3):
            assert len(list(model.submit([5], max_tokens=100, ignore_eos=True))) == 100
            assert serves_on(model, 1)
        eventually(lambda: serves_on(model, 2))
        assert answer(model, SKY) == ANSWERS[SKY]


def test_a_survivor_that_dies_during_the_replan_is_planned_around(nodes):
    first, second = nodes.worker("demo", "2:3"), nodes.worker("demo", "4:5", fault=("load", 2))
    with nodes.load("demo", "0:1", **REPLAN) as model:
        first.kill()
        reply = in_background(answer, model, SKY)
        second.says("Joined", times=2)
        second.kill()
        assert reply.result(PATIENCE) == ANSWERS[SKY]
        assert serves_on(model, 1)


def test_a_worker_that_fails_to_be_taken_back_interrupts_only_once(nodes):
    worker = nodes.worker("demo", "3:output")
    with nodes.load("demo", "0:2", **REPLAN) as model:
        worker.kill()
        eventually(lambda: serves_on(model, 1))
        failing = nodes.worker("demo", "3:output", fault=("load", 0, "hang"))
        failing.says("Fault in loading")
        reply = in_background(answer, model, SKY)
        failing.kill()
        assert reply.result(PATIENCE) == ANSWERS[SKY]
        placement = model.placement
        nodes.worker("demo", "3:output").says("stands by")
        time.sleep(2 * MIN_IDLE_SECONDS)
        assert answer(model, SUM) == ANSWERS[SUM]
        assert model.placement is placement


def test_a_survivor_that_restarts_gets_its_new_layers(nodes):
    first, second = nodes.worker("demo", "2:3"), nodes.worker("demo", "4:output")
    with nodes.load("demo", "0:1", replan=True, worker_grace=3) as model:
        first.kill()
        eventually(lambda: serves_on(model, 2))
        placement = model.placement
        nodes.worker("demo", "4:output").says("already has a worker")
        second.kill()
        assert answer(model, SKY) == ANSWERS[SKY]
        assert model.placement is placement


def test_if_the_rest_is_too_small_the_error_says_by_how_much_and_nothing_is_unloaded(nodes):
    worker = nodes.worker("demo", "1:output")
    with nodes.load("demo", "0:0", pool_tokens=2**21, host_ram=0.75, **REPLAN) as model:
        worker.kill()
        with pytest.raises(finback.EngineError, match=r"was lost.* it is [\d.]+ .iB short"):
            in_background(answer, model, SKY).result(PATIENCE)
        assert "short" in model.failure
        placement = model.placement
        nodes.worker("demo", "1:output")
        eventually(lambda: model.failure is None)
        assert answer(model, SKY) == ANSWERS[SKY]
        assert model.placement is placement


def test_closing_does_not_wait_for_a_replan(nodes):
    first, second = nodes.worker("demo", "2:3"), nodes.worker("demo", "4:output")
    model = nodes.load("demo", "0:1", **REPLAN)
    second.signal(signal.SIGSTOP)
    first.kill()
    reply = in_background(answer, model, SKY)
    eventually(lambda: "shared out again" in (model.failure or ""))
    eventually(lambda: not any(each.alive for each in model.stage_health()))
    in_background(model.close).result(20)
    with pytest.raises(finback.EngineError, match="closed"):
        reply.result(PATIENCE)


def test_the_coordinator_takes_the_head_if_the_survivor_has_no_drafter(
    nodes, mini_q2, mini_drafters
):
    nodes.worker(mini_q2, "2:3")
    last = nodes.worker(mini_q2, "4:output", "--draft", mini_drafters["mtp"])
    sizes = {"ctx": 256, "chunk": 64, "max_streams": 2}
    with nodes.load(mini_q2, "0:1", draft=mini_drafters["mtp"], **sizes, **REPLAN) as model:
        options = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "ignore_eos": True}
        expected = list(model.submit(range(5, 20), **options))
        last.kill()
        assert list(model.submit(range(5, 20), **options)) == expected
        assert serves_on(model, 2)
        assert model.placement.stages[-1].node == LOCAL
