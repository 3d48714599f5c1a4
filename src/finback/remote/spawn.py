"""A worker that the coordinator starts, starts again when it dies or hangs, and ends."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from finback.core.errors import OptionError

RESTART_SECONDS = 1.0
REJOIN_SECONDS = 30.0  # short enough for its replacement to join within the default grace
EXIT_SECONDS = 10.0

_log = logging.getLogger(__name__)


class SpawnedWorker:
    """A worker that runs as the coordinator's child process, with a thread that supervises it.

    The worker watches its stdin, so it ends even if the coordinator is killed outright.
    `is_missing` tells whether the process with an id has lost its link and has not rejoined.
    """

    def __init__(self, command: Sequence[str], is_missing: Callable[[int], bool]) -> None:
        self.command = command
        self._is_missing = is_missing
        self._supervised = False
        self._process = self._start()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="finback-spawn", daemon=True)
        self._thread.start()

    @property
    def status(self) -> int | None:
        """The exit status of the latest process, or None while it runs."""
        return self._process.poll()

    def supervise(self) -> None:
        """Restart the worker whenever it ends from here on. A failed first start is final."""
        self._supervised = True

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._end()

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            # In a session of its own, a terminal's Ctrl-C reaches only the coordinator.
            return subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=2, start_new_session=True
            )
        except OSError as error:
            raise OptionError(
                f"--spawn-worker cannot run {self.command[0]}: {error.strerror}. It takes another "
                "environment's finback command, such as ~/rocm/bin/finback."
            ) from None

    def _end(self) -> None:
        with self._process as process:
            process.terminate()
            try:
                process.wait(EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def _watch(self) -> None:
        seen_at = time.monotonic()
        while not self._closing.wait(RESTART_SECONDS):
            status = self.status
            if status is not None or not self._is_missing(self._process.pid):
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > REJOIN_SECONDS:
                _log.warning("The spawned worker was lost and has not rejoined. Killing it.")
                self._process.kill()
                seen_at = time.monotonic()
            if status is not None and self._supervised:
                _log.warning("The spawned worker ended with status %d. Starting another.", status)
                self._end()
                try:
                    self._process = self._start()
                except OptionError as error:
                    _log.warning("%s", error)
