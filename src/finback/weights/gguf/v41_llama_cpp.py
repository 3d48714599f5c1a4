"""llama.cpp's layout of V4.1, in which one tensor holds the rows of all Engram tables in turn."""

import posixpath
import re
from collections.abc import Iterator

from finback.core.config import Engram
from finback.core.errors import ModelFileError
from finback.weights.formats import MXFP8, Format
from finback.weights.gguf.header import Header, TensorDeclaration
from finback.weights.schema import ENGRAM_TABLE, layer_prefix
from finback.weights.tensors import Extent

JOINT_TABLE = "per_layer_token_embd.weight"

_TABLE_FILE = re.compile(r"(?!\.|.*-of-\d{5}\.).*engram.*\.gguf", re.IGNORECASE)


def is_table_file(name: str) -> bool:
    """Whether a file is named like one of tables that is no numbered part, as ISTA-DASLab's is."""
    return _TABLE_FILE.fullmatch(posixpath.basename(name)) is not None


def holds_only_the_table(header: Header) -> bool:
    """Whether a file is the part that holds the tables, which users share between quants."""
    return [declared.name for declared in header.tensors] == [JOINT_TABLE]


def is_mxfp8_table(declared: TensorDeclaration, header: Header) -> bool:
    """Whether a declaration is unsloth's MXFP8 table.

    Its type id is ggml's for e4m3 without scales, so only its size tells them apart.
    """
    if (declared.name, declared.type_id, len(declared.shape)) != (JOINT_TABLE, MXFP8.type_id, 2):
        return False
    later = (each.offset for each in header.tensors if each.offset > declared.offset)
    room = min(later, default=header.file_bytes - header.data_start) - declared.offset
    return not 0 <= room - declared.shape[0] * declared.shape[1] < header.alignment


def split_table(
    declared: TensorDeclaration, stored: Format, extent: Extent, engram: Engram
) -> Iterator[tuple[str, tuple[int, int], Extent]]:
    """Yield the name, the shape and the bytes of each layer's own table."""
    shape = (sum(table.rows for table in engram.tables), engram.row_values)
    if declared.shape != shape:
        raise ModelFileError(
            f"this is a part of another model: tensor {JOINT_TABLE} has the shape "
            f"{list(declared.shape)}, and the hyper-parameters call for {list(shape)}"
        )
    first, row_bytes = 0, stored.nbytes(shape[1:])
    for table in engram.tables:
        rows = extent.units(range(first, first + table.rows), row_bytes)
        yield layer_prefix(table.layer) + ENGRAM_TABLE, (table.rows, engram.row_values), rows
        first += table.rows
