"""A stage whose ranks are real processes: over Gloo on the CPU, or over NCCL on one GPU."""

import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import httpx
import pytest
import torch

import finback
from finback.core.batch import LogitsEdit
from finback.core.errors import DeviceError, EngineError, LinkError
from finback.core.placement import Placement, Shard
from finback.core.sampling import Sampling
from finback.stage.assemble import open_stages
from finback.stage.engram.tables import EngramTables
from finback.stage.local import LocalStage
from finback.stage.tensor_parallel import commands, leader, supervisor, watchdog
from finback.stage.tensor_parallel.exchange import Exchange
from finback.weights.checkpoint import open_checkpoint
from support.cluster import ANSWERS, Nodes, answer, in_background
from support.golden import (
    DEFAULTS,
    F32_PLAIN,
    F32_ROUNDED,
    LOW_PRECISION,
    against_golden,
    load_golden,
)
from support.ranks import followers_of, is_running, load_split
from support.stages import capacity_for, logits_of, place_layers, sampled_after, span, text
from support.waiting import PATIENCE, eventually

GREEDY = {"temperature": 0, "ignore_eos": True}


def open_ranks(path, ranks, device="cpu", *, ctx=1024, backend=None, roundings=True):
    checkpoint = open_checkpoint(path)
    layers, followers = range(checkpoint.config.layers), (device,) * (ranks - 1)
    stage = place_layers(checkpoint, device, layers, backend, followers=followers)
    placement = Placement(stages=(stage,), capacity=capacity_for(ctx), reason="")
    return closing(open_stages(checkpoint, placement, roundings=roundings))


def check_golden(stage, name, flavour, limits, chunks):
    golden = load_golden(name)
    for chunk in chunks:
        found = against_golden(logits_of(stage, golden["tokens"].tolist(), chunk), golden, flavour)
        print(name, flavour, chunk, found)
        assert found.within(limits), f"chunks of {chunk}"


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not followers_of(os.getpid())


@pytest.mark.parametrize(
    ("ranks", "backend", "flavour", "limits"),
    [
        (2, "reference", "plain", F32_PLAIN),
        pytest.param(4, "reference", "plain", F32_PLAIN, marks=pytest.mark.long),
        pytest.param(2, "reference", "rounded", F32_ROUNDED, marks=pytest.mark.long),
        pytest.param(4, "cpu", "rounded", LOW_PRECISION, marks=pytest.mark.long),
    ],
)
def test_ranks_meet_the_goldens(mini_q2, ranks, backend, flavour, limits):
    """Among four ranks, a step of over 64 tokens is summed in another way than a smaller one."""
    with open_ranks(mini_q2, ranks, backend=backend, roundings=flavour == "rounded") as stage:
        check_golden(stage, "mini-q2", flavour, limits, [250] if ranks == 2 else [65])


@pytest.mark.long
def test_ranks_meet_the_goldens_of_v41_and_get_time_to_read_its_rows(v41_mini):
    with open_ranks(v41_mini, 2, roundings=False) as stage:
        check_golden(stage, "v41-mini", "plain", F32_PLAIN, [None])
        timer, batch = stage.stages[0]._supervisor.watchdog, [span(text(10))]
        with patch.object(timer, "timing", wraps=timer.timing) as timing:
            stage.step(batch).result()
    extra = timing.call_args.args[2] - watchdog.allowance(batch, 11, pauses=False)
    assert extra == pytest.approx(10 * 2 * 12 / 10_000)  # all tokens' and ranks' rows


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_replay_graphs_and_meet_the_goldens(slice_q2):
    with open_ranks(slice_q2, 2, "cuda:0", ctx=2300) as stage:
        assert stage.stages[0].runner.replays(1)
        check_golden(stage, "slice-q2", "rounded", DEFAULTS, [None, 60])
        assert sampled_after(stage, text(9), 4) == sampled_after(stage, text(9), 4, slot=1)


def test_every_rank_gives_up_its_graphs_if_one_finds_them_wrong(caplog):
    class BesideAWrongGraph:
        shard = Shard(0, 2)

        def all_gather(self, columns):
            return torch.cat([columns, torch.full_like(columns, 12)], dim=1)

    checkpoint = open_checkpoint("demo")
    placement = place_layers(checkpoint, "cpu", range(1), graphs="checked")
    LocalStage(checkpoint, placement, capacity_for(128), ranks=BesideAWrongGraph()).close()
    assert "for steps of 12 tokens. Running as with --no-graphs" in caplog.text


@pytest.fixture
def nodes(tmp_path):
    with closing(Nodes(tmp_path)) as nodes:
        yield nodes


@pytest.mark.long
def test_a_coordinator_and_a_worker_with_two_ranks_each(nodes):
    worker = nodes.worker("demo", "3:output", "--tensor-parallel", 2, devices="cpu,cpu")
    first, second, _ = ANSWERS
    with nodes.load("demo", "0:2", devices=["cpu", "cpu"], tensor_parallel=2) as model:
        assert [stage.devices for stage in model.placement.stages] == [("cpu", "cpu")] * 2
        for question in (first, second, first):
            assert answer(model, question) == ANSWERS[question]
        [follower] = followers_of(worker.pid)
        worker.kill()
        eventually(lambda: not is_running(follower))


def continuation(model, prompt):
    generation = model.submit(prompt, max_tokens=6, logprobs=1, **GREEDY)
    return list(generation), generation.cached_tokens


@pytest.mark.long
def test_a_disk_cache_serves_another_degree(mini_q2, tmp_path):
    options = {"ctx": 512, "kv_disk_dir": tmp_path, "roundings": False}
    first, second = text(200, seed=1), text(200, seed=2)

    def assert_reused(found, expected):
        assert (found[1], expected[1]) == (128, 0)
        assert [token.id for token in found[0]] == [token.id for token in expected[0]]
        logprobs = [token.logprob for token in expected[0]]
        assert [token.logprob for token in found[0]] == pytest.approx(logprobs, abs=1e-3)

    with finback.load(mini_q2, devices=["cpu"], **options) as whole:
        unsplit = continuation(whole, first)
    with load_split(mini_q2, 2, **options) as model:
        assert_reused(continuation(model, first), unsplit)
        split = continuation(model, second)
    with finback.load(mini_q2, devices=["cpu"], **options) as whole:
        assert_reused(continuation(whole, second), split)


@pytest.mark.long
def test_two_stages_of_two_ranks_give_each_request_what_one_gives_it_alone(mini_q2, mini_drafters):
    """Here decodes run ahead, wait for edits, verify drafts and overtake a paused prompt."""
    requests = [
        (text(5, seed=1), {"max_tokens": 24, "presence_penalty": 1.5}),
        (text(9, seed=2), {"max_tokens": 24, "logit_bias": {7: 3.0}, "prompt_logprobs": 1}),
        (text(140, seed=3), {"max_tokens": 4}),
    ]

    def submit(model, prompt, options):
        return model.submit(prompt, seed=1, logprobs=1, ignore_eos=True, **options)

    sizes = {"ctx": 256, "chunk": 256}
    with load_split(mini_q2, 2, speculation=False, **sizes) as model:
        alone = [list(submit(model, *request)) for request in requests]
    with load_split(mini_q2, 2, stages=2, draft=mini_drafters["dspark"], **sizes) as model:
        generations, together = [], []
        for request in requests:  # each prompt is read by itself, while the earlier ones decode
            generations.append(iter(submit(model, *request)))
            together.append([next(generations[-1])])
        assert [[*a, *b] for a, b in zip(together, generations, strict=True)] == alone


def test_ranks_stay_in_step_through_pauses_and_edits_until_one_dies():
    sampling, forced = Sampling(temperature=0), LogitsEdit({9: 1e4})
    with open_ranks("demo", 2, backend="cpu") as stage:
        expected = sampled_after(stage, text(9), 3)
        prompt = stage.step([span(text(300), slot=1, wants_logits=True)], background=True)
        assert sampled_after(stage, text(9), 3) == expected
        assert torch.equal(prompt.result()[0].logits, logits_of(stage, text(300), slot=2))

        late, lost = Future(), Future()
        edited = stage.step([span(text(9), sampling=sampling, late_edit=late)])
        late.set_result(forced)
        assert edited.result()[0].tokens[0].id == 9
        following = stage.step([span([-1], 9, sampling=sampling, wants_logits=True)])
        logits = following.result()[0].logits  # of every rank's own idea of the last token
        assert torch.equal(logits, logits_of(stage, [*text(9), 9], slot=2)[-1:])

        abandoned = stage.step([span(text(9), sampling=sampling, late_edit=lost)])
        lost.set_exception(LinkError("the coordinator is gone"))
        with pytest.raises(LinkError):
            abandoned.result()
        assert sampled_after(stage, text(9), 3) == expected

        with patch.object(EngramTables, "check", side_effect=EngineError("No rows came.")):
            assert stage.failure == "No rows came."

        os.kill(*followers_of(os.getpid()), signal.SIGKILL)
        eventually(lambda: not stage.health()[0].alive)
        with pytest.raises(EngineError, match="Rank 1"):
            logits_of(stage, text(3))


@pytest.mark.faults
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGKILL, r"ended by a signal \(Killed\)"),
        (signal.SIGSTOP, "was silent for 2 seconds"),
    ],
)
def test_a_lost_rank_fails_the_open_request_by_name(monkeypatch, fault, cause):
    with load_split("demo", 2) as model, ThreadPoolExecutor(1) as reader:
        monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 2.0)
        tokens = iter(model.submit(text(9), max_tokens=10_000, **GREEDY))
        next(tokens)
        [follower] = followers_of(os.getpid())
        os.kill(follower, fault)
        with pytest.raises(EngineError, match=f"Rank 1 of the tensor split, on cpu, {cause}"):
            reader.submit(list, tokens).result(PATIENCE)
        eventually(lambda: not is_running(follower))


@pytest.mark.faults
def test_a_rank_that_lives_but_never_joins_a_step_fails_it_within_seconds(monkeypatch):
    send = commands.Channel.send

    def losing_launches(self, message, payload=b""):
        if not isinstance(message, commands.Launch):
            send(self, message, payload)

    with load_split("demo", 2) as model, ThreadPoolExecutor(1) as reader:
        [follower] = followers_of(os.getpid())
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 1.0)
        monkeypatch.setattr(commands.Channel, "send", losing_launches)
        with pytest.raises(EngineError, match=r"on cpu, cpu made no progress in \d+ seconds"):
            reader.submit(list, model.submit(text(9), max_tokens=2)).result(PATIENCE)
        eventually(lambda: not is_running(follower))


@pytest.mark.faults
@pytest.mark.parametrize("waiting", ["the leader", "the follower"])
def test_a_collective_that_hangs_during_loading_ends_the_load(monkeypatch, waiting):
    """Every process lives and sends its heartbeats, but one rank waits for the other."""
    reserve = LocalStage.reserve_scratch

    def then_hang(self):
        reserve(self)
        monkeypatch.setattr(supervisor, "LOADING_STALL_SECONDS", 2.0)
        if waiting == "the leader":  # the follower's load has no such collective
            self._ranks.all_gather(torch.zeros(1, 1, device="cpu"))

    def never_ready(self):
        message, payload = receive(self)
        if isinstance(message, commands.Heartbeat) and message.state == "ready":
            message = commands.Heartbeat(state="loading")
        return message, payload

    receive = commands.Channel.receive
    monkeypatch.setattr(LocalStage, "reserve_scratch", then_hang)
    if waiting == "the follower":
        monkeypatch.setattr(commands.Channel, "receive", never_ready)
    with pytest.raises(DeviceError, match="on cpu, cpu made no progress in loading for 2 seconds"):
        in_background(load_split, "demo", 2).result(PATIENCE)


@pytest.mark.faults
def test_a_follower_leaves_its_error_to_the_leader_and_tidies_up_after_one_that_died(
    tmp_path, capfd
):
    """A leader's death can reach a follower as a collective's error, before its socket closes."""
    (folder := tmp_path / "ranks").mkdir()
    follower = supervisor._Follower(["cpu", "cpu"], 1, [str(folder), "demo"])
    with follower.process, closing(follower.channel):
        follower.channel.send(commands.Resume())  # which is out of turn
        while not isinstance(failed := follower.channel.receive()[0], commands.Failed):
            pass
    assert failed.trace.startswith("Traceback")
    assert "Traceback" not in capfd.readouterr().err
    assert (follower.process.returncode, folder.exists()) == (0, False)


@pytest.mark.faults
def test_an_idle_server_that_loses_a_rank_says_so_and_exits(nodes):
    flags = ["--devices", "cpu,cpu", "--tensor-parallel", 2, "--port", 0]
    server = nodes.start("serve", "demo", *flags)
    url = server.says(r"Serving .* at (http://\S+)")
    [follower] = followers_of(server.pid)
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
        os.kill(follower, signal.SIGTERM)  # which a service manager may send to every process
        assert http.post("/v1/completions", json={"prompt": "1", "max_tokens": 2}).is_success
        assert http.get("/health").is_success
        os.kill(follower, signal.SIGKILL)
        eventually(lambda: http.get("/health").status_code == 503)
        assert "Rank 1 of the tensor split" in http.get("/health").text
    assert server.status() == 1
    assert "Rank 1 of the tensor split" in server.log.splitlines()[-1]


@pytest.mark.faults
def test_an_idle_worker_that_loses_a_rank_says_so_and_exits(nodes):
    worker = nodes.worker("demo", "3:output", "--tensor-parallel", 2, devices="cpu,cpu")
    with nodes.load("demo", "0:2"):
        os.kill(*followers_of(worker.pid), signal.SIGKILL)
        assert worker.status() == 1
        assert "Rank 1 of the tensor split, on cpu, ended" in worker.log


@pytest.mark.faults
@pytest.mark.parametrize("fault", ["damages", "hangs"])
def test_the_self_test_names_the_collective_that_fails(monkeypatch, fault):
    sound, released = Exchange.all_to_all, Future()

    def faulty(self, rows):
        if fault == "hangs":
            released.result()
        received = sound(self, rows)
        received[1, :3] += 1
        return received

    monkeypatch.setattr(Exchange, "all_to_all", faulty)
    monkeypatch.setattr(leader, "SELF_TEST_SECONDS", 5.0)
    what = "did not finish in 5 seconds" if fault == "hangs" else "delivered 3 wrong values"
    with pytest.raises(
        DeviceError, match=f"rank 0 .*an all-to-all of 4,096 bytes over Gloo {what}"
    ):
        load_split("demo", 2)
    released.set_result(None)
