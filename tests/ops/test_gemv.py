"""Batch invariance of the products that small steps use: dense, shared and routed float experts."""

from dataclasses import replace

import pytest
import torch

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.progress import no_progress
from finback.ops.operands import Routing
from finback.ops.triton import tuning
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.weights.formats import F16, Q4_K, Q8_0
from support import experts
from support.marks import long
from support.twins import FLASH, INTERPRETED, Twins, cases, error

STEP_SIZES = (6, 9, 32, BATCH_INVARIANT_TOKENS)
FLASH_MATRICES = {
    "wq_a_wkv": (Q8_0, 1, 1536, 4096),
    "compressors": (F16, 1, 2624, 4096),
    "wq_b": (Q8_0, 1, 32768, 1024),
    "wo_a": (Q8_0, 8, 1024, 4096),
    "wo_b": (Q8_0, 1, 4096, 8192),
    "router": (F16, 1, 256, 4096),
    "head": (Q4_K, 1, FLASH.vocab, 4096),
}


def assert_invariant(twins, run, sizes=STEP_SIZES):
    """Checks that a step's first and last tokens get the bits that they get alone.

    `run` takes a slice of the tokens, and returns their outputs.
    """
    if twins.device.type == "cuda":
        with twins.kernels.compiling(no_progress):
            for size in (1, *sizes):
                run(slice(size))
    for size in sizes:
        together = run(slice(size))
        for token in (0, size - 1):
            assert torch.equal(together[token], run(slice(token, token + 1))[0]), (size, token)


def loud_inputs(twins, width):
    """Returns inputs that take turns: RMS 100 with an outlier 100 times the rest, and RMS 1,000."""
    x = 100 * twins.normal(BATCH_INVARIANT_TOKENS, width)
    x.scatter_(1, twins.integers(width, len(x), 1).long(), 1e4)
    x[1::2] = 1000 * twins.normal(len(x) // 2, width)
    return x.half()


def stored_and_packed(twins, format, count):
    stored = experts.random_experts(twins, [format] * 3, count, gain=1.0)
    return stored, experts.packed(twins, stored)


@pytest.mark.parametrize(("twins", "name"), cases([], FLASH_MATRICES), indirect=["twins"])
def test_flashs_matrices_are_batch_invariant(twins, name):
    matrix = twins.matrix(*FLASH_MATRICES[name])
    packed, x = twins.kernels.pack(matrix), loud_inputs(twins, matrix.shape[0] * matrix.shape[2])
    assert_invariant(twins, lambda tokens: twins.kernels.linear(x[tokens], packed))
    assert error(twins.kernels.linear(x, packed), twins.reference.linear(x.float(), matrix)) < 2e-3


@INTERPRETED
@pytest.mark.parametrize("mmas_agree", [long(False), True])
def test_both_kernels_add_in_the_same_order(monkeypatch, mmas_agree):
    """With one input in each tile, no MMA rounds, so only our own additions set the bits."""
    monkeypatch.setattr(tuning, "WAVE_WARPS", 8)  # so that even this matrix has too many bands
    twins = Twins("cpu")
    target = replace(Target.of(twins.device), mmas_agree=mmas_agree)
    ops, matrix = TritonOps(twins.config, twins.device, target), twins.matrix(F16, 1, 24, 1536)
    packed, x = ops.pack(matrix), loud_inputs(twins, 1536)
    x *= torch.arange(1536, device=twins.device) % 128 == 37
    assert_invariant(twins, lambda tokens: ops.linear(x[tokens], packed))
    assert error(ops.linear(x[:9], packed), twins.reference.linear(x[:9].float(), matrix)) < 1e-5


@pytest.mark.parametrize(("twins", "sizes"), cases([(9,)], [STEP_SIZES]), indirect=["twins"])
def test_the_shared_expert_is_batch_invariant(twins, sizes):
    stored, packed = stored_and_packed(twins, F16 if twins.device.type == "cpu" else Q8_0, 1)
    x = twins.inputs(sizes[-1], twins.config.hidden_size)
    assert_invariant(twins, lambda tokens: twins.kernels.moe(x[tokens], packed, None), sizes)
    expected = twins.reference.moe(x.float(), stored, None)
    assert error(twins.kernels.moe(x, packed, None), expected) < 5e-3


@pytest.mark.long
@pytest.mark.parametrize(("twins", "sizes"), cases([(14,)], [STEP_SIZES]), indirect=["twins"])
def test_float_experts_are_batch_invariant(twins, sizes):
    """The experts are so few that each has more jobs than a block holds."""
    used = twins.config.experts_used
    _, packed = stored_and_packed(twins, F16, used + 1)
    x, weights = twins.inputs(sizes[-1], twins.config.hidden_size), twins.normal(sizes[-1], used)
    chosen = twins.normal(sizes[-1], used + 1).topk(used).indices.int()

    def run(tokens):
        routing = Routing(chosen[tokens].clone(), weights[tokens].clone())
        return twins.kernels.moe(x[tokens], packed, routing)

    assert_invariant(twins, run, sizes)
