"""Lets a GPU wait by itself for a small tensor that another process has yet to send.

A decode step is then launched while the other node computes. It starts as soon as the link's thread
has put its input in pinned memory and raised a flag there. The wait is the driver's, so it occupies
no multiprocessor and lets another process use the card.

A latch must be shut only once this process has sent off all that the tensor depends on. Some driver
calls wait for the whole device, and would otherwise wait for ever. For that reason, too, opening
one calls no driver.
"""

import ctypes
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finback.core.errors import EngineError
from finback.stage.lane import Lane
from finback.stage.pipeline.boundary import Transfer

MAX_BYTES = 4 * 2**20  # a small step's hidden states; a larger tensor is waited for on the host
MAILBOXES = 3
WATCHDOG_SECONDS = 1000.0  # longer than a coordinator gives a worker for a step
POLL_SECONDS = 1.0

_FLAG_WORDS = 64  # keeps the tensor aligned
_WAIT_UNTIL_EQUAL = 1  # CU_STREAM_WAIT_VALUE_EQ


@dataclass
class _Mailbox:
    """Pinned words: a flag, then a tensor."""

    words: Tensor
    arriving: Future[Transfer | None] | None = None  # until it has been delivered
    shut_at: float = 0.0
    emptied: torch.cuda.Event | None = None  # follows the copy to the device


class Latch:
    """One lane's mailboxes. However a wait ends, the latch opens, so the device never hangs."""

    def __init__(self, lane: Lane) -> None:
        assert lane.cuda_stream is not None
        self._lane = lane
        self._cuda_stream = ctypes.c_void_p(lane.cuda_stream.cuda_stream)
        self._wait_value = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        with lane.current():
            size = _FLAG_WORDS + MAX_BYTES // 4
            blocks = torch.zeros(MAILBOXES, size, dtype=torch.int32, device="cpu", pin_memory=True)
        self._mailboxes = [_Mailbox(words) for words in blocks]
        self._rotation = deque(self._mailboxes)
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="finback-latch", daemon=True)
        self._watchdog.start()

    @classmethod
    def for_lane(cls, lane: Lane) -> "Latch | None":
        """A latch, if the lane is on an NVIDIA GPU whose driver can wait for host memory."""
        if lane.cuda_stream is None or torch.version.hip:
            return None
        latch = cls(lane)
        with lane.current():
            works = latch._wait_for(latch._mailboxes[0], 0) == 0
        lane.drain()
        if not works:
            latch.close()
        return latch if works else None

    def receive(
        self, arriving: Future[Transfer | None], shape: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[Tensor, Future[None]]:
        """Queue a wait for a host tensor of 32-bit values, and its copy to the device.

        The future fails if the tensor was not delivered. The step then runs on zeros, and the
        caller must discard its results.
        """
        self._rotation.rotate()
        mailbox, size = self._rotation[0], math.prod(shape)
        if mailbox.emptied is not None:
            mailbox.emptied.synchronize()
        received = torch.empty(size, dtype=torch.int32, device=self._lane.device)
        words = mailbox.words.numpy()
        words[0], mailbox.arriving, mailbox.shut_at = 0, arriving, time.monotonic()
        delivered: Future[None] = Future()
        arriving.add_done_callback(
            partial(_deliver, mailbox, words[: _FLAG_WORDS + size], delivered)
        )
        if status := self._wait_for(mailbox, 1):
            raise EngineError(
                f"{self._lane.device} would not wait for a step: CUDA error {status}."
            )
        received.copy_(mailbox.words[_FLAG_WORDS : _FLAG_WORDS + size], non_blocking=True)
        mailbox.emptied = self._lane.mark()
        return received.view(dtype).view(shape), delivered

    def close(self) -> None:
        """Open every latch that is shut. The lane must be drained before this object is dropped."""
        self._closed.set()
        self._watchdog.join()
        for mailbox in self._mailboxes:
            _fail(mailbox, "The model is closed.")

    def _wait_for(self, mailbox: _Mailbox, flag: int) -> int:
        """Queue a wait for the flag. Returns the driver's status."""
        address = ctypes.c_uint64(mailbox.words.data_ptr())
        status: int = self._wait_value(self._cuda_stream, address, flag, _WAIT_UNTIL_EQUAL)
        return status

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            for mailbox in self._mailboxes:
                if time.monotonic() - mailbox.shut_at > WATCHDOG_SECONDS:
                    _fail(mailbox, f"A step's input did not come in {WATCHDOG_SECONDS:g} seconds.")


def _deliver(
    mailbox: _Mailbox, words: np.ndarray, delivered: Future[None], arriving: Future[Transfer | None]
) -> None:
    failure = None
    try:
        transfer = arriving.result()
        assert transfer is not None
        words[_FLAG_WORDS:] = transfer.values.numpy().view(np.int32).ravel()
    except Exception as error:
        words[_FLAG_WORDS:], failure = 0, error
    mailbox.arriving, words[0] = None, 1
    if failure:
        delivered.set_exception(failure)
    else:
        delivered.set_result(None)


def _fail(mailbox: _Mailbox, reason: str) -> None:
    if arriving := mailbox.arriving:
        with suppress(InvalidStateError):  # it has just come
            arriving.set_exception(EngineError(reason))
