"""A coordinator and its workers as real processes on loopback."""

import json
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import finback
from finback.weights.synth import write_synthetic
from support.cluster import ANSWERS, Nodes, answer
from support.golden import LOW_PRECISION, against_golden, load_golden
from support.waiting import PATIENCE, eventually

SIZES = {"ctx": 256, "chunk": 4, "max_streams": 2}
A, B = (random.Random(length).choices(range(1024), k=length) for length in (6, 1))


def behaviour(model):
    logits = torch.cat([model.logits(tokens) for tokens in (A, B)])
    options = {"logprobs": 1, "prompt_logprobs": 1, "logit_bias": {7: 9.0}, "ignore_eos": True}
    generation = model.submit(A[:3], max_tokens=2, seed=1, **options)
    return logits.numpy().tobytes(), list(generation), generation.prompt_scores


@pytest.fixture(scope="module")
def unsplit(mini_q2):
    with finback.load(mini_q2, devices=["cpu"], **SIZES) as model:
        return behaviour(model)


def test_a_worker_gives_the_same_bits_to_one_coordinator_after_another(mini_q2, unsplit, nodes):
    worker = nodes.worker(mini_q2, "3:output", devices="cpu,cpu")
    with nodes.load(mini_q2, "0:2", devices=["cpu", "cpu"], **SIZES) as model:
        assert behaviour(model) == unsplit
    assert [len(stage.layers) for stage in model.placement.stages] == [2, 1, 2, 1]
    with nodes.load(mini_q2, "0:2", **SIZES) as model:
        assert unsplit[0].endswith(model.logits(B).numpy().tobytes())
    assert worker.log.count("Context 256") == 1  # it loaded once
    worker.signal(signal.SIGINT)
    assert worker.status() == 130


def test_two_workers_in_reverse_order_and_a_head_on_the_coordinator(mini_q2, unsplit, nodes):
    loading = nodes.loading(mini_q2, "0:1", devices=["cpu", "cpu"], **SIZES)
    nodes.worker(mini_q2, "4:5", devices="cpu,cpu").says("gap: no node has layers 2:3")
    nodes.worker(mini_q2, "2:3", devices="cpu,cpu")
    with loading.result(PATIENCE) as model:
        assert behaviour(model) == unsplit
    last = model.placement.stages[-1]
    assert (last.node, len(last.layers), last.head) == ("local", 0, True)


def test_each_mismatch_is_named_at_both_ends(mini_q2, nodes, tmp_path, caplog):
    secret, wrong, other = tmp_path / "secret", tmp_path / "wrong", tmp_path / mini_q2.name
    wrong.write_text("x" * 32)
    write_synthetic(other, "mini", seed=1)
    loading = nodes.loading(mini_q2, "0:2", workers=1, secret_file=secret, **SIZES)
    eventually(lambda: secret.exists() and secret.read_text())
    for model, layers, key, cause in [
        (mini_q2, "3:output", wrong, "secret differs"),
        (other, "3:output", secret, "differ from the coordinator's"),
        (mini_q2, "4:output", secret, "leave a gap: no node has 3:3"),
        (mini_q2, "2:output", secret, "overlap the coordinator's, 0:2"),
    ]:
        worker = nodes.worker(model, layers, "--secret-file", key)
        assert worker.status() == 1
        assert cause in worker.log
        eventually(lambda cause=cause: cause in caplog.text)
    nodes.worker(mini_q2, "3:output", "--secret-file", secret)
    with loading.result(PATIENCE) as model:
        assert nodes.worker(mini_q2, "4:output", "--secret-file", secret).status() == 1
        nodes.worker(mini_q2, "3:output", "--secret-file", secret).says("already has a worker")
        assert model.logits(B).isfinite().all()


def test_layers_are_shared_out_and_hidden_states_may_cross_as_16_bits(nodes):
    for _ in range(2):
        nodes.worker("demo", None)
    with nodes.load("demo", None, workers=2, dist_activation_bits=16) as model:
        assert len({stage.node for stage in model.placement.stages}) == 3
        assert answer(model, "What is 2 plus 2?") == ANSWERS["What is 2 plus 2?"]


def test_a_worker_that_is_too_small_is_named(nodes):
    nodes.worker("demo", "3:output", "--host-ram", 0.51)
    with pytest.raises(finback.DeviceError, match="with layers 3:5 and output: The model does not"):
        nodes.load("demo", "0:2")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_a_spawned_worker_that_cannot_start_is_named(tmp_path):
    with pytest.raises(finback.OptionError, match="cannot run"):
        finback.load("demo", devices=["cpu"], spawn_worker=tmp_path / "absent")
    with pytest.raises(finback.ClusterError, match="status 3"):
        finback.load("demo", devices=["cpu"], spawn_worker=script(tmp_path / "bad", "exit 3"))


@pytest.mark.faults
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_spawned_worker_is_restarted_and_ended(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("finback.remote.spawn.REJOIN_SECONDS", 1.0)
    pids = tmp_path / "pids"
    body = f'echo $$ >>"{pids}"; exec "{sys.executable}" -m finback "$@" --devices cpu'
    # Another environment may have settings of its own for Gloo.
    program = script(tmp_path / "finback", f"export TORCH_GLOO_LAZY_INIT=1; {body}")
    with finback.load("demo", devices=["cpu"], ctx=1024, spawn_worker=program) as model:
        os.kill(int(pids.read_text()), fault)
        assert answer(model, "What is 2 plus 2?") == ANSWERS["What is 2 plus 2?"]
    first, second = pids.read_text().split()
    for pid in (first, second):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.long
def test_the_demo_model_over_http_at_the_full_context(nodes):
    httpx = pytest.importorskip("httpx")
    flags = ["--coordinator", *nodes.address, "--layers", "3:output", "--devices", "cpu,cpu"]
    worker = nodes.start("serve", "demo", "--role", "worker", *flags)
    server = nodes.server("demo", "0:2", "--role", "coordinator", "--ctx", 1048576)
    url = server.says(r"Serving .* at (http://\S+)")
    client = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)

    def ask(question, stream=False):
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "temperature": 0, "reasoning_effort": "none"}
        response = client.post("/v1/chat/completions", json={**body, "stream": stream})
        if not stream:
            return response.json()["choices"][0]["message"]["content"]
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line[6:7] == "{"]
        return "".join(c["delta"].get("content") or "" for e in events for c in e["choices"])

    with closing(client), ThreadPoolExecutor(4) as pool:
        for stream in (False, True):
            assert {question: ask(question, stream) for question in ANSWERS} == ANSWERS
        fourth = "What is the capital of Kenya?"
        solo = [*ANSWERS.values(), ask(fourth)]
        assert list(pool.map(ask, [*ANSWERS, fourth])) == solo
        assert client.get("/health").status_code == 200
        worker.kill()
        eventually(lambda: client.get("/health").status_code == 503)
    server.signal(signal.SIGINT)
    assert server.status() in (0, 130)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("devices", "layers"),
    [("cuda:0,cpu", "2:output"), ("cpu,cuda:0", "2:output"), ("cuda:0", "2:5")],
)
def test_a_worker_on_devices_that_really_differ_meets_the_golden_logits(
    mini_q2, tmp_path, devices, layers
):
    golden = load_golden("mini-q2")
    tokens = golden["tokens"].tolist()

    def request_b():
        return list(model.submit(B, max_tokens=4, seed=1, logprobs=1, ignore_eos=True))

    with closing(Nodes(tmp_path)) as nodes:
        split = ["--split", "1,1"] if "," in devices else []
        nodes.worker(mini_q2, layers, *split, devices=devices)
        loading = nodes.loading(mini_q2, "0:1", devices=["cuda:0"], chunk=350, max_streams=2)
        with loading.result(5 * PATIENCE) as model:  # the kernels may have to compile
            first, second = model.logits(tokens), request_b()
            assert torch.equal(model.logits(tokens), first)
            assert request_b() == second
    assert against_golden(first, golden, "rounded").within(LOW_PRECISION)
