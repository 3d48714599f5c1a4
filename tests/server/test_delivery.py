"""Clients that leave, steps that fail and work that is slow."""

import asyncio
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import openai
import pytest

from finback.server.http import delivery
from finback.server.openai import completions
from support.scripted import Pause
from support.serving import scripted_server
from support.waiting import PATIENCE

REQUESTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1000},
}

each_route = pytest.mark.parametrize("route", REQUESTS)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def server():
    with scripted_server(slots=1) as server:
        yield server


@pytest.fixture
def cancellations(server, monkeypatch):
    """Gets an event for each request as it is submitted, which is set once it is cancelled."""
    events, submit = SimpleQueue(), server.model.submit

    def watched(*args, **options):
        generation, cancelled = submit(*args, **options), threading.Event()
        cancel = generation.cancel
        generation.cancel = lambda: (cancel(), cancelled.set())
        events.put(cancelled)
        return generation

    monkeypatch.setattr(server.model, "submit", watched)
    return events


def send(server, route, **fields):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    connection.request("POST", route, json.dumps({**REQUESTS[route], **fields}))
    return connection


@each_route
@both_ways
def test_leaving_cancels_the_work_running_or_queued(server, cancellations, route, stream):
    with Pause() as pause:
        server.says("abc", pause, "x" * 500)
        running = send(server, route, stream=stream)
        pause.wait()
        queued = send(server, route, stream=stream)
        for cancelled, client in [
            (cancellations.get(timeout=PATIENCE), c) for c in (running, queued)
        ]:
            assert not cancelled.is_set()
            client.close()
            assert cancelled.wait(PATIENCE)
    server.says("ok")
    assert server.chat()["reasoning"] == "ok"
    first, _ = server.stage.served  # the queued request never ran
    assert first.sampled == 4


def test_a_stop_string_cancels_the_work(server, cancellations):
    with Pause() as pause:
        server.says("abcd", pause, "x" * 500)
        assert server.chat(stop="bc", reasoning_effort="none")["content"] == "a"
        assert cancellations.get().wait(PATIENCE)
    server.says("ok")
    server.chat()
    assert server.stage.served[0].sampled <= 5


def test_a_waiting_stream_gets_its_headers_and_keep_alives(server, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    with Pause() as pause:
        server.says(pause, "a")
        connection = send(server, "/v1/completions", stream=True)
        response = connection.getresponse()
        assert (response.status, response.readline()) == (200, b": keep-alive\n")
    assert response.read().endswith(b"data: [DONE]\n\n")
    connection.close()


@each_route
def test_a_failed_step_ends_a_stream_with_an_error_event(server, route):
    server.says("abc", RuntimeError("the device fell off"))
    *chunks, last = server.events(route, REQUESTS[route])
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks][-2:] == [None, None]
    assert last["error"]["type"] == "server_error"
    assert "the device fell off" in last["error"]["message"]


@both_ways
def test_after_a_failed_step_the_sdk_raises_and_health_fails(server, stream):
    assert server.http.get("/health").status_code == 200
    server.says("abc", RuntimeError("the device fell off"))
    with pytest.raises(openai.APIError, match="the device fell off"):
        server.chat(stream=stream)
    assert server.http.get("/health").status_code == 503
    with pytest.raises(openai.InternalServerError, match="the device fell off"):
        server.chat(stream=stream)


def test_a_slow_tokenization_holds_up_no_other_request(server, monkeypatch):
    tokenizer, pause = server.model.tokenizer, Pause()
    encode = tokenizer.encode

    def slow(text, **options):
        if text == "long":
            pause.hold()
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", slow)
    server.says("ok")
    with ThreadPoolExecutor(1) as pool:
        with pause:
            long = pool.submit(server.chat, "long")
            pause.wait()
            assert server.chat(stream=True)["reasoning"] == "ok"
        assert long.result()["reasoning"] == "ok"


@both_ways
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (completions._Choice, "_echo"),
        (completions, "completion_logprobs"),
        (delivery, "_long_json"),
    ],
)
def test_a_long_echo_holds_up_no_other_request(server, monkeypatch, stream, owner, name):
    work, pause = getattr(owner, name), Pause()

    def slow(*args, **options):
        monkeypatch.setattr(owner, name, work)
        pause.hold()
        return work(*args, **options)

    monkeypatch.setattr(owner, name, slow)
    server.says("ok")
    body = {"prompt": "abc", "echo": True, "logprobs": 1, "stream": stream}
    with ThreadPoolExecutor(1) as pool:
        with pause:
            long = pool.submit(server.http.post, "/v1/completions", json=body)
            pause.wait()
            assert server.http.get("/health").status_code == 200
            assert not long.done()
        assert '"tokens":["a","b","c"' in long.result().text


def test_keep_alives_are_timed_from_the_last_write(monkeypatch):
    now, writes, real_sleep = 0.0, [], asyncio.sleep

    async def sleep(seconds):
        due = now + seconds
        while now < due:
            await real_sleep(0)

    async def events():
        nonlocal now
        for second in range(1, 14):
            for _ in range(3):  # lets the keep-alive see each second
                await real_sleep(0)
            now = second
            if second == 1:
                yield "opening"

    async def send(message):
        if message.get("body"):
            writes.append((now, message["body"]))

    monkeypatch.setattr(delivery, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(delivery, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    stream = delivery.EventStream(events(), keep_alive=lambda: "alive", failure=str)
    asyncio.run(stream({}, asyncio.Event().wait, send))
    assert writes == [(1, b"opening"), (6, b"alive"), (11, b"alive")]
