"""Access to the OpenMP runtime that torch has loaded.

Each thread that launches kernels gets a *team*, OpenMP's word for a pool of threads, of its own.
"""

import ctypes
import logging
from collections.abc import Callable

import torch

log = logging.getLogger(__name__)

_SOFT_PAUSE = 1


def team_entry() -> Callable[[int, int, int, int], None] | None:
    """Finds `GOMP_parallel`, which runs a function on a team. None if torch has no OpenMP.

    GNU's, LLVM's and Intel's runtimes all export it.
    """
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is None:
        log.warning("This build of torch has no OpenMP, so the CPU's kernels use one thread.")
        return None
    entry.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    entry.restype = None
    return entry  # type: ignore[no-any-return]


def disband_team() -> None:
    """Ends the calling thread's team, until it next needs one.

    GNU's runtime counts idle teams too. While it has more threads than there are cores, they
    sleep after every kernel, and each launch must wake them all.
    """
    runtime = ctypes.CDLL(torch._C.__file__)
    is_gnu = not hasattr(runtime, "kmp_get_blocktime")  # the others would pause every team
    if is_gnu and hasattr(runtime, "omp_pause_resource_all"):
        runtime.omp_pause_resource_all(_SOFT_PAUSE)
