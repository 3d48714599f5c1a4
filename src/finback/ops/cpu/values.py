"""The kernel language's scalars, vectors and pointers, whose operators emit LLVM IR.

A vector may have any length: LLVM splits it into SIMD registers. A length of 0 means a scalar.
Floats follow IEEE with no reordering, so a kernel's source fixes its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir


@dataclass(frozen=True)
class Kind:
    """An element type, such as `f32` or `u8`. Unlike LLVM's types, it knows its signedness."""

    bits: int
    signed: bool = False
    floating: bool = False

    def type(self, length: int = 0) -> Any:
        scalar = ir.FloatType() if self.floating else ir.IntType(self.bits)
        return ir.VectorType(scalar, length) if length else scalar


bit, f32 = Kind(1), Kind(32, signed=True, floating=True)
u8, u16, u32, u64 = (Kind(bits) for bits in (8, 16, 32, 64))
i8, i16, i32, i64 = (Kind(bits, signed=True) for bits in (8, 16, 32, 64))

Operand: TypeAlias = "Value | float | Sequence[float]"
Index: TypeAlias = "Value | int"


def constant(code: Any, value: float | Sequence[float], kind: Kind, length: int = 0) -> Value:
    """A scalar or vector constant. A sequence is repeated until it fills the vector."""
    number = float if kind.floating else int
    if not length:
        assert not isinstance(value, Sequence)
        return Value(code, ir.Constant(kind.type(), number(value)), kind)
    pattern = value if isinstance(value, Sequence) else [value]
    numbers = [number(pattern[simd_lane % len(pattern)]) for simd_lane in range(length)]
    return Value(code, ir.Constant(kind.type(length), numbers), kind)


def _arithmetic(integer: str, floating: str = "") -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.paired(other)
        return a.like(getattr(a.code, floating if a.kind.floating else integer)(a.ir, b.ir))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.paired(other)
        integers = a.code.icmp_signed if a.kind.signed else a.code.icmp_unsigned
        compare = a.code.fcmp_ordered if a.kind.floating else integers
        return Value(a.code, compare(symbol, a.ir, b.ir), bit)

    return operator


class Symbolic:
    """Something in a kernel whose content is known only when the kernel runs.

    Python would answer `==`, `!=` and `if` from the object's identity while the kernel is being
    traced, and silently compile the wrong branch. So all three raise.
    """

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("`==` cannot compare a kernel's values: write `a.equals(b)`")

    def __ne__(self, other: object) -> NoReturn:
        raise TypeError("`!=` cannot compare a kernel's values: write `a.differs(b)`")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a kernel's value cannot be a Python condition: write `with k.when(condition):` or "
            "`condition.where(a, b)` for `if`, `&` and `|` for `and` and `or`, and `at_most` and "
            "`at_least` for `min` and `max`"
        )


class Value(Symbolic):
    """A scalar or a SIMD vector in a kernel. Each operator emits an instruction.

    `//` and `%` are unsigned, so they are for values that are not negative. A comparison with NaN
    is false, except for `differs`.
    """

    def __init__(self, code: Any, value: Any, kind: Kind) -> None:
        self.code, self.ir, self.kind = code, value, kind
        self.length: int = getattr(value.type, "count", 0)  # 0 for a scalar

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __lt__, __le__, __gt__, __ge__ = (_comparison(s) for s in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def differs(self, other: Operand) -> Value:
        return self.equals(other) ^ 1

    def __rshift__(self, other: Operand) -> Value:
        return _arithmetic("ashr" if self.kind.signed else "lshr")(self, other)

    def __rsub__(self, other: float) -> Value:
        return self.paired(other)[1] - self

    def __rtruediv__(self, other: float) -> Value:
        return self.paired(other)[1] / self

    def __neg__(self) -> Value:
        return 0 - self

    def __abs__(self) -> Value:
        if self.kind.floating:
            return (self.view(u32) & 0x7FFFFFFF).view(f32)
        return (self < 0).where(-self, self)

    def __getitem__(self, which: int | slice | Iterable[int]) -> Value:
        if isinstance(which, int):
            return self.like(self.code.extract_element(self.ir, i32.type()(which)))
        return self.shuffle(self, range(self.length)[which] if isinstance(which, slice) else which)

    def like(self, value: Any) -> Value:
        """Wraps an LLVM value as a `Value` of this one's kind."""
        return Value(self.code, value, self.kind)

    def paired(self, other: Operand) -> tuple[Value, Value]:
        """Brings two operands to one kind and length. Only scalar integers widen, to i64."""
        if not isinstance(other, Value):
            return self, constant(self.code, other, self.kind, self.length)
        a, b = self, other
        if a.kind != b.kind:
            assert not any(each.kind.floating or each.length for each in (a, b)), "mixed kinds"
            a, b = a.to(i64), b.to(i64)
        length = max(a.length, b.length)
        return a.spread(length), b.spread(length)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        """Selects `chosen` where this condition holds. One of the two must be a `Value`."""
        if isinstance(chosen, Value):
            a, b = chosen.paired(otherwise)
        else:
            assert isinstance(otherwise, Value)
            b, a = otherwise.paired(chosen)
        length = max(a.length, self.length)
        return a.like(self.code.select(self.ir, a.spread(length).ir, b.spread(length).ir))

    def at_most(self, limit: Operand) -> Value:
        """The minimum of this value and `limit`. NaN stays NaN, here and in `at_least`."""
        return (self > limit).where(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).where(limit, self)

    def to(self, kind: Kind) -> Value:
        """Converts an integer to another kind, as a C cast does."""
        assert not self.kind.floating
        code, target = self.code, kind.type(self.length)
        if kind.floating and self.kind.bits < 32:
            return self.to(i32).to(kind)
        if kind.floating:
            convert = code.sitofp if self.kind.signed else code.uitofp
        elif kind.bits < self.kind.bits:
            convert = code.trunc
        else:
            convert = code.sext if self.kind.signed else code.zext
        return Value(code, convert(self.ir, target), kind)

    def view(self, kind: Kind) -> Value:
        """Reinterprets the bits as another kind, little-endian. The length may change."""
        length = max(self.length, 1) * self.kind.bits // kind.bits
        shape = kind.type(length if self.length or length > 1 else 0)
        return Value(self.code, self.code.bitcast(self.ir, shape), kind)

    def spread(self, length: int) -> Value:
        """Broadcasts a scalar to a vector of `length`."""
        if self.length == length:
            return self
        assert not self.length, "vectors of different lengths"
        return concatenate([self])[[0] * length]

    def shuffle(self, other: Value, picks: Iterable[int]) -> Value:
        """Picks elements by index from this vector followed by `other`."""
        mask = list(picks)
        order = ir.Constant(i32.type(len(mask)), mask)
        return self.like(self.code.shuffle_vector(self.ir, other.ir, order))

    def repeat(self, times: int) -> Value:
        """Repeats each element: [a, b] becomes [a, a, b, b]."""
        return self[(simd_lane // times for simd_lane in range(self.length * times))]

    def tile(self, times: int) -> Value:
        """Repeats the whole vector: [a, b] becomes [a, b, a, b]."""
        return self[[*range(self.length)] * times]

    def split(self, length: int) -> list[Value]:
        return [self[at : at + length] for at in range(0, self.length, length)]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduces a vector to a scalar by combining its halves, in a fixed order."""
        if self.length == 1:
            return self[0]
        if self.length % 2:
            return combine(self[:-1].reduce(combine), self[self.length - 1])
        return combine(*self.split(self.length // 2)).reduce(combine)

    def sum(self) -> Value:
        return self.reduce(lambda a, b: a + b)

    def max(self) -> Value:
        return self.reduce(Value.at_least)


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins scalars, or a power of two of equally long vectors, into one vector."""
    first = parts[0]
    if not first.length:
        vector = ir.Constant(first.kind.type(len(parts)), ir.Undefined)
        for simd_lane, part in enumerate(parts):
            vector = first.code.insert_element(vector, part.ir, i32.type()(simd_lane))
        return first.like(vector)
    if len(parts) == 1:
        return first
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * low.length))


class Pointer(Symbolic):
    """A typed address in a kernel, with no bounds and no need of alignment.

    `p[i]` loads a scalar, `p[i, n]` loads the n values from there on, and `p[i] = x` stores all of
    x.
    """

    def __init__(self, code: Any, address: Any, kind: Kind) -> None:
        self.code, self.ir, self.kind = code, address, kind

    def __add__(self, index: Index) -> Pointer:
        offset = index.to(i64).ir if isinstance(index, Value) else i64.type()(index)
        address = self.code.gep(self.ir, [offset], source_etype=self.kind.type())
        return Pointer(self.code, address, self.kind)

    def __getitem__(self, where: Index | tuple[Index, int]) -> Value:
        index, length = where if isinstance(where, tuple) else (where, 0)
        loaded = self.code.load((self + index).ir, typ=self.kind.type(length), align=1)
        return Value(self.code, loaded, self.kind)

    def __setitem__(self, index: Index, value: Value) -> None:
        assert value.kind == self.kind, "mixed kinds"
        self.code.store(value.ir, (self + index).ir, align=1)

    def view(self, kind: Kind) -> Pointer:
        return Pointer(self.code, self.ir, kind)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """Selects `other` if the condition holds, and otherwise this pointer."""
        return Pointer(self.code, self.code.select(condition.ir, other.ir, self.ir), self.kind)
