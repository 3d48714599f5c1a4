"""How a link begins: a short, signed conversation on a plain socket, which then closes.

The ends greet each other with their protocol version and a nonce. Every later message is signed
with a key made of the secret and both nonces, so Gloo dials nobody who lacks the secret. Gloo's own
rendezvous runs through the same conversation. A `TCPStore` would answer strangers, could not say
why it refuses a worker, and hangs when its host freezes.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from finback.core.errors import ClusterError, LinkError
from finback.core.units import MIB
from finback.remote import messages
from finback.remote.link import Link
from finback.remote.messages import Message, Proof, Rendezvous

COORDINATOR, WORKER = range(2)  # ranks
HANDSHAKE_SECONDS = 15.0
DIAL_SECONDS = 5.0

_MAGIC = b"finback\n"
_GREETING = struct.Struct("<8sI32s")  # magic, protocol, nonce: the same in every version
_ENVELOPE = struct.Struct("<I32s")  # size, signature
_ROLES = ("coordinator", "worker")

Expected = TypeVar("Expected", bound=Message)


class Handshake:
    """One end of the signed conversation that admits a worker and opens its `Link`.

    It raises `ClusterError` for a mismatch, which both ends see, and `LinkError` for other faults.
    """

    def __init__(self, connection: socket.socket, rank: int, secret: bytes) -> None:
        self._connection = connection
        self._rank = rank
        self._deadline = time.monotonic() + HANDSHAKE_SECONDS
        self._counts = [0, 0]  # of each rank's signatures, so that none can be replayed
        nonce = secrets.token_bytes(32)
        self._write(_GREETING.pack(_MAGIC, messages.PROTOCOL, nonce))
        magic, protocol, other = _GREETING.unpack(self._read(_GREETING.size))
        if magic != _MAGIC:
            raise ClusterError(f"The other end is not a finback {_ROLES[1 - rank]}.")
        if protocol != messages.PROTOCOL:
            raise ClusterError(
                f"The {_ROLES[1 - rank]} speaks protocol {protocol}, and this {_ROLES[rank]} "
                f"{messages.PROTOCOL}. Install the same version of finback on both."
            )
        nonces = nonce + other if rank == COORDINATOR else other + nonce
        self._key = hmac.digest(secret, nonces, "sha256")

    def send(self, message: Message) -> None:
        text = messages.encode(message)
        self._write(_ENVELOPE.pack(len(text), self._sign(self._rank, text)) + text)

    def receive(self, kind: type[Expected]) -> Expected:
        size, signature = _ENVELOPE.unpack(self._read(_ENVELOPE.size))
        if size > MIB:
            raise LinkError(f"it announced a message of {size:,} bytes")
        text = self._read(size)
        if not hmac.compare_digest(signature, self._sign(1 - self._rank, text)):
            if self._rank == COORDINATOR:  # a blank signature tells the worker, and reveals nothing
                self._write(_ENVELOPE.pack(0, b""))
            raise ClusterError(
                "The worker's secret differs from the coordinator's. Give both the same "
                "--secret-file."
            )
        message = messages.decode(text)
        if not isinstance(message, kind):
            raise LinkError(f"it sent {message.kind!r} out of turn")
        return message

    def open_link(self) -> Link:
        gloo: Any = dist.ProcessGroupGloo
        store = _Store(self)  # torch keeps no reference of its own
        try:
            options = gloo._Options()
            # This address is known to reach the peer, unlike whatever the host's name resolves to.
            host = self._connection.getsockname()[0]
            # Left to TORCH_GLOO_LAZY_INIT, one end could be lazy, which crashes the other.
            options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
            options._timeout, options._threads = timedelta(seconds=DIAL_SECONDS), 1
            link = Link(gloo(store, self._rank, 2, options), self._rank)
        except RuntimeError as error:
            raise LinkError(
                f"Gloo could not connect, as happens behind NAT or a firewall: {error}"
            ) from None
        try:
            self._prove(link)
        except BaseException:
            link.close()
            raise
        return link

    def _prove(self, link: Link) -> None:
        """Exchange signatures over the new link, because Gloo's own listener accepts anyone."""
        for rank in (WORKER, COORDINATOR):
            signature = self._sign(rank, b"link")
            if rank == self._rank:
                link.send(Proof(signature=signature))
                continue
            proof, _ = link.receive()
            if not (isinstance(proof, Proof) and hmac.compare_digest(proof.signature, signature)):
                raise LinkError("another process answered in its place")

    def _sign(self, rank: int, text: bytes) -> bytes:
        self._counts[rank] += 1
        return hmac.digest(self._key, b"%d %d " % (rank, self._counts[rank]) + text, "sha256")

    def _write(self, data: bytes) -> None:
        try:
            self._connection.settimeout(HANDSHAKE_SECONDS)
            self._connection.sendall(data)
        except OSError as error:
            raise LinkError(str(error)) from None

    def _read(self, size: int) -> bytes:
        data = b""
        try:
            while len(data) < size:
                self._connection.settimeout(max(self._deadline - time.monotonic(), 0.001))
                if not (more := self._connection.recv(size - len(data))):
                    raise LinkError("the connection closed")
                data += more
        except OSError as error:
            raise LinkError(str(error)) from None
        return data


class _Store(dist.Store):  # type: ignore[name-defined,misc]
    """The store for Gloo's rendezvous, over a handshake: what one end sets, the other gets."""

    def __init__(self, handshake: Handshake) -> None:
        super().__init__()
        self._handshake = handshake
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = bytes(value)
        self._handshake.send(Rendezvous(key=key, value=self._entries[key]))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        while not all(key in self._entries for key in keys):
            entry = self._handshake.receive(Rendezvous)
            self._entries[entry.key] = entry.value

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]
