"""A worker that the coordinator starts, starts again when it dies, and ends."""

import logging
import subprocess
import threading
from collections.abc import Sequence

from finback.core.errors import OptionError

RESTART_SECONDS = 1.0
EXIT_SECONDS = 10.0

_log = logging.getLogger(__name__)


class SpawnedWorker:
    """The worker watches its stdin, so it ends even if the coordinator is killed outright."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = command
        self._process = self._start()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._restart, name="finback-spawn", daemon=True)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def supervise(self) -> None:
        """From now on. A worker that fails on its first start would only fail again."""
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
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

    def _restart(self) -> None:
        while not self._closing.wait(RESTART_SECONDS):
            if (status := self.status) is not None:
                _log.warning("The spawned worker ended with status %d. Starting another.", status)
                self._end()
                try:
                    self._process = self._start()
                except OptionError as error:
                    _log.warning("%s", error)
