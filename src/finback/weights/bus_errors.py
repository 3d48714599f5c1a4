"""Lets the process survive a read of a mapped file that was truncated, or that its disk has lost.

Such a read raises SIGBUS, on whichever thread runs a kernel. A handler maps zeros over the rest of
that mapping and records the fault. The step then ends with nonsense, which `FileWatch` keeps from
being used. Any other SIGBUS goes to the handler that was there before.

The handler is machine code, since one in Python would wait for the GIL. A signal's handler belongs
to the whole process, so this module's state does too. It works on Linux alone.
"""

import ctypes
import itertools
import mmap
import os
import signal
import sys
import threading
import weakref
from typing import NamedTuple

MAX_MAPPINGS = 16384  # expert offload maps each tensor apart

_SA_SIGINFO = 4
_MAP_FIXED = 0x10
_SI_ADDR_OFFSET = 16

_HANDLER = """
define void @on_bus_error(i32 %signal, ptr %info, ptr %context) {{
entry:
  %field = getelementptr i8, ptr %info, i64 {si_addr_offset}
  %address = load i64, ptr %field
  br label %search
search:
  %index = phi i64 [0, %entry], [%following, %next]
  %start_at = getelementptr [3 x i64], ptr inttoptr (i64 {table} to ptr), i64 %index, i64 0
  %end_at = getelementptr i64, ptr %start_at, i64 1
  %end = load volatile i64, ptr %end_at
  %start = load volatile i64, ptr %start_at
  %above = icmp uge i64 %address, %start
  %below = icmp ult i64 %address, %end
  %inside = and i1 %above, %below
  br i1 %inside, label %patch, label %next
next:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, {max_mappings}
  br i1 %more, label %search, label %pass_on
patch:
  %faulted_at = getelementptr i64, ptr %start_at, i64 2
  store atomic i64 1, ptr %faulted_at seq_cst, align 8
  store atomic i64 1, ptr inttoptr (i64 {any_fault} to ptr) seq_cst, align 8
  %page = and i64 %address, -{page_bytes}
  %rest = sub i64 %end, %page
  %zeros = call i64 inttoptr (i64 {mmap} to ptr)(
    i64 %page, i64 %rest, i32 {protection}, i32 {flags}, i32 -1, i64 0)
  %patched = icmp eq i64 %zeros, %page
  br i1 %patched, label %done, label %pass_on
pass_on:
  call i32 inttoptr (i64 {sigaction} to ptr)(i32 %signal, i64 {previous}, i64 0)
  call i32 inttoptr (i64 {raise_} to ptr)(i32 %signal)
  br label %done
done:
  ret void
}}
"""


class _Action(ctypes.Structure):
    """C's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Range(ctypes.Structure):
    """A mapping's addresses, as the handler reads them. An unused one ends at 0."""

    _fields_ = (("start", ctypes.c_uint64), ("end", ctypes.c_uint64), ("faulted", ctypes.c_uint64))


class _Mapped(NamedTuple):
    """Which file a range maps, and since when."""

    inode: tuple[int, int]
    moment: int


_ranges = (_Range * MAX_MAPPINGS)()
_any_fault = ctypes.c_uint64()
_previous = _Action()
_mapped: dict[int, _Mapped] = {}  # by the index in `_ranges`
_moments = itertools.count()
_lock = threading.Lock()
_installed = threading.Event()


def guard(mapping: mmap.mmap, address: int, status: os.stat_result) -> None:
    """Catch the faults of a mapping at `address`, of the file with `status`, while it lives."""
    if sys.platform != "linux":
        return
    with _lock:
        if not _installed.is_set():
            _install()
            _installed.set()
        index = next((index for index in range(MAX_MAPPINGS) if index not in _mapped), None)
        if index is None:
            raise MemoryError(f"more than {MAX_MAPPINGS} parts of model files are mapped")
        entry = _ranges[index]
        entry.faulted, entry.start = 0, address
        entry.end = address + len(mapping)  # last, since it brings the range into force
        _mapped[index] = _Mapped((status.st_dev, status.st_ino), moment())
    weakref.finalize(mapping, _forget, index).atexit = False


def moment() -> int:
    """Return a number that is larger at every call, to tell later mappings from earlier ones."""
    return next(_moments)


def faulted_inodes(since: int) -> list[tuple[int, int]]:
    """List the (device, inode) of each file that was mapped after `since` and failed a read."""
    if not _any_fault.value:
        return []
    later = ((index, each) for index, each in _mapped.copy().items() if each.moment > since)
    return [each.inode for index, each in later if _ranges[index].faulted]


def _forget(index: int) -> None:
    _ranges[index].end = 0
    del _mapped[index]


def _install() -> None:
    import llvmlite.binding as llvm  # slow to import, and a model that is all on a GPU maps nothing

    libc = ctypes.CDLL(None)

    def address_of(function: str) -> int | None:
        return ctypes.cast(getattr(libc, function), ctypes.c_void_p).value

    source = _HANDLER.format(
        si_addr_offset=_SI_ADDR_OFFSET,
        table=ctypes.addressof(_ranges),
        max_mappings=MAX_MAPPINGS,
        any_fault=ctypes.addressof(_any_fault),
        previous=ctypes.addressof(_previous),
        page_bytes=mmap.PAGESIZE,
        protection=mmap.PROT_READ,
        flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED,
        mmap=address_of("mmap"),
        sigaction=address_of("sigaction"),
        raise_=address_of("raise"),
    )
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    module = llvm.parse_assembly(source, llvm.create_context())
    compiled = llvm.create_mcjit_compiler(module, machine)
    compiled.finalize_object()
    action = _Action(handler=compiled.get_function_address("on_bus_error"), flags=_SA_SIGINFO)
    # The handler outlasts the interpreter, so its code and its data must never be freed.
    kept = ctypes.py_object((compiled, _ranges, _any_fault, _previous))
    ctypes.pythonapi.Py_IncRef(kept)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous))
