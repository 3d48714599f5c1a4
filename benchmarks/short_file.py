"""A file that loads as `synth flash --routing skewed` does, in 27 GiB instead of 81.

    python benchmarks/short_file.py FILE

The experts of layers 0 to 10 stand for all. That leaves the plan, the routing's skew and the bytes
that each step moves as they are, so the disk tier can be measured where the disk is small.
"""

import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from finback.core.files import replacing
from finback.weights.gguf import layout
from finback.weights.gguf.header import aligned, alignment_of, encode_header
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES, Preset
from finback.weights.synth.fill import fill
from finback.weights.synth.presets import describe
from finback.weights.synth.recipes import ROUTINGS, Recipe, recipes

STORED_LAYERS = 11  # whose experts the file has


def write_short_file(path: Path) -> None:
    preset, mix = Preset(), MIXES["q2"]
    metadata = describe(preset, mix)
    tensors = recipes(read_config(metadata, preset.vocab), mix, ROUTINGS["skewed"])

    def stored_as(name: str) -> str:
        return re.sub(r"\d+(?=\.ffn_.*_exps)", lambda n: str(int(n[0]) % STORED_LAYERS), name)

    stored = [tensor for tensor in tensors if stored_as(tensor.name) == tensor.name]
    sizes = (aligned(tensor.nbytes, alignment_of(metadata)) for tensor in stored)
    *starts, size = itertools.accumulate(sizes, initial=0)
    offsets = {tensor.name: start for tensor, start in zip(stored, starts, strict=True)}
    header = encode_header(metadata, [t.declaration(offsets[stored_as(t.name)]) for t in tensors])
    file = np.memmap(path, np.uint8, "w+", shape=len(header) + size)
    file[: len(header)], data = np.frombuffer(header, np.uint8), np.asarray(file[len(header) :])

    def write(tensor: Recipe) -> None:
        fill(data[offsets[tensor.name] :][: tensor.nbytes], tensor, preset.experts, 0)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, stored))
    file.flush()


def allow_overlaps() -> None:
    """Let this process open such a file, which finback would refuse as damaged."""
    layout.check_extents = lambda *_, **__: None


if __name__ == "__main__":
    with replacing(Path(sys.argv[1])) as partial:  # half written, it would load all the same
        write_short_file(partial)
