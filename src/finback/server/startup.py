"""What the server knows and does until its model has loaded."""

import asyncio
import time
from dataclasses import dataclass

from starlette.types import ASGIApp

from finback.server.settings import Settings

_POLL_S = 0.05


@dataclass(frozen=True)
class LoadProgress:
    """The load's current task and its progress. `total` is 0 where that is unknown."""

    task: str = "Opening the model"
    done: int = 0
    total: int = 0

    @property
    def cause(self) -> str:
        progress = f": {100 * self.done // self.total}%" if self.total else ""
        return f"The model is loading. {self.task}{progress}."


class Startup:
    """The hand-over from the thread that loads the model to the requests that wait for it."""

    def __init__(self, settings: Settings) -> None:
        self.loading = LoadProgress()
        self.routes: ASGIApp | None = None  # the loaded model's
        self.abandoned = False
        self._settings = settings
        self._waiting = 0

    def report(self, task: str, done: int, total: int) -> None:
        """Note the load's progress. This is its `Progress` callback."""
        self.loading = LoadProgress(task, done, total)

    async def wait(self) -> None:
        """Wait a while for the load to end, unless too many requests do already.

        A program that sends its request as soon as the port is open then sees no error.
        """
        if self._waiting >= self._settings.max_queue:
            return
        deadline = time.monotonic() + self._settings.load_wait_s
        self._waiting += 1
        try:
            while self.routes is None and not self.abandoned and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_S)
        finally:
            self._waiting -= 1
