"""Who computes a routed expert, the CPU or the GPU, does not change its bits."""

from dataclasses import replace

import pytest
import torch

from finback.ops.operands import Experts, Routing
from finback.weights.formats import IQ1_M, IQ1_S, IQ2_XXS, IQ4_NL, Q2_K, Q4_K, Q6_K
from support.experts import random_experts
from support.twins import INTEGER_FORMATS, INTERPRETED, OTHER_TARGETS, Twins

MIXES = [(IQ2_XXS, Q2_K), *((format, format) for format in INTEGER_FORMATS)]
EXPERTS = 7


def compare(twins, formats, hidden_size, expert_size, sizes):
    host, used = Twins("simd"), twins.config.experts_used
    stored = random_experts(host, (formats[0], *formats), EXPERTS, shape=(hidden_size, expert_size))
    matrices = (stored.gate, stored.up, stored.down)
    there = (replace(each, data=each.data.to(twins.device)) for each in matrices)
    packed = Experts(*map(twins.kernels.pack, there), stored.limit)
    for num_tokens in sizes:
        x = host.inputs(num_tokens, hidden_size)
        x[1::3] *= 300  # which reaches the clamps
        x[2::3, :32] = 0
        x = x.half()
        chosen = host.normal(num_tokens, EXPERTS).topk(used).indices.int()
        weights = host.normal(num_tokens, used).abs() + 0.1
        routing = Routing(chosen.to(twins.device), weights.to(twins.device))
        found = twins.kernels.moe(x.to(twins.device), packed, routing)
        expected = host.kernels.moe(x.float(), stored, Routing(chosen, weights))
        assert torch.equal(found.cpu(), expected), num_tokens


def names(formats):
    return "-".join(each.name for each in formats)


@INTERPRETED
@pytest.mark.long
@pytest.mark.parametrize(
    "formats", [MIXES[0], (Q6_K, Q4_K), (IQ1_M, IQ1_S), (IQ4_NL, IQ4_NL)], ids=names
)
def test_in_the_interpreter(formats):
    """The gate's rows go round the accumulators more than once."""
    compare(Twins("cpu"), formats, 768, 256, [1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("twins", "formats"),
    [
        *(pytest.param("gpu", each, id=f"gpu-{names(each)}") for each in MIXES),
        *(pytest.param(kind, MIXES[0], id=kind) for kind in OTHER_TARGETS),
    ],
    indirect=["twins"],
)
def test_on_a_gpu(twins, formats):
    pytest.importorskip("llvmlite")
    compare(twins, formats, twins.config.hidden_size, twins.config.expert_size, [1, 6, 64])
