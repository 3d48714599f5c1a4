"""Which of a repository's files make one model, judged by their names alone.

The hub's listing and a snapshot in its cache are read by the same rules.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from finback.weights.gguf.v41_llama_cpp import is_table_file

_PART = re.compile(r"-\d{5}-of-(\d{5,6})(?=\.\w+$)")
_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Bundle:
    """The files of one model in a repository: its weights, and the other files that they need."""

    to_open: str  # a GGUF's first part, or the folder of safetensors ("" for the root)
    weights: tuple[str, ...]
    companions: tuple[str, ...] = ()  # JSON files, or a file of tables that several models share

    @property
    def whole(self) -> bool:
        """Whether there are as many parts as their names say."""
        counts = [int(part[1]) for name in self.weights if (part := _PART.search(name))]
        return len(counts) + sum(map(is_table_file, self.companions)) >= max(counts, default=0)


def find_bundles(files: Collection[str], pattern: str) -> list[Bundle]:
    """Return the models that have a weights file that matches `pattern`, in either case.

    A file's exact name or path wins. Otherwise the pattern is a glob that may match anywhere.
    """
    bundles, wanted = _group(files), pattern.lower()

    def paths(bundle: Bundle) -> Iterable[str]:
        return map(str.lower, bundle.weights)

    for spelling in (str, posixpath.basename):
        if exact := [each for each in bundles if wanted in map(spelling, paths(each))]:
            return exact
    return [each for each in bundles if any(fnmatchcase(p, f"*{wanted}*") for p in paths(each))]


def list_choices(bundles: Iterable[Bundle]) -> str:
    return "".join(f"\n  {bundle.weights[0]}" for bundle in bundles)


def _last_part(parts: Sequence[str], tables: Sequence[str]) -> tuple[str, ...]:
    """Return the file of tables that stands for a set's absent last part, where a load looks."""
    part = _PART.search(parts[-1])
    if not part or int(part[1]) != len(parts) + 1 or f"-{len(parts):05}-of-" not in parts[-1]:
        return ()
    folder = posixpath.dirname(parts[0])
    for place in (folder, posixpath.dirname(folder)):
        if found := [name for name in tables if posixpath.dirname(name) == place]:
            return tuple(found) if len(found) == 1 else ()
    return ()


def _group(files: Collection[str]) -> list[Bundle]:
    ggufs, folders = defaultdict(list), defaultdict(list)
    for name in sorted(files):
        if name.lower().endswith(".gguf"):
            ggufs[_PART.sub(r"-of-\1", name)].append(name)
        elif name.lower().endswith(".safetensors"):
            folders[posixpath.dirname(name)].append(name)
    tables = [name for name in sorted(files) if is_table_file(name)]
    bundles = [
        Bundle(parts[0], tuple(parts), _last_part(parts, tables)) for parts in ggufs.values()
    ]
    for folder, parts in folders.items():
        if posixpath.join(folder, "config.json") in files:
            beside = (posixpath.join(folder, name) for name in _COMPANIONS)
            bundles.append(Bundle(folder, tuple(parts), tuple(n for n in beside if n in files)))
    return bundles
