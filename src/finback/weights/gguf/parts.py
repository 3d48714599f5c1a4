"""Finds the GGUF files that belong together, and reads their headers."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finback.core.config import V4, V41
from finback.core.errors import ModelFileError
from finback.core.user_input import link_chain
from finback.weights.family import is_drafter
from finback.weights.faults import check_is_file, naming
from finback.weights.gguf.header import Header, read_header
from finback.weights.gguf.v41_antirez import is_antirez_layout
from finback.weights.gguf.v41_llama_cpp import holds_only_the_table, is_table_file

MAX_PARTS = 1024

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
# Any two parts that both have such a key must agree on it.
_SHARED_KEYS = ("general.arch", "general.source.revision", f"{V41}.")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One GGUF file of a model, with its parsed header."""

    path: Path
    header: Header


def model_name(path: Path) -> str:
    return match["stem"] if (match := _PART_NAME.fullmatch(path.name)) else path.stem


def read_parts(path: Path) -> list[Part]:
    """Read a single file, or every part of the set that `path` is in. The first has the keys."""
    given = _read(path, "Name a .gguf file, a model's folder, or `demo`")
    metadata = given.header.metadata
    if holds_only_the_table(given.header):  # whose own keys may be those of another set
        if path in (paths := _siblings(path))[1:]:
            return read_parts(paths[0])
        raise ModelFileError("this holds only V4.1's Engram tables. Name the model's first part")
    count, index = metadata.get("split.count", 1), metadata.get("split.no", 0)
    if count in (0, 1):
        return [given]
    if type(count) is not int or type(index) is not int or not 0 <= index < count <= MAX_PARTS:
        raise ModelFileError(f"it claims to be part {index!r:.20} (from 0) of {count!r:.20}")

    # A link may have a name of its own, or be all that was linked of its set.
    sets = [paths for link in link_chain(path) if (paths := _siblings(link))]
    if not sets:
        if "general.architecture" in metadata and given.header.tensors:
            return [given]  # cut by layer: it can serve whatever it holds
        raise ModelFileError(
            f"this is part {index + 1} of {count}, and the others cannot be found by its name. "
            f"Restore the name's ending, -{index + 1:05}-of-{count:05}.gguf"
        )
    paths = next((paths for paths in sets if all(map(Path.exists, paths))), sets[0])
    parts: list[Part] = []
    for number, each in enumerate(paths, 1):
        remedy = f"It is part {number} of {len(paths)}, and all must be in one folder"
        if number == len(paths) and not each.exists() and _lacks_only_the_table(parts):
            remedy += ". If you have its Engram tables under another name, link to that file"
            each = _table_near(each)
        parts.append(given if each == path else _read(each, remedy))
    _check_belong_together(parts)
    return parts


def read_folder(files: Sequence[Path]) -> list[Part]:
    """Read the one model among a folder's GGUF files, and pass over drafters and other models."""
    files = [file for file in files if not _is_shared_table(file)] or files
    firsts = list(dict.fromkeys((_siblings(file) or [file])[0] for file in files))
    if len(firsts) == 1:
        return read_parts(files[0])
    found: list[Part] = []
    for first in firsts:
        with naming(first):
            parts = read_parts(first)
        architecture = parts[0].header.metadata.get("general.architecture")
        if architecture not in (V4, V41) or is_drafter(_tensor_names(parts)):
            continue
        if found and not _complement(found, parts):
            raise ModelFileError(
                f"this folder has more than one model, such as {found[0].path.name!r} and "
                f"{first.name!r}. Name one file"
            )
        found += parts
    if not found:
        raise ModelFileError("none of this folder's .gguf files is a DeepSeek V4. Name one file")
    return found


def _read(path: Path, remedy: str) -> Part:
    with naming(path):
        check_is_file(path, remedy)
        return Part(path, read_header(path))


def _is_shared_table(path: Path) -> bool:
    return is_table_file(path.name) and holds_only_the_table(_read(path, "Mend the link").header)


def _lacks_only_the_table(parts: Sequence[Part]) -> bool:
    """Whether a V4.1 lacks only llama.cpp's joint table. antirez's last part has one of two."""
    metadata = parts[0].header.metadata if parts else {}
    is_joint = metadata.get("general.architecture") == V41 and not is_antirez_layout(metadata)
    return is_joint and metadata.get("split.tensors.count") == len(_tensor_names(parts)) + 1


def _table_near(last: Path) -> Path:
    """Return the one file of tables in the folder of an absent last part, or in the one above.

    ISTA-DASLab publishes a single such file for all of its quants, under a name of its own.
    """
    for folder in (last.parent, last.parent.parent):
        if found := [file for file in folder.glob("*") if is_table_file(file.name)]:
            if len(found) > 1:
                break
            _log.info("Engram's tables are read from %s.", found[0])
            return found[0]
    return last


def _siblings(path: Path) -> list[Path]:
    if not (match := _PART_NAME.fullmatch(path.name)) or int(match["count"]) > MAX_PARTS:
        return []
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1)]


def _check_belong_together(parts: Sequence[Part]) -> None:
    first = parts[0].header.metadata
    for index, part in enumerate(parts):
        own = part.header.metadata
        shared = {key: first[key] for key in own.keys() & first.keys()}
        expected = {key: value for key, value in shared.items() if key.startswith(_SHARED_KEYS)}
        if holds_only_the_table(part.header):  # it may come from any quant's set
            expected.pop("general.architecture", None)
        else:
            expected |= {key: value for key, value in shared.items() if key.startswith("split.")}
            expected |= {"split.no": index, "split.count": len(parts)}
        with naming(part.path):
            for key in sorted(expected, reverse=True):
                if own.get(key) != expected[key]:
                    raise ModelFileError(
                        f"this is not part {index + 1} of {len(parts)} of this model: its {key} is "
                        f"{own.get(key)!r:.40}, not {expected[key]!r:.40}"
                    )
    held = sum(len(part.header.tensors) for part in parts)
    if (declared := first.get("split.tensors.count", held)) != held:
        counts = " + ".join(str(len(part.header.tensors)) for part in parts)
        raise ModelFileError(
            f"its parts hold {counts} tensors, and should hold {declared!r:.20}, so one is a part "
            "of another model"
        )


def _complement(found: Sequence[Part], more: Sequence[Part]) -> bool:
    """Whether two sets of parts are one model cut by layer.

    They are if they have the same settings, and no layer's tensor twice.
    """
    one, other = (
        {key: value for key, value in parts[0].header.metadata.items() if V4 in key}
        for parts in (found, more)
    )
    names = [name for name in _tensor_names([*found, *more]) if name.startswith("blk.")]
    return one == other and len(set(names)) == len(names)


def _tensor_names(parts: Sequence[Part]) -> list[str]:
    return [declared.name for part in parts for declared in part.header.tensors]
