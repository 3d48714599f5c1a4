"""Clients that are silent, stall or stop reading are dropped, and slow ones are not."""

import http.client
import json
import select
import socket
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.marks import long
from support.scripted import Pause
from support.serving import scripted_server
from support.waiting import PATIENCE, eventually

NEVER = 10 * PATIENCE
# Each test shortens the limits that it is about, so that no other can be what drops a client.
PATIENT = dict.fromkeys(("headers_s", "keep_alive_s", "upload_s", "unread_s", "lag_s"), NEVER)
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PROMPT = b'{"prompt": "a"}'
KIB = 1024


class Rig:
    """A server, and raw sockets to it, all of which close with the test."""

    def __init__(self, stack):
        self._stack = stack

    def start(self, api_key=None, **settings):
        options = {"api_key": api_key, "settings": PATIENT | settings}
        self.server = self._stack.enter_context(scripted_server(**options, slots=1, ctx=2**20))
        self.server.http.headers.update({"x-api-key": api_key or ""})
        return self.server

    def connect(self, data=b"", source="127.0.0.1"):
        client = self._stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        client.settimeout(PATIENCE)
        client.bind((source, 0))
        client.connect(("127.0.0.1", urlsplit(self.server.url).port))
        client.sendall(data)
        return client

    def post(self, path, body, length=None):
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
        return self.connect(head.encode() + b"\r\n\r\n" + body)

    def complete(self, **fields):
        return self.post("/v1/completions", json.dumps({"prompt": "a", **fields}).encode())

    def long_answer(self, tokens):
        """Ask for a whole answer of many bytes that takes no steps."""
        longest = max(enumerate(self.server.model.vocabulary.tokens), key=lambda t: len(t[1]))[0]
        return self.post("/detokenize", json.dumps({"tokens": [longest] * tokens}).encode())

    def metric(self, name, *labels):
        families = text_string_to_metric_families(self.server.http.get("/metrics").text)
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if (sample.name, *sample.labels.values()) == (f"finback_{name}", *labels)
        )
        return value

    def dropped(self, cause):
        return self.metric("dropped_connections_total", cause)


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield Rig(stack)


def answer(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.headers, json.load(response)


def is_readable(client, seconds=0):
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def read_to_end(client):
    data = bytearray()
    with suppress(ConnectionResetError):
        while part := client.recv(64 * KIB):
            data += part
    return data


def dribble(client):
    """Send single bytes until the server answers or closes."""

    def one_more():
        with suppress(ConnectionError):
            client.send(b" ")
        return is_readable(client, 0.02)

    eventually(one_more)


def test_silent_connections_are_closed_without_a_key(rig):
    rig.start("sesame", headers_s=0.5)
    silent, answered = rig.connect(), rig.connect(HEALTH)
    assert answer(answered)[0] == 200
    dribbled = rig.connect(b"GET /health HTTP/1.1\r\nX-Long: a")
    dribble(dribbled)
    refused = rig.post("/tokenize", b"", length=2**20)
    assert answer(refused)[0] == 401
    dribble(refused)
    assert [read_to_end(each) for each in (silent, answered, dribbled, refused)] == [b""] * 4
    assert rig.dropped("silent") == 4


@pytest.mark.parametrize("stream", [long(False), True])
def test_a_client_that_waits_for_the_model_outlasts_every_timeout(rig, stream):
    server = rig.start(headers_s=0.5, upload_s=0.5, unread_s=0.5)
    with Pause() as pause:
        server.says(pause, "ok")
        running = rig.complete(stream=stream)
        pause.wait()
        queued = rig.complete(stream=stream)
        for _ in range(2):  # each of these lasts for one timeout
            assert read_to_end(rig.connect()) == b""
    for client in (running, queued):
        assert b'"finish_reason":"stop"' in read_to_end(client)


def test_a_flood_of_connections_displaces_only_its_own(rig):
    server = rig.start(max_queue=0, spare_connections=8)
    with Pause() as pause:
        server.says(pause, "ok")
        working = rig.complete()
        pause.wait()
        neighbour = rig.connect(source="127.0.0.2")
        flood = [rig.connect() for _ in range(40)]
        assert server.http.get("/health").status_code == 200
        assert rig.metric("connections") == 8
        assert [is_readable(each) for each in flood] == [True] * 35 + [False] * 5
        neighbour.sendall(HEALTH)
        assert answer(neighbour)[0] == 200
    assert answer(working)[2]["choices"][0]["text"] == "ok"


def test_a_little_pipelining_is_served_and_a_flood_ends_the_connection(rig):
    server = rig.start()
    with Pause() as pause:
        server.says(pause, "ok")
        client = rig.complete()
        pause.wait()
        client.sendall(HEALTH)
        assert server.http.get("/health").status_code == 200
    assert eventually(lambda: b'{"status":"ok"}' in client.recv(4 * KIB, socket.MSG_PEEK))

    flooding = rig.connect(HEALTH * 5000)
    assert read_to_end(flooding).count(b"200 OK") < 5000


def test_a_client_that_stops_reading_loses_its_place(rig):
    server = rig.start(max_queue=0, unread_s=0.3)
    with Pause() as pause:
        # This is more than the client's buffer holds, and far less than the kernel's.
        server.says("x" * 200, pause)
        client = rig.complete(stream=True, max_tokens=1000)
        pause.wait()
        eventually(lambda: rig.metric("open_requests") == 0)
    assert rig.dropped("unread") == 1
    assert b"[DONE]" not in read_to_end(client)
    server.says("ok")
    assert server.chat()["reasoning"] == "ok"


def test_an_unread_whole_answer_is_dropped(rig):
    rig.start(unread_s=0.3)
    client = rig.long_answer(5000)
    eventually(lambda: rig.dropped("unread") == 1)
    with pytest.raises(ConnectionResetError):
        answer(client)


def test_a_slow_reader_outlasts_every_timeout(rig):
    rig.start(unread_s=1, headers_s=1)
    client, data = rig.long_answer(100_000), bytearray()
    for _ in range(2):
        clock = rig.connect()
        while not is_readable(clock, 0.05):
            data += client.recv(4 * KIB)
    assert not data.endswith(b'"}')
    assert (data + read_to_end(client)).endswith(b'"}')


def test_unread_answers_are_bounded_in_bytes(rig):
    rig.start(max_unsent_bytes=KIB)
    first = rig.long_answer(700_000)  # more than the kernel takes
    assert is_readable(first, PATIENCE)
    second = rig.long_answer(700_000)
    eventually(lambda: rig.dropped("unread") == 1)
    assert answer(second)[0] == 200


@pytest.mark.parametrize("dribbled", [False, True])
def test_a_stalled_upload_gets_a_408_however_fast_it_began(rig, dribbled):
    rig.start(upload_s=0.3)
    client = rig.post("/v1/messages", b" " * 512 * KIB, length=2**20)
    if dribbled:
        dribble(client)
    status, headers, body = answer(client)
    assert (status, headers["connection"], body["type"]) == (408, "close", "error")
    assert "stalled" in body["error"]["message"]
    assert rig.metric("upload_bytes") == 0


def test_a_slow_upload_outlasts_every_timeout(rig):
    rig.start(upload_s=1, headers_s=1)
    client, left = rig.post("/tokenize", PROMPT, length=len(PROMPT) + 2**20), 2**20
    for _ in range(2):
        clock = rig.connect()
        while not is_readable(clock, 0.05):
            left -= client.send(b" " * 100)
    client.sendall(b" " * left)
    assert answer(client)[2]["count"] == 1


def partial_upload(rig, size):
    before = rig.metric("upload_bytes")
    client = rig.post("/tokenize", PROMPT.ljust(size), length=size + 1)
    eventually(lambda: rig.metric("upload_bytes") == before + size)
    return client


def test_when_memory_is_short_the_newest_large_upload_goes(rig):
    server = rig.start(max_upload_bytes=512 * KIB)
    oldest, newer = partial_upload(rig, 256 * KIB), partial_upload(rig, 256 * KIB)
    assert server.http.post("/tokenize", content=PROMPT).status_code == 200
    status, headers, _ = answer(newer)
    assert (status, headers["retry-after"]) == (503, "5")
    assert server.http.post("/tokenize", content=PROMPT.ljust(2**20)).status_code == 503
    oldest.sendall(b" ")
    assert answer(oldest)[0] == 200
    assert rig.metric("upload_bytes") == 0


def test_when_memory_is_short_a_stalled_upload_goes_before_a_moving_one(rig):
    server = rig.start(max_upload_bytes=512 * KIB, lag_s=0.5)
    stalled = partial_upload(rig, 300 * KIB)
    time.sleep(0.5)
    assert server.http.post("/tokenize", content=PROMPT.ljust(400 * KIB)).status_code == 200
    assert answer(stalled)[0] == 503


def test_uploads_are_bounded_in_number_and_leave_room_for_a_request(rig):
    server = rig.start(max_queue=0, spare_connections=8)
    uploads = [partial_upload(rig, size) for size in (400, 100, 200, 300)]
    assert server.http.post("/tokenize", content=PROMPT).status_code == 200
    assert answer(uploads.pop(1))[0] == 503
    for client in uploads:
        client.sendall(b" ")
        assert answer(client)[0] == 200
