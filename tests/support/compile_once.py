"""Lets one test process compile a kernel while the others wait to find it in Triton's cache.

Workers that start on a cold cache would otherwise all compile the same kernels at the same time.
"""

import fcntl
from pathlib import Path

import triton


def take_turns(monkeypatch):
    compile, locks = triton.compiler.compile, Path(triton.knobs.cache.dir, "locks")
    locks.mkdir(parents=True, exist_ok=True)

    def compile_in_turn(source, *args, **options):
        with (locks / source.hash()).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return compile(source, *args, **options)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it with a forked child

    monkeypatch.setattr(triton.compiler, "compile", compile_in_turn)
