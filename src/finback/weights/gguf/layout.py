"""The keys and tensors of one or more GGUF files."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from finback.core.config import V41, Config, Engram, Vocabulary
from finback.core.errors import ModelFileError
from finback.core.units import format_bytes
from finback.weights.convert.decoding import Decoded, decodable, decoded_format
from finback.weights.convert.stored import Mxfp8Rows, Narrowed, as_stored
from finback.weights.engram import with_engram_gates
from finback.weights.family import INSTEAD, check_main_model, without_drafter_blocks
from finback.weights.faults import check_extents, naming
from finback.weights.formats import FP8_ROW, GGML_FORMATS, I32, MXFP8, Format, type_name
from finback.weights.gguf.header import TensorDeclaration
from finback.weights.gguf.metadata import read_config, read_vocabulary
from finback.weights.gguf.parts import Part, model_name
from finback.weights.gguf.reap import with_kept_experts
from finback.weights.gguf.v41_antirez import (
    as_table,
    is_antirez_layout,
    translate_keys,
)
from finback.weights.gguf.v41_llama_cpp import JOINT_TABLE, is_mxfp8_table, split_table
from finback.weights.schema import ENGRAM_TABLE
from finback.weights.tensors import Extent, Source, TensorInfo

_I64 = Format("I64", 27, 1, 8)
_LUCEBOX_TYPES = range(100, 108)

_log = logging.getLogger(__name__)


class GgufLayout:
    """The `Layout` of a model in one or more GGUF files."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self.name = model_name(parts[0].path)
        self.metadata = parts[0].header.metadata
        self.files = tuple(part.path for part in parts)
        self.absent: Mapping[str, Path] = {}

    def main_model(self) -> tuple[Config, Vocabulary]:
        declarations = [declared for part in self._parts for declared in part.header.tensors]
        names = [declared.name for declared in declarations]
        with naming(self.files[0]):
            check_main_model(self.metadata, names)
            for declared in declarations:  # first, because such files have keys of their own too
                _refuse_private_type(declared)
            vocabulary = read_vocabulary(self.metadata)
            keys, spellings = self.metadata, None
            if is_antirez_layout(keys):
                keys, spellings = translate_keys(keys)
            config = read_config(keys, len(vocabulary.tokens), spellings)
            config = without_drafter_blocks(config, self.metadata, names)
            return with_kept_experts(config, self.metadata), vocabulary

    def tensors(self) -> dict[str, TensorInfo]:
        tensors: dict[str, TensorInfo] = {}
        engram = self._joint_engram()
        for part in self._parts:
            with naming(part.path):
                own = _locate_all(part, engram)
                # Files cut by layer each stand alone, and may all have the embedding and head.
                shared = own.keys() & tensors.keys()
                if "general.architecture" in part.header.metadata:
                    shared = {name for name in shared if name.startswith("blk.")}
                if shared:
                    raise ModelFileError(
                        f"this is a part of another model: tensor {min(shared)!r:.80} is in "
                        f"{tensors[min(shared)].path.name} too"
                    )
            tensors = own | tensors
        _report_decoding(tensors)
        with naming(self.files[0]):
            return with_engram_gates(tensors)

    def _joint_engram(self) -> Engram | None:
        """The tables of a V4.1 that has them all in one tensor."""
        names = (declared.name for part in self._parts for declared in part.header.tensors)
        is_joint = self.metadata.get("general.architecture") == V41 and JOINT_TABLE in names
        return self.main_model()[0].engram if is_joint else None


def _locate_all(part: Part, engram: Engram | None) -> dict[str, TensorInfo]:
    tensors, extents = {}, []
    for listed in part.header.tensors:
        if (
            engram
            and engram.row_values == FP8_ROW.block_values
            and is_mxfp8_table(listed, part.header)
        ):
            stored, declared = MXFP8, listed
        else:
            stored, declared = as_table(listed) or (_stored_format(listed), listed)
        if declared.offset % part.header.alignment:
            raise ModelFileError(
                f"tensor {declared.name!r:.80} is not aligned to {part.header.alignment} bytes"
            )
        offset = part.header.data_start + declared.offset
        extent = Extent(part.path, offset, stored.nbytes(declared.shape))
        members = [(declared.name, declared.shape, extent)]
        if engram and declared.name == JOINT_TABLE:
            members = list(split_table(declared, stored, extent, engram))
        for name, shape, place in members:
            if name in tensors:
                raise ModelFileError(f"tensor {name!r:.80} appears twice")
            fmt, source = _presented(stored, shape, place)
            tensors[name] = TensorInfo(name, fmt, shape, (source,))
        extents.append((extent, declared.name))
    check_extents(extents, part.header.file_bytes)
    return tensors


def _stored_format(declared: TensorDeclaration) -> Format:
    _refuse_private_type(declared)
    if declared.name.endswith(".scale"):  # to ignore it would leave its matrix wrong by that factor
        raise ModelFileError(
            f"tensor {declared.name!r:.80} is a second scale for a matrix, as NVFP4 conversions "
            f"have, and finback does not apply it. {INSTEAD}"
        )
    known = (fmt for fmt in (*GGML_FORMATS, _I64) if fmt.type_id == declared.type_id)
    if (fmt := next(known, None) or decodable(declared.type_id)) is None:
        raise ModelFileError(
            f"tensor {declared.name!r:.80} is stored as {type_name(declared.type_id)}, "
            f"which neither finback nor the gguf package can decode. {INSTEAD}"
        )
    if declared.shape[-1] % fmt.block_values:
        raise ModelFileError(
            f"tensor {declared.name!r:.80} has rows of {declared.shape[-1]} values, "
            f"which is not a whole number of {fmt.name} blocks"
        )
    return fmt


def _refuse_private_type(declared: TensorDeclaration) -> None:
    if declared.type_id in _LUCEBOX_TYPES:
        raise ModelFileError(
            f"tensor {declared.name!r:.80} is stored as type {declared.type_id}, one of "
            f"Lucebox's private ROCmFPX types, which only Lucebox reads. {INSTEAD}"
        )


def _presented(stored: Format, shape: tuple[int, ...], extent: Extent) -> tuple[Format, Source]:
    """Return the format in which kernels get a stored tensor, and the source of its bytes."""
    if stored in (*GGML_FORMATS, FP8_ROW):
        return as_stored(stored, shape, extent)
    if stored == MXFP8:
        return FP8_ROW, Mxfp8Rows(extent)
    if stored == _I64:
        return I32, Narrowed(extent)
    fmt = decoded_format(stored, math.prod(shape))
    return fmt, Decoded(extent, stored, fmt)


def _report_decoding(tensors: Mapping[str, TensorInfo]) -> None:
    loaded = (tensor for name, tensor in tensors.items() if not name.endswith(ENGRAM_TABLE))
    decoded = [(t, s) for t in loaded for s in t.sources if isinstance(s, Decoded)]
    if not decoded:
        return
    _log.warning(
        "There is no kernel for %s, so %d tensors are decoded as they load, which is slower and "
        "turns their %s into %s of %s.",
        " or ".join(sorted({source.stored.name for _, source in decoded})),
        len(decoded),
        format_bytes(sum(source.blocks.size for _, source in decoded)),
        format_bytes(sum(tensor.nbytes for tensor, _ in decoded)),
        " and ".join(sorted({tensor.format.name for tensor, _ in decoded})),
    )
