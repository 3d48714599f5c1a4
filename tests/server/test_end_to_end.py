"""A real `finback serve` process, on the demo model and on random weights."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import finback
from finback.server.http.listening import listen
from support.serving import Clients, serve_command, server_process, server_thread
from support.waiting import PATIENCE

ANSWERS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What is 2 plus 2?": "2 plus 2 equals 4.",
}
SKY = "Why is the sky blue?"
GREEDY = {"temperature": 0, "max_tokens": 200}


@pytest.fixture(scope="module")
def demo():
    with server_process("demo", api_key="sesame") as server:
        yield server


@pytest.mark.parametrize("effort", ["none", "high"])
def test_three_answers_streamed_and_not(demo, effort):
    for question in [*ANSWERS, SKY]:
        whole = demo.chat(question, reasoning_effort=effort, **GREEDY)
        assert demo.chat(question, reasoning_effort=effort, stream=True, **GREEDY) == whole
        assert (whole["end"], bool(whole["reasoning"])) == ("stop", effort == "high")
        if question == SKY:
            assert "blue" in whole["content"].lower()
        else:
            assert whole["content"] == ANSWERS[question]


@pytest.mark.long
def test_the_script_behind_make_demo():
    script = Path(__file__).parents[2] / "examples" / "demo.py"
    command = [sys.executable, script]
    run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    for question, answer in ANSWERS.items():
        assert f"> {question}\n{answer}\n" in run.stdout
    assert f"> {SKY}\n" in run.stdout


@pytest.mark.long
def test_later_requests_equal_the_first_on_a_fresh_server(mini_q2):
    """The weights are random, so any stale KV entry would move the log-probabilities."""

    def ask(server, question):
        body = {"messages": [{"role": "user", "content": question}], "reasoning_effort": "none"}
        body |= {"seed": 1, "max_tokens": 3, "logprobs": True, "ignore_eos": True}
        (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
        assert choice["message"]["content"]
        return choice

    questions = ["the longest question comes first", "two", "and a third"]
    with server_process(mini_q2, "--ctx", "512") as server:
        used = [ask(server, question) for question in questions]
    for question, answer in zip(questions[1:], used[1:], strict=True):
        fresh = finback.load(mini_q2, ctx=512)
        with server_thread(fresh) as url, closing(Clients(url)) as server:
            assert ask(server, question) == answer


@pytest.mark.long
def test_stopping_the_server_ends_an_open_stream_with_an_error(mini_q2):
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with httpx.Client(trust_env=False, timeout=PATIENCE) as client:
        with server_process(mini_q2, "--ctx", "4096", "--drain-timeout", "1") as server:
            request = client.build_request("POST", f"{server.url}/v1/completions", json=body)
            response = client.send(request, stream=True)
        last = response.read().decode().rpartition("data: ")[2]
    assert "closed" in json.loads(last)["error"]["message"]


def test_a_port_in_use_is_one_line(mini_q2):
    with listen("127.0.0.1", 0) as taken:
        port = str(taken.getsockname()[1])
        run = subprocess.run(serve_command(mini_q2, "--port", port), capture_output=True, text=True)
    (line,) = run.stderr.splitlines()
    assert (run.returncode, f"Port {port} on 127.0.0.1 is in use" in line) == (1, True)
