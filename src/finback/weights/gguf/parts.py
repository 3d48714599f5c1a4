"""Finds the GGUF files that belong together, and reads their headers."""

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
from finback.weights.gguf.metadata import ARCHITECTURE

MAX_PARTS = 1024

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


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
    parts = [
        given
        if each == path
        else _read(each, f"It is part {number} of {len(paths)}, and all must be in one folder")
        for number, each in enumerate(paths, 1)
    ]
    _check_belong_together(parts)
    return parts


def read_folder(files: Sequence[Path]) -> list[Part]:
    """Read the one model among a folder's GGUF files, and pass over drafters and other models."""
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


def _siblings(path: Path) -> list[Path]:
    if not (match := _PART_NAME.fullmatch(path.name)) or int(match["count"]) > MAX_PARTS:
        return []
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1)]


def _check_belong_together(parts: Sequence[Part]) -> None:
    first = parts[0].header.metadata
    for index, part in enumerate(parts):
        own = part.header.metadata
        expected = {key: first[key] for key in own.keys() & first.keys()}
        expected |= {"split.no": index, "split.count": len(parts)}
        with naming(part.path):
            for key in sorted(expected, reverse=True):
                if key.startswith(("split.", "general.arch")) and own.get(key) != expected[key]:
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
        {key: value for key, value in parts[0].header.metadata.items() if ARCHITECTURE in key}
        for parts in (found, more)
    )
    names = [name for name in _tensor_names([*found, *more]) if name.startswith("blk.")]
    return one == other and len(set(names)) == len(names)


def _tensor_names(parts: Sequence[Part]) -> list[str]:
    return [entry.name for part in parts for entry in part.header.tensors]
