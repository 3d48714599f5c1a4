"""Bounds checks for kernels: each access must lie inside the operand that its pointer came from.

So an overrun is caught even if it lands in another operand, or in a view's gaps. `check_bounds`
covers Triton's interpreter, and `check_cpu_bounds` the CPU's compiled kernels. Loading this module
as a plugin, with `pytest -p support.bounds`, turns the second on for a whole run.
"""

import ctypes
import dataclasses
import threading
from array import array
from typing import NamedTuple

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

ADDRESS_BITS = 56


class Extent(NamedTuple):
    """The bytes that a tensor owns: `rows` rows of `width` bytes, `stride` bytes apart."""

    first: int
    rows: int
    stride: int
    width: int

    @classmethod
    def of(cls, tensor):
        size = tensor.element_size()
        if tensor.is_contiguous():
            return cls(tensor.data_ptr(), 1, max(tensor.nbytes, 1), tensor.nbytes)
        assert tensor[0].is_contiguous(), f"kernels take no strides like {tensor.stride()}"
        return cls(tensor.data_ptr(), len(tensor), tensor.stride(0) * size, tensor[0].nbytes)

    def holds(self, address, size):
        row, column = divmod(address - self.first, self.stride)
        return 0 <= row < self.rows and column + size <= self.width

    def check(self, addresses, size):
        row, column = np.divmod(addresses.view(np.int64) - self.first, self.stride)
        wrong = (row < 0) | (row >= self.rows) | (column + size > self.width)
        wrong |= addresses % size != 0
        if wrong.any():
            offset = int(addresses[wrong][0]) - self.first
            raise IndexError(f"{size} bytes at offset {offset} of {self}")


def check_bounds(monkeypatch):
    """Makes Triton's interpreter raise IndexError on an access outside a tensor.

    A pointer carries the number of its tensor in its top bits, which survive whatever a kernel does
    with it.
    """
    builder, extents = interpreter.interpreter_builder, []
    launch, convert = interpreter.GridExecutor.__call__, interpreter._implicit_cvt

    def launch_afresh(self, *args, **kwargs):
        extents[:] = [Extent(0, 0, 1, 0)]  # for a pointer that came from no tensor
        return launch(self, *args, **kwargs)

    def convert_and_number(argument):
        converted = convert(argument)
        if isinstance(argument, torch.Tensor):
            converted.handle.data += len(extents) << ADDRESS_BITS
            extents.append(Extent.of(argument))
        return converted

    def checked(pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        addresses, live = pointers.data & (1 << ADDRESS_BITS) - 1, mask.data.astype(bool)
        numbers, used = pointers.data[live] >> ADDRESS_BITS, addresses[live]
        for number in np.unique(numbers):
            extents[number].check(used[numbers == number], size)
        return interpreter.TensorHandle(addresses, pointers.dtype)

    def guard(name, pointers_at, mask_at):
        access = getattr(builder, name)

        def guarded(*args):
            args = list(args)
            args[pointers_at] = checked(args[pointers_at], args[mask_at])
            return access(*args)

        monkeypatch.setattr(builder, name, guarded)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_implicit_cvt", convert_and_number)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)


def _extents_of(operand):
    """Yields the extent of each tensor or array in an operand of a CPU kernel."""
    if isinstance(operand, torch.Tensor):
        yield Extent.of(operand)
    elif isinstance(operand, array):
        address, count = operand.buffer_info()
        size = count * operand.itemsize
        yield Extent(address, 1, max(size, 1), size)
    elif dataclasses.is_dataclass(operand):
        for field in dataclasses.fields(operand):
            yield from _extents_of(getattr(operand, field.name))


class _CpuChecker:
    """The callback that a checked CPU kernel makes before each load from or store to an operand.

    An exception cannot pass through machine code. So a bad access is noted and sent to spare
    memory, and the launch raises when the kernel has returned.
    """

    def __init__(self):
        self.extents, self.faults = [], []
        self._spare = ctypes.create_string_buffer(1 << 16)
        self.callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self._check)

    def _check(self, base, address, size):
        owners = [extent for extent in self.extents if extent.first == base]
        if any(extent.holds(address, size) for extent in owners):
            return address
        if not self.faults:
            self.faults.append(f"{size} bytes at offset {address - base} of {owners or None}")
        return ctypes.addressof(self._spare)


def check_cpu_bounds(monkeypatch):
    """Makes CPU kernels that are compiled from here on raise IndexError on an access out of bounds.

    Arrays on the stack and lookup tables are not checked. Each access calls into Python, so kernels
    become thousands of times slower.
    """
    from llvmlite import ir  # A GPU's tests do not need LLVM.

    from finback.ops.cpu import compiler
    from finback.ops.cpu.launcher import Kernel
    from finback.ops.cpu.values import Pointer

    checker, lock, word = _CpuChecker(), threading.Lock(), ir.IntType(64)
    load, store = Pointer.__getitem__, Pointer.__setitem__
    launch = Kernel.__call__

    def base_of(code, address):
        """The address of the operand that a pointer was derived from, or None if there is none."""
        if isinstance(address, ir.GEPInstr):
            return base_of(code, address.pointer)
        if isinstance(address, ir.SelectInstr):
            return code.select(address.cond, base_of(code, address.lhs), base_of(code, address.rhs))
        return address.operands[0] if isinstance(address, ir.CastInstr) else None

    def checked(pointer, length):
        code, base = pointer.code, base_of(pointer.code, pointer.ir)
        if base is None:
            return pointer
        function = word(ctypes.cast(checker.callback, ctypes.c_void_p).value)
        callback = code.inttoptr(function, ir.FunctionType(word, [word] * 3).as_pointer())
        size = word(max(length, 1) * pointer.kind.bits // 8)
        address = code.call(callback, [base, code.ptrtoint(pointer.ir, word), size])
        return Pointer(code, code.inttoptr(address, ir.PointerType()), pointer.kind)

    def checked_load(self, where):
        index, length = where if isinstance(where, tuple) else (where, 0)
        return load(checked(self + index, length), (0, length))

    def checked_store(self, index, value):
        store(checked(self + index, value.length), 0, value)

    def launch_and_report(self, items, work, *operands):
        with lock:
            checker.extents = [each for one in operands for each in _extents_of(one)]
            checker.faults = []
            launch(self, items, work, *operands)
            if checker.faults:
                raise IndexError(f"{self.source.__name__} accessed {checker.faults[0]}")

    monkeypatch.setattr(Pointer, "__getitem__", checked_load)
    monkeypatch.setattr(Pointer, "__setitem__", checked_store)
    monkeypatch.setattr(Kernel, "__call__", launch_and_report)
    # Checked code holds this process's address of the callback, so it must bypass the disk cache.
    monkeypatch.setattr(compiler, "_read", lambda path: None)
    monkeypatch.setattr(compiler.Compiler, "_save", lambda self, path, code: None)


def pytest_configure(config):
    monkeypatch = pytest.MonkeyPatch()
    check_cpu_bounds(monkeypatch)
    config.add_cleanup(monkeypatch.undo)
