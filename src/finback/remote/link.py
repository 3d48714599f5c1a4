"""Frames over a Gloo group of two ranks, with heartbeats. A link is never repaired, only replaced.

A frame is a message and a payload. A small one crosses as one Gloo message; for a large one, a
header is followed by fragments of sizes that both ends know, since Gloo aborts a process whose
buffer is too short. Every wait has a deadline, because a transfer under way is not told of its
peer's death; and any deadline that passes closes the group.
"""

import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from finback.core.errors import LinkError
from finback.core.units import MIB
from finback.remote.messages import Message, decode, encode

Payload = NDArray[np.uint8]
NO_PAYLOAD: Payload = np.empty(0, np.uint8)

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 8.0
INLINE_BYTES = MIB
FRAGMENT_BYTES = 4 * MIB
MAX_MESSAGE_BYTES = 64 * MIB

_HEADER = struct.Struct("<QQ")  # the sizes of the message and the payload; zeros are a heartbeat
_FRAMES, _FRAGMENTS, _UNUSED = range(3)  # tags


class Link:
    """One end of the connection between a coordinator and a worker, which carries frames.

    Any thread may send. Only one receives: the creator's at first, and the link's own after
    `listen`. Once the link is lost, sending and receiving raise `LinkError`.
    """

    def __init__(self, group: Any, rank: int) -> None:
        self.max_payload_bytes = 0  # raised once the sizes of steps are agreed
        self.lost: str | None = None  # why the link was lost, or None while it works
        self._group = group
        self._peer = 1 - rank
        self._inbound = np.zeros(_HEADER.size + INLINE_BYTES, np.uint8)
        self._outbound = np.zeros(_HEADER.size + INLINE_BYTES, np.uint8)
        self._heard_at = time.monotonic()
        self._sending = threading.Lock()
        self._dropped = threading.Event()
        self._threads: list[threading.Thread] = []  # only those that have started
        self._starting = threading.Lock()

    def listen(
        self, on_frame: Callable[[Message, Payload], None], on_lost: Callable[[], None]
    ) -> None:
        """Start the threads that receive frames and send heartbeats.

        Both callbacks run on the receiving thread. `on_frame` must not block, since an end that
        stops receiving is taken for dead.
        """

        def read() -> None:
            try:
                while True:
                    on_frame(*self.receive())
            except Exception as error:
                self.drop(str(error))
            on_lost()

        with self._starting:
            for work in (read, self._send_heartbeats):
                thread = threading.Thread(target=work, name="finback-link", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:  # the process may have all the threads it is allowed
                    self.drop(str(error))
                    raise LinkError(self.lost) from None
                self._threads.append(thread)

    def send(self, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        text = np.frombuffer(encode(message), np.uint8)
        with self._sending:
            self._send(text, payload)

    def receive(self) -> tuple[Message, Payload]:
        text_size = 0
        while not text_size:
            self._transfer("recv", self._inbound, _FRAMES)
            text_size, payload_size = _HEADER.unpack_from(self._inbound.data)
        if text_size > MAX_MESSAGE_BYTES or payload_size > self.max_payload_bytes:
            raise LinkError(f"it announced a frame of {text_size + payload_size:,} bytes")
        if text_size + payload_size <= INLINE_BYTES:
            body = self._inbound[_HEADER.size :]
            text, payload = body[:text_size], body[text_size : text_size + payload_size].copy()
        else:
            text, payload = np.empty(text_size, np.uint8), np.empty(payload_size, np.uint8)
            for fragment in _fragments(text, payload):
                self._transfer("recv", fragment, _FRAGMENTS)
        return decode(text.tobytes()), payload

    def drop(self, reason: str) -> None:
        """End the link and wake whoever waits on it, at both ends. The first reason is kept."""
        self.lost = self.lost or reason
        self._dropped.set()
        group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):  # a wait that times out is the one way to close a group
                spare = torch.empty(1, dtype=torch.uint8, device="cpu")
                group.recv([spare], self._peer, _UNUSED).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Drop the link and join its threads. One still inside Gloo at exit aborts Python."""
        self.drop("the link was closed")
        with self._starting:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _send_heartbeats(self) -> None:
        with suppress(LinkError):
            while not self._dropped.wait(HEARTBEAT_SECONDS):
                if self._sending.acquire(blocking=False):  # a frame being sent does as well
                    try:
                        self._send(NO_PAYLOAD, NO_PAYLOAD)
                    finally:
                        self._sending.release()

    def _send(self, text: Payload, payload: Payload) -> None:
        frame, size = self._outbound, len(text) + len(payload)
        _HEADER.pack_into(frame.data, 0, len(text), len(payload))
        if size <= INLINE_BYTES:
            np.concatenate((text, payload), out=frame[_HEADER.size : _HEADER.size + size])
            self._transfer("send", frame[: _HEADER.size + size], _FRAMES)
        else:
            self._transfer("send", frame[: _HEADER.size], _FRAMES)
            for fragment in _fragments(text.copy(), payload):  # torch wants it writable
                self._transfer("send", fragment, _FRAGMENTS)

    def _transfer(self, direction: str, data: Payload, tag: int) -> None:
        if (group := self._group) is not None:
            try:
                work = getattr(group, direction)([torch.from_numpy(data)], self._peer, tag)
                work.wait(timedelta(seconds=SILENCE_SECONDS))
                if direction == "recv":
                    self._heard_at = time.monotonic()
                return
            except RuntimeError:
                # One wait's timeout fails the others too, so Gloo's error does not tell the cause.
                quiet = time.monotonic() - self._heard_at
                silent = f"it was silent for {quiet:.0f} seconds"
                self.drop(silent if quiet > SILENCE_SECONDS / 2 else "the connection closed")
        raise LinkError(self.lost)


def _fragments(*parts: Payload) -> Iterator[Payload]:
    for part in parts:
        for start in range(0, len(part), FRAGMENT_BYTES):
            yield part[start : start + FRAGMENT_BYTES]
