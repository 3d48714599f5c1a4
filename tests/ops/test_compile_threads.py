"""Kernels compile on several threads, whenever Python collects its garbage."""

import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from triton.runtime import JITFunction

from finback.ops.triton.launcher import Launcher


@contextmanager
def collecting_often(callback):
    thresholds = gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(20, 10**9, 10**9)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


def test_a_collection_may_let_another_thread_in_while_a_kernel_is_parsed():
    kernel = JITFunction(Launcher.empty)  # any source will do
    expected, others = ast.dump(kernel.parse()), []

    def let_another_in(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and not others:
            others.append(thread.submit(kernel.parse))
            wait(others, 0.2)  # in vain, if it has to wait for this one

    with ThreadPoolExecutor(1) as thread, collecting_often(let_another_in):
        trees = [kernel.parse(), others[0].result()]
    assert [ast.dump(tree) for tree in trees] == [expected, expected]
