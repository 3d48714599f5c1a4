"""Reading assembled tensors: the right bytes, from any start and on any thread."""

import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

from finback.core.errors import ModelFileError
from finback.stage.offload.pinning import READ_ONLY, PinnedMemory
from finback.weights import tensors
from finback.weights.containers import open_layout
from finback.weights.convert import decoding
from finback.weights.convert.decoding import decodable
from finback.weights.formats import F32, FP8, GGML_FORMATS, MXFP4
from finback.weights.safetensors.assembly import assemble
from finback.weights.safetensors.header import read_declarations
from finback.weights.tensors import TensorReader
from support.gguf_files import pack, write_hollow
from support.layouts import random_fp4, random_fp8, write_official, write_safetensors

ours = {fmt.type_id for fmt in GGML_FORMATS}
OTHER_TYPES = [kind for kind in gguf.GGMLQuantizationType if kind not in ours and decodable(kind)]


@pytest.fixture
def reader():
    with TensorReader() as reader:
        yield reader


def matrix(folder, codes, scales):
    path = folder / "one.safetensors"
    write_safetensors(path, {"head.weight": codes, "head.scale": ("F8_E8M0", scales)})
    return assemble(read_declarations(path), {})["output.weight"]


def test_fp4_becomes_mxfp4_exactly(reader, tmp_path):
    values, codes, scales = random_fp4(np.random.default_rng(0), (5, 96))
    tensor = matrix(tmp_path, ("I8", codes), scales)
    assert (tensor.format, tensor.shape, tensor.in_place) == (MXFP4, (5, 96), False)
    decoded = gguf.quants.dequantize(reader.read(tensor), gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(decoded, values.ravel())


def test_fp8_keeps_each_tiles_scale_whatever_its_exponent(reader, tmp_path):
    _, codes, _ = random_fp8(np.random.default_rng(0), (300, 256))  # the last tiles are short
    exponents = np.array([[0, 1], [127, 130], [254, 255]], np.uint8)
    tensor = matrix(tmp_path, ("F8_E4M3", codes), exponents)
    blocks = reader.read(tensor).reshape(300, 2, FP8.block_bytes)
    assert np.array_equal(blocks[..., 4:].reshape(300, 256), codes)
    scales = torch.from_numpy(exponents).view(torch.float8_e8m0fnu).float().numpy()
    assert np.array_equal(blocks.view("<f4")[..., 0], scales.repeat(128, 0)[:300], equal_nan=True)


def stored_and_loaded(folder, reader, kind):
    """The values of random blocks, and of what finback makes of them, with its format's name."""
    stored, shape = decodable(kind), (64, 512)
    blocks = np.random.default_rng(0).integers(0, 256, stored.nbytes(shape), np.uint8)
    blocks[: stored.block_bytes] = 0
    path = write_hollow(folder / "one.gguf", {}, pack({"one": (stored, shape)}))
    path.write_bytes(path.read_bytes() + blocks.tobytes())
    tensor = open_layout(path).tensors()["one"]
    made = gguf.GGMLQuantizationType[tensor.format.name]
    with np.errstate(all="ignore"):
        found = gguf.quants.dequantize(reader.read(tensor), made)
        return gguf.quants.dequantize(blocks, kind), found, made.name


@pytest.mark.parametrize("kind", OTHER_TYPES, ids=lambda kind: kind.name)
def test_every_other_type_that_gguf_decodes_is_read_exactly(reader, tmp_path, kind):
    wanted, found, _ = stored_and_loaded(tmp_path, reader, kind)
    assert np.array_equal(found, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "made", "error"),
    [
        *((kind, "Q8_0", 0) for kind in ("Q4_0", "Q5_0", "TQ1_0", "TQ2_0")),
        ("NVFP4", "F16", 0),
        ("IQ4_XS", "Q8_0", 2**-11),
        *((kind, "F16", 2**-11) for kind in ("Q4_1", "Q5_1")),
    ],
)
def test_a_large_tensor_is_never_quantised_anew(reader, tmp_path, monkeypatch, kind, made, error):
    monkeypatch.setattr(decoding, "MAX_F32_VALUES", 0)
    wanted, found, name = stored_and_loaded(tmp_path, reader, gguf.GGMLQuantizationType[kind])
    assert name == made
    assert not np.isfinite(found[~np.isfinite(wanted)]).any()
    usual = abs(wanted) < 60_000  # random bits give scales of every size
    assert usual.mean() > 0.5
    np.testing.assert_allclose(found[usual], wanted[usual], rtol=error, atol=error * 2**-14)


def test_a_second_scale_beside_a_matrix_is_not_ignored(tmp_path):
    names = {"blk.0.attn_kv.weight": (F32, (8, 64)), "blk.0.attn_kv.scale": (F32, (1,))}
    with pytest.raises(ModelFileError, match=r"one\.gguf: tensor 'blk\.0\.attn_kv\.scale'.*NVFP4"):
        open_layout(write_hollow(tmp_path / "one.gguf", {}, pack(names))).tensors()


def test_any_range_is_a_slice_of_the_whole(small, reader, tmp_path, monkeypatch):
    listed = open_layout(write_official(tmp_path, small)).tensors()
    layer = [tensor for name, tensor in listed.items() if name.startswith("blk.2.")]
    wholes = {tensor.name: reader.read(tensor) for tensor in layer}
    monkeypatch.setattr(tensors, "_CONVERTED_BYTES", 5000)
    random = np.random.default_rng(0)
    jobs = [(t, *sorted(random.integers(0, t.nbytes + 1, 2).tolist())) for t in layer * 6]

    def matches(tensor, start, end):
        out = np.zeros(end - start + 1, np.uint8)[1:]  # aligned to nothing
        reader.read_into(out, tensor, start)
        return np.array_equal(out, wholes[tensor.name][start:end])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(matches, *zip(*jobs, strict=True)))


def test_a_held_file_may_be_replaced_but_not_cut_short(reader, tmp_path):
    _, codes, scales = random_fp4(np.random.default_rng(0), (4, 64))
    tensor = matrix(tmp_path, ("I8", codes), scales)
    with TensorReader() as other:
        before = other.read(tensor)
    reader.hold([tensor])
    moved = tensor.path.rename(tmp_path / "moved")
    assert np.array_equal(reader.read(tensor), before)
    os.truncate(moved, moved.stat().st_size - 1)
    with pytest.raises(ModelFileError, match=r"one\.safetensors: the file was cut short"):
        reader.read(tensor)


@pytest.mark.parametrize("pins_files", [True, False])
def test_pinning_copies_what_is_assembled(small, reader, tmp_path, monkeypatch, pins_files):
    """The driver is stood in for, and either pins a file's pages or refuses to."""
    monkeypatch.setattr(
        PinnedMemory, "_register", lambda self, region, flags: pins_files or flags != READ_ONLY
    )
    listed = open_layout(write_official(tmp_path, small)).tensors()
    both = [listed["token_embd.weight"], listed["blk.0.ffn_up_exps.weight"]]
    memory = PinnedMemory(torch.device("cpu"), copies=True)
    for tensor, data in zip(both, memory.pin(both), strict=True):
        assert np.array_equal(data.numpy(), reader.read(tensor))
    assert memory.copied_bytes == (0 if pins_files else both[0].nbytes)
