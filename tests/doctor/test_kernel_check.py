"""The comparison of kernels with their references passes right ones, and names a wrong one."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from finback.core.placement import KernelChoice, Shard
from finback.core.progress import no_progress
from finback.doctor import kernel_check, random_model
from finback.doctor.kernel_check import Coverage, check_kernels
from finback.doctor.random_model import Blueprint, RandomWeights
from finback.ops.reference.blocks import Decoder
from finback.ops.triton import transfers, tuning
from finback.ops.triton.backend import TritonOps
from finback.stage.runner.cuda_graphs import graph_sizes
from finback.stage.runner.footprint import prompt_graph_sizes
from finback.weights.checkpoint import open_checkpoint
from finback.weights.hub.sketch import sketch
from support import interpreter
from support.gguf_files import listing, pack, write_hollow
from support.planting import QuickOps, quick_to_interpret, spoil
from support.twins import FLASH, INTERPRETED, MATRIX_FORMATS


def check(path):
    blueprint = Blueprint.whole(open_checkpoint(path))
    return check_kernels(blueprint, "cpu", KernelChoice(), Coverage(chunk=128), no_progress)


@pytest.fixture
def quick(monkeypatch, decode_once):
    monkeypatch.setattr(kernel_check, "open_ops", QuickOps)


def last_row(values, change):
    """Returns a copy of a tensor with a fault in one row, as at the edge of a block."""
    values = values.clone()
    values[-1] = change(values[-1])
    return values


def louder(values, *_):
    return last_row(values, lambda row: 1.05 * row)


def with_a_nan(values, *_):
    return last_row(values, lambda row: torch.where(row == row.max(), torch.nan, row))


def other_entries(indices, queries, weights, cos_sin, keys, step):
    first = torch.arange(indices.shape[1], dtype=indices.dtype, device="cpu")
    return last_row(indices, lambda _: first)


def other_exponents(_, values, gates, compressor, cos_sin, paged, step):
    position, slot = step.places[step.places[:, 0].remainder(paged.ratio).argmax(), :2].tolist()
    paged.exponents[step.page_table[slot, position // 128], position % 128 // paged.ratio] += 1


def unstored(_, recents, step):
    position, slot = step.places[-1, :2].tolist()
    recents[-1].ring[slot, position % recents[-1].ring.shape[1], 5] = 0


FAULTS = [
    ("hc_pre", lambda result, *_: (louder(result[0]), result[1])),
    ("hc_mixing", lambda result, *_: replace(result, mixing=result.mixing.flip(2))),
    ("hc_post", louder),
    ("linear", louder),
    ("linear", with_a_nan),
    ("rms_norm", louder),
    ("window_kv", lambda entries, *_: entries * 1.01),
    ("window_kv", lambda entries, *_: last_row(entries, torch.neg)),
    ("compress_kv", other_exponents),
    ("compress_keys", other_exponents),
    ("indexer_topk", other_entries),
    ("indexer_topk", lambda indices, *_: last_row(indices, lambda row: row + 2**20 * (row > 12))),
    ("attend", louder),
    ("store_window", unstored),
    ("route", lambda routing, *_: replace(routing, experts=(routing.experts + 1) % 8)),
    ("route", lambda routing, *_: replace(routing, experts=last_row(routing.experts, torch.neg))),
    ("route", lambda routing, *_: replace(routing, weights=louder(routing.weights))),
    ("moe", louder),
    ("sample", lambda tokens, *_: tokens + 1),
]


def test_right_kernels_pass_and_every_op_is_compared(tiny, quick):
    diagnosis = check(tiny)
    assert diagnosis.fault is None
    compared = {each.op.split(" (")[0].split()[-1] for each in diagnosis.worst}
    assert compared == {op for op, _ in FAULTS}


@pytest.mark.parametrize(("op", "change"), FAULTS, ids=[op for op, _ in FAULTS])
def test_a_wrong_kernel_is_named(tiny, quick, monkeypatch, op, change):
    spoil(monkeypatch, QuickOps, op, change)
    assert op in check(tiny).fault.partition(" differs from its reference")[0]


@pytest.mark.long
def test_a_kernel_that_is_wrong_in_one_size_of_step_is_found(tiny, quick, monkeypatch):
    spoil(monkeypatch, QuickOps, "attend", lambda out, *_: louder(out) if len(out) == 1 else out)
    assert "attend differs from its reference by 0.05 in a step of 1 " in check(tiny).fault


def test_a_rank_of_a_tensor_split_is_checked_at_its_own_shapes(quick, monkeypatch):
    blueprint = Blueprint(open_checkpoint("demo"), range(1), shard=Shard(0, 2))
    operands = (blueprint, "cpu", KernelChoice(), Coverage(chunk=4, depth=1), no_progress)
    assert check_kernels(*operands).fault is None
    spoil(monkeypatch, QuickOps, "sum_parts", louder)
    assert check_kernels(*operands).fault.startswith("sum_parts differs")


@pytest.mark.parametrize("chunk", [1, 8, 64, 100, 1024, 2000, 8192])
def test_a_check_has_every_graph_of_its_load(chunk):
    ops = TritonOps(FLASH, torch.device("cpu"))
    largest = kernel_check._step_sizes(ops, chunk)[-1]
    assert largest <= min(chunk, 3000)
    assert graph_sizes(largest) == graph_sizes(chunk)
    assert prompt_graph_sizes(largest) == prompt_graph_sizes(chunk)


def test_a_kernel_that_does_not_compile_is_a_fault(tiny, quick, monkeypatch):
    def fail(*_):
        raise ValueError("at 3:4:\n    tl.dot(a, b)\nno such layout")

    spoil(monkeypatch, QuickOps, "linear", fail)
    assert check(tiny).fault == "a kernel failed with ValueError: no such layout"


@pytest.mark.parametrize(
    ("model", "layers"), [("q2", [0, 2, 3]), ("q2-q4", [0, 2, 3, 37]), ("official", [0, 2, 3])]
)
def test_the_first_layer_of_each_kind_stands_for_the_rest(model, layers):
    assert sorted(set(Blueprint.whole(sketch(model)).kinds().values())) == layers


@pytest.mark.parametrize("format", MATRIX_FORMATS, ids=lambda format: format.name)
def test_random_weights_of_any_format_keep_the_size_of_their_input(tiny, format):
    checkpoint, cpu = open_checkpoint(tiny), torch.device("cpu")
    ops = QuickOps(checkpoint.config, cpu)
    weights = RandomWeights(Blueprint.whole(checkpoint), ops, keep_stored=False)
    tensor = replace(checkpoint.tensors["blk.0.attn_output_a.weight"], format=format)
    values = Decoder(cpu).decode(format, weights._read(tensor).view(tensor.shape[0], -1))
    assert values.square().sum(1).mean() == pytest.approx(1, rel=0.2)


@INTERPRETED
@pytest.mark.long
def test_the_real_kernels_pass_with_offloaded_experts(tiny, monkeypatch):
    interpreter.repair(monkeypatch)
    monkeypatch.setattr(transfers, "FETCH_PROGRAMS", 1)
    monkeypatch.setattr(tuning, "MAX_SPLITS", 1)  # the interpreter is slow with several warps
    monkeypatch.setattr(random_model, "DISTINCT_EXPERTS", 2)
    plain = quick_to_interpret(open_checkpoint(tiny))
    blueprint = Blueprint(plain, range(1), head=False, offloaded=True)
    diagnosis = check_kernels(
        blueprint, "cpu", KernelChoice(), Coverage(chunk=1, depth=1), no_progress
    )
    assert diagnosis.fault is None
    assert 0 < max(each.error / each.limit for each in diagnosis.worst if each.limit) < 0.5


@pytest.mark.compile
def test_a_check_has_exactly_the_kernels_of_its_load(tmp_path):
    metadata, tensors = listing("slice", "q2")
    path = write_hollow(tmp_path / "hollow.gguf", metadata, pack(tensors))
    done = subprocess.run(
        [sys.executable, "-m", "support.kernels_launched", path],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert re.fullmatch(r"\d{2,} kernels\n", done.stdout), done.stdout + done.stderr
