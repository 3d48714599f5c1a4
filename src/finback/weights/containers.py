"""Named tensors and metadata from files of any layout, be they a main model's or a drafter's.

Whatever the layout, tensors and keys go by their GGUF names.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from finback.core.config import Config, Vocabulary
from finback.core.errors import ModelFileError
from finback.core.user_input import link_chain
from finback.weights.faults import naming
from finback.weights.gguf.header import Value
from finback.weights.gguf.layout import GgufLayout
from finback.weights.gguf.parts import read_folder, read_parts
from finback.weights.safetensors.layout import CONFIG, SafetensorsLayout, check_member
from finback.weights.tensors import TensorInfo


class Layout(Protocol):
    """The interface to a model's files, which GGUF and safetensors both implement.

    Its errors name the file that is at fault.
    """

    @property
    def name(self) -> str: ...

    @property
    def metadata(self) -> Mapping[str, Value]: ...

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that hold the tensors."""

    @property
    def absent(self) -> Mapping[str, Path]:
        """Tensors that an index lists in files that are not there."""

    def tensors(self) -> dict[str, TensorInfo]:
        """Describe every tensor, checked to lie whole inside its files. Nothing is cached."""

    def main_model(self) -> tuple[Config, Vocabulary]:
        """Read the config and the vocabulary, or refuse a drafter or an unsupported model."""


def open_layout(path: Path) -> Layout:
    """Open a model's files, given their folder or any one file of the set."""
    with naming(path):
        if path.is_dir():
            return _open_folder(path)
        if path.suffix.lower() not in (".safetensors", ".json"):
            return GgufLayout(read_parts(path))
        check_member(path)
        folders = (link.parent for link in link_chain(path) if link.with_name(CONFIG).exists())
        folder = next(folders, path.parent)
        return SafetensorsLayout(folder, _with_suffix(folder, ".safetensors"))


def _open_folder(folder: Path) -> Layout:
    safetensors, ggufs = _with_suffix(folder, ".safetensors"), _with_suffix(folder, ".gguf")
    if safetensors and (not ggufs or (folder / CONFIG).exists()):
        return SafetensorsLayout(folder, safetensors)
    if ggufs:
        return GgufLayout(read_folder(ggufs))
    below = sorted({file.parent.name for file in folder.glob("*/*.gguf")})
    hint = f". Name one of the folders in it, such as {below[0]!r}" if below else ""
    raise ModelFileError(f"this is a folder with no .gguf or .safetensors file in it{hint}")


def _with_suffix(folder: Path, suffix: str) -> list[Path]:
    """List a folder's files with this suffix.

    Hidden files are left out, since macOS puts one beside each file that it copies.
    """
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.suffix.lower() == suffix)
