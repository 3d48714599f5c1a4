"""Writing a synthetic model: on all cores, and under its final name only once it is whole."""

import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from finback.core.errors import ModelFileError, OptionError
from finback.core.files import replacing
from finback.core.progress import Progress, no_progress
from finback.core.units import format_bytes
from finback.core.user_input import expand_home
from finback.weights.gguf.header import Written, aligned, alignment_of, encode_header, read_header
from finback.weights.gguf.metadata import read_config
from finback.weights.synth.fill import fill
from finback.weights.synth.mixes import MIXES
from finback.weights.synth.presets import PRESETS, SYNTHETIC, Preset, describe
from finback.weights.synth.recipes import ROUTINGS, Recipe, recipes
from finback.weights.synth.v41 import V41_PRESETS, V41Preset, describe_v41, v41_config, v41_recipes
from finback.weights.tensors import Bytes

_TASK = "Writing weights"

_Choice = TypeVar("_Choice")


def write_synthetic(
    path: str | os.PathLike[str],
    preset: str | Preset | V41Preset,
    mix: str = "q2",
    seed: int = 0,
    progress: Progress = no_progress,
    *,
    routing: str = "even",
) -> None:
    """Write a GGUF with random weights, replacing any file at `path`. Progress counts bytes."""
    if isinstance(preset, str):
        preset = choose_preset(preset)
    formats, skew = choose("mix", mix, MIXES), choose("routing", routing, ROUTINGS)
    metadata: Mapping[str, Written]
    if isinstance(preset, V41Preset):
        metadata = describe_v41(preset)
        tensors = v41_recipes(v41_config(metadata, preset.vocab), formats, skew)
    else:
        metadata = keys = describe(preset, formats)
        tensors = recipes(read_config(keys, preset.vocab), formats, skew)
    for tensor in tensors:
        if tensor.shape[-1] % tensor.format.block_values:
            raise OptionError(
                f"The mix {mix!r} does not fit this preset: {tensor.name} has rows of "
                f"{tensor.shape[-1]} values, which are not whole {tensor.format.name} blocks."
            )
    write_recipes(path, metadata, tensors, preset.experts, seed, progress)


def choose_preset(name: str) -> Preset | V41Preset:
    presets: dict[str, Preset | V41Preset] = {**PRESETS, **V41_PRESETS}
    return choose("preset", name, presets)


def write_recipes(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Written],
    tensors: Sequence[Recipe],
    experts: int,
    seed: int,
    progress: Progress,
) -> None:
    padded = (aligned(t.nbytes, alignment_of(metadata)) for t in tensors)
    *offsets, data_bytes = itertools.accumulate(padded, initial=0)
    placed = list(zip(tensors, offsets, strict=True))
    header = encode_header(metadata, [t.declaration(offset) for t, offset in placed])

    target = expand_home(path)
    with _mapped_output(target, len(header) + data_bytes) as file:
        file[: len(header)] = np.frombuffer(header, np.uint8)
        data = file[len(header) :]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            sizes = {
                pool.submit(fill, data[offset:][: t.nbytes], t, experts, seed): t.nbytes
                for t, offset in placed
            }
            done, total = 0, sum(sizes.values())
            for future in as_completed(sizes):
                future.result()
                done += sizes[future]
                progress(_TASK, done, total)
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the whole queue


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuse to overwrite a file that is not a synthetic model.

    A real model takes hours to download, and one slip of a name would destroy it.
    """
    target = expand_home(path)
    try:
        if not (target.is_file() and target.stat().st_size):
            return
        name = read_header(target).metadata.get("general.name")
    except OSError as error:
        raise ModelFileError(f"Cannot write {target}: {error.strerror}.") from None
    except ModelFileError:
        name = None
    if not str(name).endswith(SYNTHETIC):
        raise ModelFileError(
            f"Cannot write {target}: it exists, and is not a synthetic model. "
            "Delete it, or name a new file."
        )


def choose(kind: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name not in choices:
        raise OptionError(f"There is no {kind} {name!r}. Choose from {', '.join(choices)}.")
    return choices[name]


@contextmanager
def _mapped_output(path: Path, size: int) -> Iterator[Bytes]:
    """A new file of `size` bytes that becomes `path` if the block ends well, and else vanishes.

    It is mapped because `write` calls to one file are serial, while page faults run in parallel.
    """
    try:
        if path.exists() and not path.is_file():
            raise ModelFileError(f"Cannot write {path}: it exists and is not a regular file.")
        target = Path(os.path.realpath(path))  # write through a link instead of replacing it
        # Touching a mapped page that a full disk cannot back kills the process with SIGBUS.
        free = shutil.disk_usage(target.parent).free
        if free < size:
            raise ModelFileError(
                f"Cannot write {path}: the model takes {format_bytes(size)}, "
                f"and its disk has {format_bytes(free)} free."
            )
        with replacing(target) as partial:
            mapping = np.memmap(partial, np.uint8, "w+", shape=size)
            yield np.asarray(mapping)
            mapping.flush()
    except OSError as error:
        raise ModelFileError(f"Cannot write {path}: {error.strerror}.") from None
