"""Joins stored tensors into finback's: codes with their scales, and a layer's experts in one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

from finback.core.errors import ModelFileError
from finback.weights.convert.stored import (
    FINE_TILE,
    FP8_TILE,
    FineFp8Rows,
    Fp4Blocks,
    Fp8Rows,
    JoinedRows,
    Narrowed,
    as_stored,
)
from finback.weights.family import INSTEAD
from finback.weights.faults import naming
from finback.weights.formats import BF16, F16, F32, FP8, FP8_32, FP8_ROW, I32, MXFP4, Format
from finback.weights.safetensors.header import Declaration
from finback.weights.safetensors.names import FUSED_EXPERTS, Role, role_of, split_expert
from finback.weights.schema import ENGRAM_TABLE
from finback.weights.tensors import Extent, Source, TensorInfo

MAX_EXPERTS = 4096

_PLAIN: Mapping[str, Format] = {fmt.name: fmt for fmt in (F32, F16, BF16, I32)}
_EXPONENTS = ("F8_E8M0", "U8")


_Matrix = tuple[Format, tuple[int, ...], Source]


def assemble(
    declarations: Iterable[Declaration], absent: Mapping[str, object]
) -> dict[str, TensorInfo]:
    """Join the matrices that files declare into tensors, by their GGUF names.

    Tensors that are `absent` are left out, though other files may hold some of their experts.
    """
    held = defaultdict[Role, dict[int | None, Declaration]](dict)  # by expert
    for role, expert, declared in _stored_matrices(declarations):
        if (other := held[role].setdefault(expert, declared)) is not declared:
            _refuse(declared, f"is also in {other.extent.path.name}, as {other.name!r:.80}")
    return {
        name: _tensor(name, members, held.get(Role(name, is_scale=True), {}))
        for (name, is_scale), members in held.items()
        if not is_scale and name not in absent
    }


def unfused(name: str) -> list[str]:
    if not name.endswith(FUSED_EXPERTS):
        return [name]
    return [name.replace("gate_up", half) for half in ("gate", "up")]


def _stored_matrices(
    declarations: Iterable[Declaration],
) -> Iterator[tuple[Role, int | None, Declaration]]:
    """Each stored matrix that the model uses, with the number of its expert."""
    for declared in declarations:
        name, expert = split_expert(declared.name)
        if (role := role_of(name)) is None:
            continue
        if not declared.extent.size or not declared.shape:
            _refuse(declared, f"has the shape {list(declared.shape)}")
        if expert is None and role.name.endswith("_exps.weight"):
            yield from _unstacked(role, declared)
        else:
            yield role, expert, declared


def _unstacked(role: Role, declared: Declaration) -> Iterator[tuple[Role, int, Declaration]]:
    """Take apart experts that are stored as one tensor, so that all layouts are joined alike."""
    names = unfused(role.name)
    shape = list(declared.shape)
    if len(shape) != 3 or shape[0] > MAX_EXPERTS or shape[1] % len(names):
        _refuse(declared, f"has the shape {shape}, which is not that of a layer's experts")
    experts, rows, columns = declared.shape
    size = declared.extent.size // (experts * len(names))
    for index in range(experts * len(names)):
        expert, half = divmod(index, len(names))
        extent = declared.extent.part(index * size, size)
        matrix = Declaration(declared.name, declared.dtype, (rows // len(names), columns), extent)
        yield Role(names[half], role.is_scale), expert, matrix


def _tensor(
    name: str, weights: Mapping[int | None, Declaration], scales: Mapping[int | None, Declaration]
) -> TensorInfo:
    if None in weights and None in scales and name.endswith(ENGRAM_TABLE):
        return _engram_table(name, weights[None], scales[None])
    if None in weights:
        fmt, shape, source = _matrix(weights[None], scales.get(None))
        return TensorInfo(name, fmt, shape, (source,))
    if lacking := set(range(len(weights))) - weights.keys():
        _refuse(next(iter(weights.values())), f"is one of a set that lacks expert {min(lacking)}")
    first_format, first_shape, _ = _matrix(weights[0], scales.get(0))
    sources = []
    for expert in range(len(weights)):
        fmt, shape, source = _matrix(weights[expert], scales.get(expert))
        if fmt is not first_format or shape != first_shape:
            _refuse(
                weights[expert],
                f"is {fmt.name} of the shape {list(shape)}, and the first expert's is "
                f"{first_format.name} of the shape {list(first_shape)}",
            )
        sources.append(source)
    return TensorInfo(name, first_format, (len(sources), *first_shape), _joined(sources))


def _joined(sources: list[Source]) -> tuple[Source, ...]:
    """Merge experts that follow one another in a file into one extent, which is in place."""
    first = sources[0]
    if isinstance(first, Extent) and all(
        source == first.part(index * first.size, first.size) for index, source in enumerate(sources)
    ):
        return (first.part(0, len(sources) * first.size),)
    return tuple(sources)


def _matrix(weight: Declaration, scale: Declaration | None) -> _Matrix:
    if scale and len(weight.shape) == 2 and weight.dtype in ("I8", "U8", "F8_E4M3"):
        return _fp8(weight, scale) if weight.dtype == "F8_E4M3" else _fp4(weight, scale)
    if scale or weight.dtype not in (*_PLAIN, "I64"):
        beside = "with scales" if scale else "without scales"
        _refuse(weight, f"is stored as {weight.dtype!r:.20} {beside}, which finback cannot read")
    if weight.dtype == "I64":
        return I32, weight.shape, Narrowed(weight.extent)
    fmt, source = as_stored(_PLAIN[weight.dtype], weight.shape, weight.extent)
    return fmt, weight.shape, source


def _fp4(weight: Declaration, scale: Declaration) -> _Matrix:
    rows, columns = weight.shape[0], 2 * weight.shape[1]
    _check_scale(scale, _EXPONENTS, rows, columns, MXFP4, MXFP4.block_values)
    return MXFP4, (rows, columns), Fp4Blocks(weight.extent, scale.extent)


def _fp8(weight: Declaration, scale: Declaration) -> _Matrix:
    rows, columns = weight.shape
    if scale.shape[-1] * FINE_TILE == columns and columns % FP8_32.block_values == 0:
        _check_scale(scale, _EXPONENTS, -(-rows // FINE_TILE), columns, FP8_32, FINE_TILE)
        return FP8_32, weight.shape, FineFp8Rows(weight.extent, scale.extent, columns)
    _check_scale(scale, (*_EXPONENTS, "F32"), -(-rows // FP8_TILE), columns, FP8, FP8_TILE)
    scale_bytes = 4 if scale.dtype == "F32" else 1
    source = Fp8Rows(weight.extent, scale.extent, columns // FP8_TILE, scale_bytes)
    return FP8, weight.shape, source


def _engram_table(name: str, codes: Declaration, scale: Declaration) -> TensorInfo:
    if (codes.dtype, codes.shape[1:]) != ("F8_E4M3", (FP8_ROW.block_values,)):
        _refuse(codes, f"has scales, so it must be F8_E4M3 with rows of {FP8_ROW.block_values}")
    _check_scale(scale, _EXPONENTS, codes.shape[0], codes.shape[1], FP8_ROW, FINE_TILE)
    return TensorInfo(name, FP8_ROW, codes.shape, (JoinedRows(codes.extent, scale.extent),))


def _check_scale(
    scale: Declaration, dtypes: tuple[str, ...], rows: int, columns: int, fmt: Format, block: int
) -> None:
    blocks, rest = divmod(columns, block)
    if rest:
        _refuse(scale, f"scales rows of {columns} values, not whole blocks of {block}")
    if scale.dtype not in dtypes or scale.shape != (rows, blocks):
        _refuse(
            scale,
            f"is {scale.dtype!r:.20} of the shape {list(scale.shape)}, and {fmt.name} weights "
            f"call for {' or '.join(dtypes)} of the shape {[rows, blocks]}. {INSTEAD}",
        )


def _refuse(declared: Declaration, cause: str) -> NoReturn:
    with naming(declared.extent.path):
        raise ModelFileError(f"tensor {declared.name!r:.80} {cause}")
