"""Workers and coordinators that die, freeze, dawdle or are cut off, as real processes."""

import json
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import finback
from finback.core.collector import COLLECTOR_PAUSED
from finback.remote.link import Link
from support.cluster import ANSWERS, answer, in_background
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.faults

SKY, SUM = "Why is the sky blue?", "What is 2 plus 2?"
CHUNK = 4  # so that the question takes several steps


def asking(model, question=SKY):
    return in_background(answer, model, question)


@pytest.mark.parametrize(
    ("step", "fault", "num_tokens"),
    [
        (2, signal.SIGKILL, CHUNK),
        (12, signal.SIGKILL, 1),
        (12, signal.SIGSTOP, 1),
        (12, RuntimeError("the GPU fell off the bus"), 1),
    ],
    ids=["killed in prefill", "killed in decode", "frozen", "failed"],
)
def test_a_stream_continues_on_a_replacement(nodes, step, fault, num_tokens):
    worker = nodes.worker("demo", "3:output", fault=(step, fault))
    with nodes.load("demo", "0:2", chunk=CHUNK) as model:
        reply = asking(model)
        worker.says(f"Fault before a step of {num_tokens}")
        assert "layers 3:5 and output was lost" in eventually(lambda: model.failure)
        assert not model.fatal
        assert not reply.done()
        nodes.worker("demo", "3:output")
        assert reply.result(PATIENCE) == ANSWERS[SKY]
        assert model.failure is None
        assert answer(model, SUM) == ANSWERS[SUM]


def test_lost_steps_and_links_do_not_pile_up_until_python_collects(nodes, monkeypatch):
    links, listen = [], Link.listen
    monkeypatch.setattr(
        Link, "listen", lambda *args: links.append(weakref.ref(args[0])) or listen(*args)
    )
    worker = nodes.worker("demo", "3:output", fault=(5, signal.SIGKILL))
    with COLLECTOR_PAUSED, nodes.load("demo", "0:2") as model:
        reply = asking(model)
        for fault in ((5, signal.SIGKILL), None):  # a thread may still hold the latest loss
            assert worker.status() == -signal.SIGKILL
            worker = nodes.worker("demo", "3:output", fault=fault)
        assert reply.result(PATIENCE) == ANSWERS[SKY]
        eventually(lambda: links[0]() is None)


def test_an_http_stream_continues_on_a_replacement(nodes):
    httpx = pytest.importorskip("httpx")
    worker = nodes.worker("demo", "3:output", fault=(12, signal.SIGKILL))
    server = nodes.server("demo", "0:2", "--ctx", 1024, "--chunk", CHUNK)
    url = server.says(r"Serving .* at (http://\S+)")
    messages = [{"role": "user", "content": SKY}]
    body = {"messages": messages, "temperature": 0, "reasoning_effort": "none", "stream": True}
    choices = []

    def read():
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    choices.extend(json.loads(line.removeprefix("data: "))["choices"])

    def text():
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        assert client.get("/health").status_code == 200
        reading = in_background(read)
        assert worker.status() == -signal.SIGKILL
        eventually(lambda: client.get("/health").status_code == 503)
        assert eventually(text) != ANSWERS[SKY]
        assert not reading.done()
        nodes.worker("demo", "3:output")
        reading.result(PATIENCE)
        assert (text(), choices[-1]["finish_reason"]) == (ANSWERS[SKY], "stop")
        assert client.get("/health").status_code == 200


def test_a_worker_whose_step_hangs_is_dropped_and_exits(nodes, monkeypatch):
    worker = nodes.worker("demo", "3:output", fault=(3, "hang"))
    with nodes.load("demo", "0:2") as model:
        reply = asking(model)
        worker.says("Fault")
        with monkeypatch.context() as patch:
            patch.setattr("finback.remote.peer.STEP_SECONDS", 1.0)
            assert "has not finished a step" in eventually(lambda: model.failure)
        assert worker.status() == 1
        assert "A step is stuck" in worker.log
        nodes.worker("demo", "3:output")
        assert reply.result(PATIENCE) == ANSWERS[SKY]


def test_a_worker_keeps_its_layers_only_while_its_loading_advances(nodes, monkeypatch, caplog):
    loading = nodes.loading("demo", "0:2")
    worker = nodes.worker("demo", "3:output", fault=("load", 8, "hang"))
    worker.says("Joined")
    with monkeypatch.context() as patch:
        patch.setattr("finback.remote.peer.STEP_SECONDS", 6.0)
        eventually(lambda: "has not advanced in loading" in caplog.text)
    assert "Fault in loading" in worker.log
    nodes.worker("demo", "3:output")
    with loading.result(PATIENCE) as model:
        assert answer(model, SUM) == ANSWERS[SUM]


def test_several_sequences_survive_the_loss_of_a_worker_in_the_middle(nodes):
    middle = nodes.worker("demo", "2:3", fault=(14, signal.SIGKILL))
    nodes.worker("demo", "4:5")
    with nodes.load("demo", "0:1", chunk=CHUNK) as model:
        replies = {question: asking(model, question) for question in ANSWERS}
        assert middle.status() == -signal.SIGKILL
        nodes.worker("demo", None)
        assert {question: each.result(PATIENCE) for question, each in replies.items()} == ANSWERS


def test_a_slow_worker_is_not_taken_for_dead(nodes, caplog):
    nodes.worker("demo", "3:output", fault=(1, 10.0))
    with nodes.load("demo", "0:2", worker_grace=0) as model:
        assert answer(model, SKY) == ANSWERS[SKY]
    assert "lost" not in caplog.text


def test_after_the_grace_requests_fail_until_a_frozen_worker_thaws(nodes):
    worker = nodes.worker("demo", "3:output", fault=(3, signal.SIGSTOP))
    with nodes.load("demo", "0:2", worker_grace=1) as model:
        for _ in range(2):
            with pytest.raises(finback.EngineError, match=r"silent for .* --worker-grace"):
                asking(model).result(PATIENCE)
        worker.signal(signal.SIGCONT)
        eventually(lambda: model.failure is None)
        assert answer(model, SKY) == ANSWERS[SKY]


def test_a_spare_that_loads_for_longer_than_the_grace_extends_it(nodes):
    nodes.worker("demo", "3:output", fault=(3, signal.SIGKILL))
    with nodes.load("demo", "0:2", worker_grace=8) as model:
        nodes.worker("demo", "3:output", fault=("load", 12)).says("already has a worker")
        assert answer(model, SKY) == ANSWERS[SKY]


def test_ten_quick_restarts(nodes):
    worker = nodes.worker("demo", "3:output", fault=(2, signal.SIGKILL))
    with nodes.load("demo", "0:2") as model:
        reply = asking(model)
        assert worker.status() == -signal.SIGKILL
        for restart in range(10):
            if restart % 2:  # this one dies as it loads, or just after
                worker = nodes.worker("demo", "3:output", fault=(1, signal.SIGKILL))
                worker.says("Joined")
                worker.kill()
            else:  # and this one after a single token
                worker = nodes.worker("demo", "3:output", fault=(2, signal.SIGKILL))
                worker.says("Fault")
        nodes.worker("demo", "3:output")
        assert reply.result(PATIENCE) == ANSWERS[SKY]
        assert answer(model, SUM) == ANSWERS[SUM]


def test_a_worker_outlives_a_killed_coordinator_with_its_weights(nodes):
    worker = nodes.worker("demo", "3:output")
    flags = ["--listen", *nodes.address, "--layers", "0:2", "--devices", "cpu", "--ctx", 1024]
    first = nodes.start("run", "demo", "-p", SKY, *flags, fault=(4, signal.SIGKILL))
    assert first.status() == -signal.SIGKILL
    with nodes.load("demo", "0:2") as model:
        assert answer(model, SKY) == ANSWERS[SKY]
    assert worker.log.count("Context 1024") == 1


def test_ctrl_c_does_not_wait_for_a_stalled_worker(nodes):
    worker = nodes.worker("demo", "3:output", fault=(1, 10.0 * PATIENCE))
    flags = ["--listen", *nodes.address, "--layers", "0:2", "--devices", "cpu"]
    coordinator = nodes.start("run", "demo", "-p", SKY, *flags)
    worker.says("Fault")
    coordinator.signal(signal.SIGINT)
    assert coordinator.status() == 130
    worker.signal(signal.SIGINT)
    assert worker.status() == 130


def test_a_spawned_worker_ends_with_a_killed_coordinator(nodes, tmp_path):
    program, pid = tmp_path / "finback", tmp_path / "pid"
    program.write_text(f'#!/bin/sh\necho $$ >"{pid}"; exec "{sys.executable}" -m finback "$@"\n')
    program.chmod(0o755)
    flags = ["--devices", "cpu", "--spawn-worker", program]
    coordinator = nodes.start("run", "demo", "-p", SKY, *flags, fault=(2, signal.SIGKILL))
    coordinator.says("Fault")

    def ended():
        command = ["ps", "-o", "stat=", "-p", pid.read_text().strip()]
        return subprocess.run(command, capture_output=True).stdout.strip()[:1] in (b"", b"Z")

    eventually(ended)


def test_a_cut_link_between_network_namespaces(tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    trial = [*isolated, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not tools or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs unprivileged network namespaces, veth and iproute2")
    done = subprocess.run(
        [*isolated, sys.executable, "-m", "support.cut_link", tmp_path / "secret"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    failure, text = done.stdout.splitlines()
    assert "silent for" in failure
    assert text == ANSWERS[SKY]
