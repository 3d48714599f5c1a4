"""A `Service` whose requests are answered by a Python function."""

import ctypes
from collections.abc import Callable

from torch import Tensor

from finback.ops import doorbell
from finback.ops.cpu.arguments import Count, Longs
from finback.ops.cpu.atomics import call, function_address
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.responders import Service
from finback.ops.cpu.values import Value
from finback.ops.cpu.writer import Writer


class CallbackService(Service):
    """Calls `answer` with each request's count. It must not raise.

    A responder takes the GIL for it, so no thread may wait for the GPU while it holds the GIL.
    """

    def __init__(self, launcher: Launcher, bell: Tensor, answer: Callable[[int], None]) -> None:
        super().__init__(bell)
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(answer)
        self.add([launcher.kernel(call_back).bind(bell, function_address(self._callback))])


def call_back(k: Writer, _: Value, bell: Longs, answer: Count) -> None:
    call(k, answer, bell[doorbell.COUNT])
