"""Emits one kernel's LLVM function: its loops, branches, variables and memory.

A kernel is a Python function that is traced: it runs once, to emit the code for one *item* of work.
Python's own loops therefore unroll, and `Writer.range` emits a loop that runs later.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from finback.ops.cpu.target import Target
from finback.ops.cpu.values import (
    Index,
    Kind,
    Pointer,
    Symbolic,
    Value,
    constant,
    f32,
    i32,
    i64,
    u8,
)

ENTRY = "kernel"
_ADDRESS = ir.PointerType()


class Variable(Symbolic):
    """A mutable value, read and written through `value`, that a loop or a branch may change."""

    def __init__(self, place: Pointer, initial: Value) -> None:
        self._place, self._length = place, initial.length
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place[0, self._length]

    @value.setter
    def value(self, value: Value) -> None:
        self._place[0] = value.spread(self._length)


def _caller_location() -> str:
    """The file and line of the nearest caller outside this module."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Writer:
    """The builder of one kernel's LLVM function, which kernels receive as `k`.

    The function's one argument points to 64-bit words: the next item, the item to stop at, and then
    the operands.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.simd_width = target, target.simd_width
        self.module = ir.Module()
        self.module.triple = target.triple
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_ADDRESS]), ENTRY)
        function.attributes.add("nounwind")
        self._frame = ir.IRBuilder(function.append_basic_block())
        self.code = ir.IRBuilder(function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.code.block))
        self.words = Pointer(self.code, function.args[0], i64)
        self._open_loops: list[str] = []  # the file and line of each unfinished `range`

    @contextmanager
    def each_item(self) -> Iterator[Value]:
        """Emits the outer loop, in which threads take items from a counter until none is left."""
        code, count = self.code, self.words[1]
        head, body, end = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        item = count.like(code.atomic_rmw("add", self.words.ir, i64.type()(1), "monotonic"))
        code.cbranch((item < count).ir, body, end)
        code.position_at_end(body)
        yield item
        if self._open_loops:
            raise SyntaxError(
                f"the `k.range` loop at {self._open_loops[0]} was left by `break` or `return`, "
                "which a kernel cannot do: narrow its bounds, or put its body under `k.when`"
            )
        code.branch(head)
        code.position_at_end(end)
        code.ret_void()

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        """Emits a loop. Its Python body is traced once, with the counter as an i64."""
        code, counter = self.code, self.variable(self.index(start))
        head, body, end = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        current = counter.value
        code.cbranch((current < stop).ir, body, end)
        code.position_at_end(body)
        location = _caller_location()
        self._open_loops.append(location)
        yield current
        self._open_loops.remove(location)
        counter.value = current + step
        code.branch(head)
        code.position_at_end(end)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emits a loop whose body is the block. `condition` is traced once, at its head."""
        head, body, end = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(head)
        self.code.position_at_end(head)
        self.code.cbranch(condition().ir, body, end)
        self.code.position_at_end(body)
        yield
        self.code.branch(head)
        self.code.position_at_end(end)

    def sweep(self, start: Index, stop: Value) -> Iterator[tuple[Value, int]]:
        """Emits a loop over whole SIMD vectors, then one over the tail. Yields (index, length)."""
        rest = stop - (stop - start) % self.simd_width
        yield from ((at, self.simd_width) for at in self.range(start, rest, self.simd_width))
        yield from ((at, 1) for at in self.range(rest, stop))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emits a branch: the block runs only if the scalar condition holds."""
        with self.code.if_then(condition.ir):
            yield

    def index(self, value: Index) -> Value:
        return value.to(i64) if isinstance(value, Value) else self.constant(value, i64)

    def constant(self, value: float | Sequence[float], kind: Kind = f32, length: int = 0) -> Value:
        return constant(self.code, value, kind, length)

    def zeros(self, length: int, kind: Kind = f32) -> Value:
        return self.constant(0, kind, length)

    def variable(self, initial: Value) -> Variable:
        return Variable(self._allocate(initial.ir.type, initial.kind), initial)

    def scratch(self, kind: Kind, count: int) -> Pointer:
        """Allocates an uninitialised array on the stack, of which to use well under 512 KiB."""
        return self._allocate(ir.ArrayType(kind.type(), count), kind)

    def table(self, content: bytes, kind: Kind) -> Pointer:
        """Embeds a read-only lookup table in the kernel."""
        data = ir.Constant(ir.ArrayType(u8.type(), len(content)), bytearray(content))
        table = ir.GlobalVariable(self.module, data.type, self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = data, True, "internal"
        table.align, table.type = 64, _ADDRESS
        return Pointer(self.code, table, kind)

    def pointer(self, address: Value, kind: Kind) -> Pointer:
        return Pointer(self.code, self.code.inttoptr(address.ir, _ADDRESS), kind)

    def call(self, intrinsic: str, kind: Kind, length: int, *operands: Value) -> Value:
        """Calls an LLVM intrinsic whose result has the given kind and length."""
        result = self._call(intrinsic, kind.type(length), [each.ir for each in operands])
        return Value(self.code, result, kind)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """Computes a * b + c, with a single rounding if the processor has FMA."""
        if not (self.target.is_arm or self.target.has("fma")):
            return a * b + c
        length = max(a.length, b.length, c.length)
        return self.call("llvm.fma", f32, length, *(each.spread(length) for each in (a, b, c)))

    def sqrt(self, x: Value) -> Value:
        return self.call("llvm.sqrt", f32, x.length, x)

    def prefetch(self, pointer: Pointer) -> None:
        """Prefetches an address into the L1 cache. An invalid address is harmless."""
        hints = [i32.type()(hint) for hint in (0, 3, 1)]  # for reading, to be kept, data
        self._call("llvm.prefetch", ir.VoidType(), [pointer.ir, *hints])

    def _allocate(self, shape: Any, kind: Kind) -> Pointer:
        place = self._frame.alloca(shape)
        place.align, place.type = 64, _ADDRESS
        return Pointer(self.code, place, kind)

    def _call(self, name: str, result: Any, operands: Sequence[Any]) -> Any:
        if name in ("llvm.fma", "llvm.sqrt"):
            name += f".v{result.count}f32" if isinstance(result, ir.VectorType) else ".f32"
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.code.call(function, operands)
