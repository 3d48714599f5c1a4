"""What a kernel needs to run beside others: atomic i64 words, and calls to C functions."""

import ctypes
from typing import Any

from llvmlite import ir

from finback.ops.cpu.values import Pointer, Value, bit, i64
from finback.ops.cpu.writer import Writer


def acquire(word: Pointer) -> Value:
    """Loads a word, and makes visible all that was written before its last `release`."""
    return Value(word.code, word.code.load_atomic(word.ir, "acquire", 8, typ=i64.type()), i64)


def release(word: Pointer, value: Value) -> None:
    word.code.atomic_rmw("xchg", word.ir, value.ir, "acq_rel")


def increment(word: Pointer) -> Value:
    """Adds 1 to a word, and returns its new value."""
    return Value(word.code, word.code.atomic_rmw("add", word.ir, i64.type()(1), "acq_rel"), i64) + 1


def swap_if(word: Pointer, expected: Value, value: Value) -> Value:
    """Stores `value` if the word holds `expected`, and returns whether it did."""
    outcome = word.code.cmpxchg(word.ir, expected.ir, value.ir, "acq_rel", "acquire")
    return Value(word.code, word.code.extract_value(outcome, 1), bit)


def address_of(pointer: Pointer) -> Value:
    return Value(pointer.code, pointer.code.ptrtoint(pointer.ir, i64.type()), i64)


def call(k: Writer, function: Value, *arguments: Value | Pointer | int) -> Value:
    """Calls the C function at an address. Its arguments and result must be integers or pointers."""
    words = [address_of(a) if isinstance(a, Pointer) else k.index(a) for a in arguments]
    signature = ir.FunctionType(i64.type(), [i64.type()] * len(words))
    callee = k.code.inttoptr(function.ir, signature.as_pointer())
    return Value(k.code, k.code.call(callee, [word.ir for word in words]), i64)


def libc(name: str) -> int:
    """The address of a function of the C library, for a kernel to `call`."""
    return function_address(ctypes.CDLL(None)[name])


def function_address(function: Any) -> int:
    """The address of one of ctypes' functions or callbacks."""
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address is not None
    return address
