"""A small V4.1 in llama.cpp's layout and in DeepSeek's."""

import itertools

import numpy as np

from finback.weights.formats import BF16, F32, FP8_ROW, MXFP8
from finback.weights.gguf.header import encode_header, read_header
from finback.weights.gguf.v41_antirez import translate_keys
from finback.weights.synth import MIXES
from finback.weights.synth.v41 import v41_recipes
from finback.weights.tensors import TensorReader
from support.gguf_files import pack
from support.layouts import random_weights

TABLE = "per_layer_token_embd.weight"


def llama_cpp_keys(checkpoint):
    """The keys of a checkpoint in antirez's layout, as llama.cpp writes them."""
    metadata = read_header(checkpoint.files[0]).metadata
    keys, _ = translate_keys(metadata)
    for name in ("deepseek41.ple.layer_multipliers", "deepseek41.ple.head_vocab_sizes"):
        keys[name] = np.array(keys[name], np.uint64)
    return keys | {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}


def llama_cpp_tensors(checkpoint, table_format=MXFP8):
    """{name: (format, shape, bytes)} of any V4.1, with its tables joined, exactly, at the end."""
    layers = range(checkpoint.config.layers)
    with TensorReader() as reader:
        weights = checkpoint.require(layers, embedding=True, head=True)
        tensors = {each.name: (each.format, each.shape, reader.read(each)) for each in weights}
        rows = np.concatenate([reader.read(table) for table in checkpoint.require_tables(layers)])
    rows = rows.reshape(-1, FP8_ROW.block_bytes)
    codes, exponents = rows[:, :256].reshape(-1, 8, 32), rows[:, 256:, None]
    if table_format == MXFP8:
        data = np.concatenate([exponents, codes], axis=2)
    else:
        assert table_format == BF16
        exponent, fraction = codes >> 3 & 15, codes & 7
        sizes = np.ldexp(8.0 * (exponent > 0) + fraction, np.maximum(exponent, 1).astype(int) - 10)
        values = np.ldexp(np.where(codes < 128, sizes, -sizes), exponents.astype(int) - 127)
        data = (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    return tensors | {TABLE: (table_format, (len(rows), 256), data)}


def in_f32(values):
    """`llama_cpp_tensors` for a model's values by their names in antirez's layout."""
    values = dict(values)
    for name in [name for name in values if "engram_q_norm" in name]:
        gate = values.pop(name) * values.pop(name.replace("q_norm", "k_norm"))
        values[name.replace("q_norm", "gate")] = gate
    values[TABLE] = np.concatenate([values.pop(name) for name in [*values] if "m_embd" in name])
    return {name: (F32, each.shape, each.astype("<f4")) for name, each in values.items()}


def write_tensors(path, keys, tensors):
    entries = pack({name: (format, shape) for name, (format, shape, _) in tensors.items()})
    with path.open("wb") as file:
        start = file.write(encode_header(keys, entries))
        for entry, (_, _, data) in zip(entries, tensors.values(), strict=True):
            file.seek(start + entry.offset)
            file.write(data.tobytes())
    return path


def write_parts(folder, keys, tensors):
    """As unsloth splits a model: the keys alone, the weights in two parts, and the table alone."""
    rows, paths = list(tensors.items()), []
    folder.mkdir(exist_ok=True)
    for index, (start, end) in enumerate(itertools.pairwise([0, 0, 99, len(rows) - 1, len(rows)])):
        split = {"split.no": index, "split.count": 4, "split.tensors.count": len(rows)}
        path = folder / f"model-{index + 1:05}-of-00004.gguf"
        paths.append(write_tensors(path, split if index else keys | split, dict(rows[start:end])))
    return paths


def random_v41(checkpoint):
    """A `layouts.Model` with the keys and shapes of a checkpoint in antirez's layout."""
    metadata = dict(read_header(checkpoint.files[0]).metadata)
    markers = [
        index < 8 or "｜" in token for index, token in enumerate(checkpoint.vocabulary.tokens)
    ]
    metadata["tokenizer.ggml.token_type"] = [3 if is_marker else 1 for is_marker in markers]
    listed = v41_recipes(checkpoint.config, MIXES["q2"])
    return random_weights(metadata, checkpoint.config, listed, tile=32)
