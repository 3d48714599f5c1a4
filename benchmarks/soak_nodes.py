"""The soak's processes: a server and its workers, which it restarts as a service manager would.

Each is forked from one process that may have paid for the imports already, so that a restart costs
little more than its load. The ranks of a tensor split are their leader's own children.
"""

import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import soak_heap
from soak_client import Failure

PRELOADED = "cli.dispatch loading ops.cpu.backend remote.coordinator remote.worker server.run"
POLL_SECONDS = 0.25

_forks = multiprocessing.get_context("forkserver")


def preload() -> None:
    """Import torch and finback once for all nodes. Call it before the first is started."""
    _forks.set_forkserver_preload(["httpx", *(f"finback.{name}" for name in PRELOADED.split())])


def free_port() -> int:
    """Find a port below those that the kernel hands out, so that it stays free for a restart."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Node:
    """A finback command, whose log is a file. While it is `away`, its process may have ended."""

    def __init__(self, log: Path, arguments: list[str], *, short_file: bool) -> None:
        self.name, self.log, self._arguments = log.stem, log, arguments
        self._short_file = short_file
        self.has_ranks = any(each.startswith("--tensor-parallel") for each in arguments)
        self.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_status(self) -> int | None:
        return self._process.exitcode

    def start(self) -> None:
        self.log.touch()
        self.heap, theirs = _forks.Pipe()
        process = _forks.Process(
            target=_run, args=(self.log, self._arguments, self._short_file, theirs)
        )
        process.start()
        theirs.close()
        self._process, self.away = process, False

    def kill(self) -> None:
        self.away = True
        self._process.kill()
        self._process.join()

    def ranks(self) -> list[int]:
        """The process ids of its tensor split's other ranks."""
        found = []
        with suppress(OSError):  # it has ended
            for file in Path(f"/proc/{self.pid}/task").glob("*/children") if self.has_ranks else ():
                with suppress(OSError):  # that thread has
                    found += map(int, file.read_text().split())
        return sorted(found)


class Nodes:
    """The server and its workers. Waiting for more than `patience` seconds is a hang."""

    def __init__(
        self, folder: Path, commands: dict[str, list[str]], patience: float, *, short_file: bool
    ) -> None:
        self.all = [
            Node(folder / f"{name}.log", command, short_file=short_file)
            for name, command in commands.items()
        ]
        self.server, *self.workers = self.all
        self._patience = patience

    def check(self) -> None:
        for node in self.all:
            if not node.away and (status := node.exit_status) is not None:
                raise Failure(f"{node.name} ended by itself, with status {status}.")

    def until(self, otherwise: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._patience
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                raise Failure(otherwise)
            time.sleep(POLL_SECONDS)

    def shut_down(self) -> None:
        for node in self.all:
            node.away = True
            os.kill(node.pid, signal.SIGTERM)
        self.until(
            "A node did not stop when it was asked to.",
            lambda: all(node.exit_status is not None for node in self.all),
        )

    def close(self) -> None:
        for node in self.all:
            for rank in node.ranks():  # one that is frozen would not notice its leader's end
                with suppress(ProcessLookupError):
                    os.kill(rank, signal.SIGKILL)
            node.kill()


def is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def _run(log: Path, arguments: list[str], short_file: bool, heap: soak_heap.Connection) -> None:
    from short_file import allow_overlaps

    from finback.cli.main import main

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the fork server ignores it
    soak_heap.answer_on(heap)
    if short_file:
        allow_overlaps()
    sys.exit(main(arguments))
