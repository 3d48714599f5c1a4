"""The comparison of kernels with their references, for V4.1 and any stage of it."""

from dataclasses import replace

import pytest
import torch

from finback.core.placement import KernelChoice
from finback.core.progress import no_progress
from finback.doctor import kernel_check
from finback.doctor.kernel_check import Coverage, check_kernels
from finback.doctor.random_model import Blueprint
from finback.weights.checkpoint import open_checkpoint
from finback.weights.hub.sketch import sketch
from support.planting import QuickOps, spoil


def check(path, layers=range(5), head=True):
    blueprint = Blueprint(open_checkpoint(path), layers, head)
    return check_kernels(blueprint, "cpu", KernelChoice(), Coverage(chunk=32), no_progress)


@pytest.fixture
def quick(monkeypatch, decode_once):
    monkeypatch.setattr(kernel_check, "open_ops", QuickOps)


def first_indices(lists, *_):
    return torch.arange(lists.shape[1], dtype=lists.dtype, device="cpu").expand_as(lists)


def other_scales(_, entries, paged, step):
    paged.exponents.add_(1)


FAULTS = [
    ("hc_mixing", lambda result, *_: replace(result, pre=result.pre.flip(1))),
    ("pool", lambda pooled, *_: 1.05 * pooled),
    ("encode_kv", lambda entries, *_: entries ^ 1),
    ("encode_keys", lambda keys, *_: keys ^ 1),
    ("store_entries", other_scales),
    ("indexer_candidates", lambda lists, *_: (lists[0], first_indices(lists[1]))),
    ("indexer_topk_among", first_indices),
    ("engram_rows", lambda rows, *_: rows + 1),
    ("engram_gate", lambda hidden, *_: 1.05 * hidden),
]


def test_right_kernels_pass_and_every_op_is_compared(v41_tiny, quick):
    diagnosis = check(v41_tiny)
    assert diagnosis.fault is None
    assert {each.op for each in diagnosis.worst} > {op for op, _ in FAULTS}


@pytest.mark.long
@pytest.mark.parametrize("layers", [range(1, 3), range(3, 5), range(4, 5), range(5, 5)], ids=str)
def test_a_stage_after_a_cut_is_given_what_the_cut_carries(v41_tiny, quick, layers):
    assert check(v41_tiny, layers, head=layers.stop == 5).fault is None


@pytest.mark.long
@pytest.mark.parametrize(("op", "change"), FAULTS, ids=[op for op, _ in FAULTS])
def test_a_wrong_kernel_is_named(v41_tiny, quick, monkeypatch, op, change):
    spoil(monkeypatch, QuickOps, op, change)
    assert check(v41_tiny).fault.startswith(f"{op} differs from its reference")


def test_the_first_layer_of_each_kind_stands_for_the_rest():
    kinds = Blueprint.whole(sketch("v41-q2")).kinds()
    assert sorted(set(kinds.values())) == [0, 1, 2, 3, 14, 20, 21, 24]


@pytest.mark.gpu
def test_the_kernels_pass_on_a_gpu(v41_mini):
    blueprint, coverage = Blueprint.whole(open_checkpoint(v41_mini)), Coverage(chunk=128)
    diagnosis = check_kernels(blueprint, "cuda:0", KernelChoice(), coverage, no_progress)
    print(*diagnosis.worst, sep="\n")
    assert diagnosis.fault is None
    assert not diagnosis.wrong_graphs
