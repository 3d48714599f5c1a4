"""The settings, vocabulary and tensors of a folder of safetensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from finback.core.collector import COLLECTOR_PAUSED
from finback.core.config import V41, Config, Vocabulary
from finback.core.errors import ModelFileError
from finback.weights.engram import joined_name, with_engram_gates
from finback.weights.faults import check_is_file, naming
from finback.weights.gguf.header import MAX_ITEMS
from finback.weights.gguf.keys import Keys
from finback.weights.gguf.metadata import read_config
from finback.weights.safetensors.assembly import assemble, unfused
from finback.weights.safetensors.config import text_settings, translate
from finback.weights.safetensors.engram_keys import derived_keys
from finback.weights.safetensors.header import Declaration, read_declarations, read_json
from finback.weights.safetensors.names import role_of, split_expert
from finback.weights.safetensors.vocabulary import to_vocabulary
from finback.weights.schema import EMBEDDING, OUTPUT
from finback.weights.tensors import TensorInfo

CONFIG, INDEX, TOKENIZER = "config.json", "model.safetensors.index.json", "tokenizer.json"

_COPY_IT = "Safetensors need it beside them. Copy it from the model's repository"


def check_member(path: Path) -> None:
    """Check the file by which a user named a folder, whether or not the model uses that file."""
    check_is_file(path, "Name a model's file or folder, or `demo`")
    if path.suffix.lower() == ".safetensors":
        read_declarations(path)


class SafetensorsLayout:
    """The `Layout` of a model in a folder of safetensors.

    Some of the index's files may be absent, since a node needs only those of its layers.
    """

    def __init__(self, folder: Path, found: Sequence[Path]) -> None:
        self._folder = folder
        with naming(folder / CONFIG):
            self._settings = text_settings(read_json(folder / CONFIG, _COPY_IT))
            self._translation = translate(self._settings)
        self._index = _read_index(folder / INDEX) if (folder / INDEX).exists() else {}
        listed = [folder / name for name in sorted(self._index)] or found
        self.name = _model_name(folder)
        self.metadata = self._translation.metadata
        self.files = tuple(path for path in listed if path.exists())
        self.absent: Mapping[str, Path] = {
            joined_name(name): path
            for path in listed
            if path not in self.files
            for stored in self._index.get(path.name, ())
            if (role := role_of(split_expert(stored)[0]))
            for name in unfused(role.name)
        }

    def main_model(self) -> tuple[Config, Vocabulary]:
        with naming(self._folder / CONFIG):
            size = self._integer("vocab_size", None, range(1, MAX_ITEMS + 1))
            bos = self._integer("bos_token_id", 0, range(size))
            eos = self._integer("eos_token_id", 1, range(size))
        with naming(path := self._folder / TOKENIZER):
            vocabulary = to_vocabulary(read_json(path, _COPY_IT), size, bos, eos)
        with naming(self._folder / CONFIG):
            metadata, spellings = dict(self.metadata), self._translation.spellings
            if metadata["general.architecture"] == V41:
                metadata |= derived_keys(Keys(metadata, f"{V41}.", spellings), vocabulary.tokens)
            return read_config(metadata, size, spellings), vocabulary

    def tensors(self) -> dict[str, TensorInfo]:
        declarations = (declared for path in self.files for declared in self._declarations(path))
        # The collector would search these many small objects for cycles again and again.
        with COLLECTOR_PAUSED, naming(self._folder):
            tensors = with_engram_gates(assemble(declarations, self.absent))
        embedding = tensors.get(EMBEDDING)
        if embedding and self._settings.get("tie_word_embeddings") is True:
            tensors[OUTPUT] = replace(embedding, name=OUTPUT)
        return tensors

    def _declarations(self, path: Path) -> list[Declaration]:
        declarations = read_declarations(path)
        if lacking := self._index.get(path.name, set()) - {each.name for each in declarations}:
            with naming(path):
                raise ModelFileError(
                    f"this is a part of another model: it lacks tensor {min(lacking)!r:.80}, "
                    f"which {INDEX} places in it"
                )
        return declarations

    def _integer(self, name: str, default: int | None, allowed: range) -> int:
        value = self._settings.get(name)
        value = default if value is None else value
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if type(value) is not int or value not in allowed:
            raise ModelFileError(
                f"{name} is {value!r:.80}, and finback needs one integer from {allowed[0]} to "
                f"{allowed[-1]:,}"
            )
        return value


def _read_index(path: Path) -> dict[str, set[str]]:
    """Return the names of each file's tensors, as the index lists them."""
    places, files = read_json(path, _COPY_IT).get("weight_map"), defaultdict[str, set[str]](set)
    with naming(path):
        if not isinstance(places, dict) or set(map(type, places.values())) - {str}:
            raise ModelFileError("it has no weight_map from tensors to files")
        for tensor, file in places.items():
            files[file].add(tensor)
        if stray := [file for file in files if "/" in file or not file.isprintable()]:
            raise ModelFileError(f"it lists {stray[0]!r:.80}, which is no file of its own folder")
    return files


def _model_name(folder: Path) -> str:
    """Return the name of the model in a folder.

    In the hub's cache, the folder is models--OWNER--NAME/snapshots/REVISION.
    """
    folder = folder.resolve() if folder.name == ".." else folder
    cached = folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")
    return folder.parents[1].name.split("--", 2)[-1] if cached else folder.name
