"""Model files that have a real header and a hole where the weights would be."""

import itertools

from finback.weights.formats import FORMATS, MXFP8, Format
from finback.weights.gguf.header import TensorDeclaration, aligned, encode_header
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES, PRESETS
from finback.weights.synth.presets import describe
from finback.weights.synth.recipes import recipes
from finback.weights.synth.v41 import V41_PRESETS, describe_v41, v41_config, v41_recipes

I8 = Format("I8", 24, 1, 1)


def listing(preset="mini", mix="q2"):
    """A preset's metadata, and its tensors as {name: (format, shape)}. Both may be edited."""
    metadata = describe(PRESETS[preset], MIXES[mix])
    config = read_config(metadata, PRESETS[preset].vocab)
    return metadata, {r.name: (r.format, r.shape) for r in recipes(config, MIXES[mix])}


def pack(tensors, alignment=32):
    """Declarations for tensors that follow one another."""
    sizes = (aligned(fmt.nbytes(shape), alignment) for fmt, shape in tensors.values())
    offsets = itertools.accumulate(sizes, initial=0)
    return [
        TensorDeclaration(name, fmt.type_id, shape, offset)
        for (name, (fmt, shape)), offset in zip(tensors.items(), offsets, strict=False)
    ]


def write_hollow(path, metadata, declarations):
    formats = {fmt.type_id: fmt for fmt in (*FORMATS, I8, MXFP8)}
    ends = [
        e.offset + formats[e.type_id].nbytes(e.shape) for e in declarations if e.type_id in formats
    ]
    with path.open("wb") as file:
        file.truncate(file.write(encode_header(metadata, declarations)) + max(ends, default=0))
    return path


def write_hollow_v41(path, preset):
    metadata = describe_v41(V41_PRESETS[preset])
    tensors = v41_recipes(v41_config(metadata, V41_PRESETS[preset].vocab), MIXES["q2"])
    sizes = (aligned(each.nbytes, metadata["general.alignment"]) for each in tensors)
    offsets = itertools.accumulate(sizes, initial=0)
    declarations = [
        each.declaration(offset) for each, offset in zip(tensors, offsets, strict=False)
    ]
    return write_hollow(path, metadata, declarations)


def write_hollow_parts(path, metadata, tensors, cuts):
    """As llama.cpp splits a file: before each of the tensors whose indices are `cuts`."""
    paths, rows, count = [], list(tensors.items()), len(cuts) + 1
    for index, (start, end) in enumerate(itertools.pairwise([0, *cuts, len(rows)])):
        keys = {"split.no": index, "split.count": count, "split.tensors.count": len(rows)}
        part = path.with_stem(f"{path.stem}-{index + 1:05}-of-{count:05}")
        own = keys if index else metadata | keys
        paths.append(write_hollow(part, own, pack(dict(rows[start:end]))))
    return paths
