"""Damaged values are found by a scan, and at run time give an error and never text."""

import itertools
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import finback
from finback.ops.reference.blocks import Decoder
from finback.weights import inspection
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint
from finback.weights.formats import F32, FORMATS, GGML_FORMATS, I32, Q8_0
from finback.weights.inspection import find_faults
from finback.weights.synth import MIXES, write_synthetic
from finback.weights.tensors import Extent, TensorInfo

SOUND = 0x21  # a byte that is part of a modest number in any format
# Infinity in f16 and in bf16, and NaN in any format. IQ1_M's exponent spans three bytes.
SPECIALS = (b"\x00\x7c", b"\x80\x7f", b"\xff\xff", b"\xff\xff\xff")


def stored(path, format, shape, offset=0):
    return TensorInfo("t", format, shape, (Extent(path, offset, format.nbytes(shape)),))


@pytest.mark.parametrize("format", [f for f in FORMATS if f != I32], ids=lambda f: f.name)
def test_a_block_is_faulty_exactly_if_it_decodes_to_nan_or_infinity(format, tmp_path):
    shape = (1, 2 * format.block_values)
    damage = list(
        itertools.product(range(format.block_bytes, 2 * format.block_bytes - 1), SPECIALS)
    )
    rows = np.full((len(damage), format.nbytes(shape)), SOUND, np.uint8)
    for row, (offset, special) in zip(rows, damage, strict=True):
        row[offset : offset + len(special)] = list(special)[: len(row) - offset]
    rows.tofile(path := tmp_path / "rows")
    tensors = [stored(path, format, shape, index * rows.shape[1]) for index in range(len(rows))]
    faulty = {fault.tensor for fault in find_faults(tensors, experts=1)}
    decoded = Decoder(torch.device("cpu")).decode(format, torch.from_numpy(rows))
    assert faulty
    assert [tensor not in faulty for tensor in tensors] == decoded.isfinite().all(1).tolist()


def test_faults_are_placed_and_every_byte_is_read_in_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SLAB_BYTES", 200)
    blocks = np.full((3, 3, 7, 2, Q8_0.block_bytes), SOUND, np.uint8)
    blocks[0, 2, 6, 1, 1] = 0x7C
    blocks[1, 1] = 0
    blocks.tofile(path := tmp_path / "experts")
    tensors = [stored(path, Q8_0, (3, 7, 64), index * blocks[0].size) for index in range(3)]
    steps = []
    faults = find_faults(tensors, 3, lambda task, done, total: steps.append((done, total)))
    assert [fault.cause for fault in faults] == [
        "has a NaN or infinite Q8_0 scale in expert 2, row 6",
        "is all zeros in expert 1, row 0 and on, as in an unfinished download",
    ]
    assert steps[-1] == (blocks.size, blocks.size)
    assert steps[0][0] < 300


@pytest.mark.parametrize("expert", [-1, 16])
def test_an_expert_id_out_of_range_is_a_fault(tmp_path, expert):
    np.array([[0, 15], [3, 4], [5, expert]], "<i4").tofile(path := tmp_path / "table")
    assert not list(find_faults([stored(path, I32, (2, 2))], 16))
    (fault,) = find_faults([stored(path, I32, (3, 2))], 16)
    assert fault.cause == f"sends token 2 to expert {expert}, outside 0 to 15"


@contextmanager
def damaged(tensor):
    """The last block of each matrix, or all of an embedding, becomes NaN for a while."""
    data = np.memmap(tensor.path, np.uint8, "r+", tensor.offset, tensor.nbytes)
    part = data
    if not tensor.name.startswith("token_embd"):
        matrices = tensor.shape[0] if len(tensor.shape) == 3 else 1
        part = data.reshape(matrices, -1)[:, -tensor.format.block_bytes :]
    sound = part.copy()
    part[...] = 0xFF
    yield
    part[...] = sound


def gives_text(path, tokens, backend="reference"):
    try:
        with finback.load(path, devices=["cpu"], backend=backend, ctx=256) as model:
            list(model.submit(range(8, 8 + tokens), max_tokens=1, ignore_eos=True))
    except finback.FinbackError as error:
        if "NaN or infinite" not in str(error):
            raise
        return False
    return True


def test_nan_that_would_only_change_a_choice_stops_the_load(tmp_path):
    tensors = open_checkpoint(path := shutil.copy(DEMO_PATH, tmp_path)).tensors
    choosers = [name for name in tensors if "indexer" in name or "exp_probs_b" in name]
    assert gives_text(path, 2)
    for name in {name.split(".", 2)[2]: name for name in choosers}.values():
        with damaged(tensors[name]):
            assert not gives_text(path, 2), name


@pytest.mark.long
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_nan_in_any_kind_of_tensor_gives_an_error(tmp_path, backend):
    tensors = open_checkpoint(path := shutil.copy(DEMO_PATH, tmp_path)).tensors
    kinds = {name.split(".", 2)[-1] if name.startswith("blk") else name: name for name in tensors}
    unnoticed = []
    for name in kinds.values():
        if tensors[name].format != I32:
            with damaged(tensors[name]):
                unnoticed += [name] * gives_text(path, 130, backend)  # so every layer compresses
    assert not unnoticed


@pytest.mark.long
def test_a_nan_scale_in_any_format_gives_an_error(tmp_path):
    untried = set(GGML_FORMATS) - {I32, F32}
    for mix in sorted(MIXES, reverse=True):
        if not untried:
            break
        write_synthetic(path := tmp_path / f"{mix}.gguf", "mini", mix)
        for name, tensor in open_checkpoint(path).tensors.items():
            if tensor.format in untried and "compressor" not in name and "indexer" not in name:
                untried.remove(tensor.format)
                with damaged(tensor):
                    assert not gives_text(path, 1), f"{name} as {tensor.format.name}"
    assert not untried
