"""Handshakes and frames, between two threads over loopback."""

import socket
import threading
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from finback.cli.inputs import file_text
from finback.core.errors import ClusterError, LinkError, OptionError
from finback.remote import handshake, link, messages
from finback.remote.handshake import COORDINATOR, WORKER, Handshake
from finback.remote.listener import Listener, listen_on
from finback.remote.messages import Failed, Verdict
from finback.remote.secret import generate_if_missing, read_secret, secret_path
from support.cluster import in_background
from support.waiting import PATIENCE

ADMITTED = Verdict(decision="admitted")


@contextmanager
def connected(host="127.0.0.1"):
    with (
        listen_on((host, 0)) as listener,
        socket.create_connection(listener.getsockname()[:2]) as far,
        listener.accept()[0] as near,
    ):
        yield near, far


def join(connection, rank, secret=b""):
    talk = Handshake(connection, rank, secret)
    if rank == WORKER:
        talk.send(ADMITTED)
    talk.receive(Verdict)
    if rank == COORDINATOR:
        talk.send(ADMITTED)
    return talk.open_link()


@pytest.fixture
def links():
    """A sender, and a queue of all that the other end gets, which ends with why it was lost."""
    with connected() as (near, far):
        joining = in_background(join, far, WORKER)
        receiver, sender = join(near, COORDINATOR), joining.result(PATIENCE)
    heard = SimpleQueue()
    receiver.max_payload_bytes = 3 * link.FRAGMENT_BYTES
    receiver.listen(lambda *frame: heard.put(frame), lambda: heard.put(receiver.lost))
    with closing(receiver), closing(sender):
        yield sender, lambda: heard.get(timeout=PATIENCE)


def test_frames_of_every_size_arrive_whole_and_in_order(links):
    sender, hear = links
    edge = link.INLINE_BYTES - len(messages.encode(Failed(reason="")))
    sizes = [
        (0, 65536),
        (3, 0),
        (0, edge),
        (0, edge + 1),
        (2**21, 0),
        (9, 2 * link.FRAGMENT_BYTES + 5),
    ]
    frames = [
        (
            Failed(reason="é" * text),
            np.random.default_rng(size).integers(256, size=size, dtype="u1"),
        )
        for text, size in [*sizes, (1, 7)]
    ]
    for frame in frames:
        sender.send(*frame)
    for message, payload in frames:
        heard_message, heard_payload = hear()
        assert heard_message == message
        assert np.array_equal(heard_payload, payload)


def test_a_frame_beyond_the_agreed_size_ends_the_link(links):
    sender, hear = links
    with pytest.raises(LinkError):
        sender.send(ADMITTED, np.zeros(3 * link.FRAGMENT_BYTES + 1, np.uint8))
    assert "announced a frame" in hear()


def test_an_invalid_message_ends_the_link(links):
    sender, hear = links
    sender.send(Verdict.model_construct(decision="perhaps"))
    assert "invalid message (verdict.decision" in hear()


def test_a_silent_peer_is_given_up(links, monkeypatch):
    sender, hear = links  # which sends no heartbeats, since it does not listen
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.2)
    with suppress(LinkError):
        sender.send(ADMITTED)  # so that the next wait is a short one
    while not isinstance(heard := hear(), str):
        pass
    assert "silent for" in heard


def test_closing_one_end_wakes_the_other(links):
    sender, hear = links
    sender.close()
    assert hear() == "the connection closed"
    with pytest.raises(LinkError, match="closed"):
        sender.send(ADMITTED)


def test_a_link_opens_over_ipv6():
    try:
        listen_on(("::1", 0)).close()
    except OptionError:
        pytest.skip("needs IPv6 on loopback")
    with connected("::1") as (near, far):
        joining = in_background(join, far, WORKER)
        with closing(join(near, COORDINATOR)) as one, closing(joining.result(PATIENCE)) as other:
            hearing = in_background(other.receive)
            one.send(ADMITTED)
            assert hearing.result(PATIENCE)[0] == ADMITTED


def test_a_wrong_secret_is_named_at_both_ends():
    with connected() as (near, far):
        ends = in_background(join, near, COORDINATOR, b"a"), in_background(join, far, WORKER, b"b")
        assert all("secret differs" in str(end.exception(PATIENCE)) for end in ends)


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (handshake._GREETING.pack(handshake._MAGIC, 999, b""), "speaks protocol 999"),
        (b"HTTP/1.1 400 Bad Request\r\n" * 2, "not a finback"),
    ],
)
@pytest.mark.parametrize("rank", [COORDINATOR, WORKER])
def test_another_version_or_program_is_named(rank, greeting, cause):
    with connected() as (near, far):
        far.sendall(greeting)
        with pytest.raises(ClusterError, match=cause):
            Handshake(near, rank, b"")
        assert far.recv(8) == handshake._MAGIC  # so the other end can name it too


def test_a_secret_is_needed_beyond_loopback_and_generated_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert secret_path(None, loopback=True) is None
    path = secret_path(None, loopback=False)
    with pytest.raises(OptionError, match="copy its file"):
        read_secret(path)
    generate_if_missing(path)
    first = read_secret(path)
    generate_if_missing(path)
    assert read_secret(path) == first
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("hunter2\n")
    with pytest.raises(OptionError, match="shorter than"):
        read_secret(path)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_secret_or_a_key_is_the_same_however_an_editor_saved_it(tmp_path, encoding, mark):
    path = tmp_path / "secret"
    path.write_bytes(f"{mark}{'ab' * 32}\r\n".encode(encoding))
    assert read_secret(path) == b"ab" * 32
    assert file_text("--api-key-file", str(path), 4096) == "ab" * 32 + "\n"
    path.write_bytes(f"{mark}{'ab' * 10}\r\n".encode(encoding))
    with pytest.raises(OptionError, match="shorter than"):
        read_secret(path)


def test_a_secret_of_random_bytes_is_kept_as_it_is(tmp_path):
    secret = b"\xff\xfe\x00\xd8" + bytes(range(100, 140))
    (tmp_path / "secret").write_bytes(secret)
    assert read_secret(tmp_path / "secret") == secret


def test_a_link_may_be_closed_while_its_threads_are_starting(monkeypatch):
    lone, start, closers = link.Link(None, 0), threading.Thread.start, []

    def close_and_start(thread):
        if thread.name == "finback-link" and not closers:
            closers.append(in_background(lone.close))
            futures.wait(closers, timeout=0.2)  # it may rightly wait for this start
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", close_and_start)
    lone.listen(lambda *_: None, lambda: None)
    closers[0].result(PATIENCE)
    assert lone.lost == "the link was closed"


def test_the_listener_outlives_an_error():
    errors = [RuntimeError("once")]

    def tidy():
        if errors:
            raise errors.pop()

    registry = SimpleNamespace(tidy=tidy, disconnect=lambda: None)
    listening = listen_on(("127.0.0.1", 0))
    with (
        closing(Listener(listening, b"", registry)),
        socket.create_connection(listening.getsockname(), PATIENCE) as caller,
    ):
        assert caller.recv(8) == handshake._MAGIC
