"""Scalars, vectors and pointers whose operators write LLVM IR.

A vector may have any number of lanes; LLVM cuts it into registers. Floats follow IEEE with no
reordering, so a kernel's source fixes its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir


@dataclass(frozen=True)
class Kind:
    bits: int
    signed: bool = False
    floating: bool = False

    def type(self, lanes: int = 0) -> Any:
        scalar = ir.FloatType() if self.floating else ir.IntType(self.bits)
        return ir.VectorType(scalar, lanes) if lanes else scalar


bit, f32 = Kind(1), Kind(32, signed=True, floating=True)
u8, u16, u32, u64 = (Kind(bits) for bits in (8, 16, 32, 64))
i8, i16, i32, i64 = (Kind(bits, signed=True) for bits in (8, 16, 32, 64))

Operand: TypeAlias = "Value | float | Sequence[float]"
Index: TypeAlias = "Value | int"


def constant(code: Any, value: float | Sequence[float], kind: Kind, lanes: int = 0) -> Value:
    """A sequence repeats until it fills the lanes."""
    number = float if kind.floating else int
    if not lanes:
        assert not isinstance(value, Sequence)
        return Value(code, ir.Constant(kind.type(), number(value)), kind)
    pattern = value if isinstance(value, Sequence) else [value]
    numbers = [number(pattern[lane % len(pattern)]) for lane in range(lanes)]
    return Value(code, ir.Constant(kind.type(lanes), numbers), kind)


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
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar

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
        return self.shuffle(self, range(self.lanes)[which] if isinstance(which, slice) else which)

    def like(self, value: Any) -> Value:
        return Value(self.code, value, self.kind)

    def paired(self, other: Operand) -> tuple[Value, Value]:
        """Both in one kind and shape. Only scalar integers widen by themselves."""
        if not isinstance(other, Value):
            return self, constant(self.code, other, self.kind, self.lanes)
        a, b = self, other
        if a.kind != b.kind:
            assert not any(each.kind.floating or each.lanes for each in (a, b)), "mixed kinds"
            a, b = a.to(i64), b.to(i64)
        lanes = max(a.lanes, b.lanes)
        return a.spread(lanes), b.spread(lanes)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        """For a condition. At least one of the two must be a `Value`."""
        if isinstance(chosen, Value):
            a, b = chosen.paired(otherwise)
        else:
            assert isinstance(otherwise, Value)
            b, a = otherwise.paired(chosen)
        lanes = max(a.lanes, self.lanes)
        return a.like(self.code.select(self.ir, a.spread(lanes).ir, b.spread(lanes).ir))

    def at_most(self, limit: Operand) -> Value:
        """NaN stays NaN, here and in `at_least`."""
        return (self > limit).where(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).where(limit, self)

    def to(self, kind: Kind) -> Value:
        """Converts an integer's value."""
        assert not self.kind.floating
        code, target = self.code, kind.type(self.lanes)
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
        """The same bits, lowest first."""
        lanes = max(self.lanes, 1) * self.kind.bits // kind.bits
        shape = kind.type(lanes if self.lanes or lanes > 1 else 0)
        return Value(self.code, self.code.bitcast(self.ir, shape), kind)

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        assert not self.lanes, "vectors of different lengths"
        return concatenate([self])[[0] * lanes]

    def shuffle(self, other: Value, picks: Iterable[int]) -> Value:
        """Lanes of this vector followed by the other."""
        mask = list(picks)
        order = ir.Constant(i32.type(len(mask)), mask)
        return self.like(self.code.shuffle_vector(self.ir, other.ir, order))

    def repeat(self, times: int) -> Value:
        """a a b b"""
        return self[(lane // times for lane in range(self.lanes * times))]

    def tile(self, times: int) -> Value:
        """a b a b"""
        return self[[*range(self.lanes)] * times]

    def split(self, lanes: int) -> list[Value]:
        return [self[at : at + lanes] for at in range(0, self.lanes, lanes)]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """To a scalar, by halves."""
        if self.lanes == 1:
            return self[0]
        if self.lanes % 2:
            return combine(self[:-1].reduce(combine), self[self.lanes - 1])
        return combine(*self.split(self.lanes // 2)).reduce(combine)

    def sum(self) -> Value:
        return self.reduce(lambda a, b: a + b)

    def max(self) -> Value:
        return self.reduce(Value.at_least)


def concatenate(parts: Sequence[Value]) -> Value:
    """Scalars, or a power of two of vectors of one length."""
    first = parts[0]
    if not first.lanes:
        vector = ir.Constant(first.kind.type(len(parts)), ir.Undefined)
        for lane, part in enumerate(parts):
            vector = first.code.insert_element(vector, part.ir, i32.type()(lane))
        return first.like(vector)
    if len(parts) == 1:
        return first
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))


class Pointer(Symbolic):
    """`p[i]` is a scalar and `p[i, n]` the n values from there on. Nothing need be aligned."""

    def __init__(self, code: Any, address: Any, kind: Kind) -> None:
        self.code, self.ir, self.kind = code, address, kind

    def __add__(self, index: Index) -> Pointer:
        offset = index.to(i64).ir if isinstance(index, Value) else i64.type()(index)
        address = self.code.gep(self.ir, [offset], source_etype=self.kind.type())
        return Pointer(self.code, address, self.kind)

    def __getitem__(self, where: Index | tuple[Index, int]) -> Value:
        index, lanes = where if isinstance(where, tuple) else (where, 0)
        loaded = self.code.load((self + index).ir, typ=self.kind.type(lanes), align=1)
        return Value(self.code, loaded, self.kind)

    def __setitem__(self, index: Index, value: Value) -> None:
        assert value.kind == self.kind, "mixed kinds"
        self.code.store(value.ir, (self + index).ir, align=1)

    def view(self, kind: Kind) -> Pointer:
        return Pointer(self.code, self.ir, kind)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(self.code, self.code.select(condition.ir, other.ir, self.ir), self.kind)
