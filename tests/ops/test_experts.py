"""Routed experts with integer weights, against the reference with the same int8 inputs."""

import math
from dataclasses import replace

import pytest
import torch

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.progress import no_progress
from finback.ops.operands import PADDING_END, Routing
from finback.ops.reference import experts as reference
from finback.ops.reference.blocks import Decoder
from finback.ops.triton.experts import MAX_INT8_JOBS, PROMPT_BLOCK_JOBS
from finback.ops.triton.routing import divide_by_jobs
from finback.weights.formats import IQ1_M, IQ1_S, IQ2_XS, IQ2_XXS, IQ3_S, MXFP4, Q2_K, Q4_K, Q8_0
from support.experts import packed, random_experts, random_routing
from support.twins import INTEGER_FORMATS, cases, error, with_tokens

Q2 = (IQ2_XXS, IQ2_XXS, Q2_K)
# The same arithmetic differs by about 1e-7, until that moves one of the SwiGLU's codes by a step.
INT8_INPUTS, TYPICAL_INT8_INPUTS = 1e-2, 1e-5
TYPICAL_BF16_OUTPUTS = 3e-4  # a few values then round the other way
F16_INPUTS = 6e-3  # the weights and the SwiGLU are rounded to f16, and the outputs to bf16


def check(twins, x, experts, routing):
    if twins.device.type == "cuda":
        with twins.kernels.compiling(no_progress):
            twins.kernels.moe(x, packed(twins, experts), routing)
    found = twins.kernels.moe(x, packed(twins, experts), routing).flatten(0, 1)
    sparse = routing.experts.numel() <= MAX_INT8_JOBS * experts.gate.shape[0]
    chosen, small = routing.experts.flatten().long(), len(x) <= BATCH_INVARIANT_TOKENS
    has_gemm = twins.kernels.launch.target.hopper_kernels and not small
    rare = chosen.bincount()[chosen] <= (PROMPT_BLOCK_JOBS if has_gemm else len(chosen))
    on_int8 = rare & (small or sparse)
    for int8 in set(on_int8.tolist()):
        expected = reference.moe(Decoder(twins.device), x.float(), experts, routing, int8=int8)
        ours, expected = found[on_int8 == int8], expected.flatten(0, 1)[on_int8 == int8]
        assert error(ours, expected) < (INT8_INPUTS if int8 else F16_INPUTS)
        if int8:
            errors = (ours - expected.to(ours.dtype)).float().norm(dim=1) / expected.norm(dim=1)
            assert errors.median() < (TYPICAL_BF16_OUTPUTS if has_gemm else TYPICAL_INT8_INPUTS)


@pytest.mark.long
@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize(
    ("twins", "num_tokens"),
    [*cases([1], []), *(pytest.param("gpu", each, marks=pytest.mark.gpu) for each in (5, 100))],
    indirect=["twins"],
)
def test_every_format(twins, num_tokens, format):
    on_gpu = twins.device.type == "cuda"
    count, shape = (32, (1024, 768)) if on_gpu else (1, (256, 256))
    experts = random_experts(twins, [format] * 3, count, shape=shape)
    routing = random_routing(twins, num_tokens, count, None if on_gpu else 1)
    check(twins, twins.inputs(num_tokens, shape[0]), experts, routing)


@with_tokens([2], [1, 33, 200, 700, 6000])
def test_the_q2_mix(twins, num_tokens):
    """On a GPU the steps fill blocks to every width, and the busiest experts need several."""
    on_gpu = twins.device.type == "cuda"
    count, shape = (256, None) if on_gpu else (1, (256, 256))
    experts = random_experts(twins, Q2, count, shape=shape)
    routing = random_routing(twins, num_tokens, count, None if on_gpu else 1)
    check(twins, twins.inputs(num_tokens, experts.gate.shape[2]), experts, routing)


@pytest.mark.parametrize(
    "formats",
    [(IQ3_S, IQ2_XS, MXFP4), (Q4_K, Q8_0, Q4_K), (IQ1_M, IQ2_XXS, IQ1_S)],
    ids=["two-tables", "no-table", "IQ1"],
)
@pytest.mark.parametrize(("twins", "num_tokens"), [("gpu", 7), ("gpu", 600)], indirect=["twins"])
@pytest.mark.gpu
def test_mixed_formats(twins, num_tokens, formats):
    experts = random_experts(twins, formats, 24, shape=(1024, 768))
    check(twins, twins.inputs(num_tokens, 1024), experts, random_routing(twins, num_tokens, 24))


@pytest.mark.parametrize("kind", ["rms-1000", "outliers"])
@with_tokens([1], [33, 700])
def test_large_inputs(twins, num_tokens, kind):
    on_gpu = twins.device.type == "cuda"
    formats, count, shape = (Q2, 256, None) if on_gpu else ([Q8_0] * 3, 2, (640, 128))
    experts = random_experts(twins, formats, count, shape=shape, gain=0.3)
    x = twins.normal(num_tokens, experts.gate.shape[2])
    if kind == "outliers":
        x[:, 77] = 100
    else:
        x, experts = 1000 * x, replace(experts, limit=100.0)  # so that not every value is clamped
    check(twins, x.half(), experts, random_routing(twins, num_tokens, count))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@with_tokens([3], [33, 700])
def test_an_input_that_is_not_finite_spoils_only_its_own_token(twins, num_tokens):
    on_gpu = twins.device.type == "cuda"
    formats, count, shape = (Q2, 256, None) if on_gpu else ([Q8_0] * 3, 1, (128, 128))
    experts = packed(twins, random_experts(twins, formats, count, shape=shape))
    x = twins.inputs(num_tokens, experts.gate.shape[2])
    x[0, 5], x[1] = math.nan, 0
    found = twins.kernels.moe(x, experts, random_routing(twins, num_tokens, count, min(count, 6)))
    assert found[0].isnan().all()
    assert (found[1] == 0).all()
    assert found[2:].isfinite().all()


@pytest.mark.long
@with_tokens([5], [6, 9, 32, 64])
def test_a_token_has_the_bits_that_it_has_alone(twins, num_tokens):
    on_gpu = twins.device.type == "cuda"
    formats, count, shape = (Q2, 256, None) if on_gpu else ([Q8_0] * 3, 3, (896, 128))
    experts = packed(twins, random_experts(twins, formats, count, shape=shape))
    x, routing = (
        twins.inputs(num_tokens, experts.gate.shape[2]),
        random_routing(twins, num_tokens, count),
    )
    together = twins.kernels.moe(x, experts, routing)
    for token in range(num_tokens) if on_gpu else (0, num_tokens - 1):
        own = [each[token : token + 1].clone() for each in (x, routing.experts, routing.weights)]
        assert torch.equal(
            twins.kernels.moe(own[0], experts, Routing(*own[1:]))[0], together[token]
        )


def test_the_reference_rounds_each_unit_by_its_own_largest_value():
    x = torch.zeros(1, 64, device="cpu")
    x[0, [0, 1, 2, 3, 32, 33]] = torch.tensor([-127, 0.5, 1.5, 2.4, 254, 3.0], device="cpu")
    assert reference.round_to_int8(x)[0, [0, 1, 2, 3, 32, 33]].tolist() == [-127, 0, 2, 2, 254, 4]


@pytest.mark.parametrize(("twins", "most"), cases([2], [2]), indirect=["twins"])
def test_experts_are_divided_by_their_jobs_without_the_padding(twins, most):
    experts, step = random_experts(twins, [Q8_0] * 3, 4, shape=(128, 128)), twins.step([(0, 4)])
    step.places[3, 3] = PADDING_END
    chosen = torch.tensor([[0, 1], [0, 1], [0, 3], [1, 3]], dtype=torch.int32, device=twins.device)
    routing = Routing(chosen, chosen.float(), step.places)
    tables = divide_by_jobs(twins.kernels.launch, experts, routing, most)
    assert [each.slots.tolist() for each in tables] == [[-1, 1, 2, 3, -1], [0, -1, -1, -1, -1]]
    cached = replace(experts, slots=chosen.new_tensor([9, -1, 7, 8, -1]))
    tables = divide_by_jobs(twins.kernels.launch, cached, replace(routing, places=None), most)
    assert [each.slots.tolist() for each in tables] == [[-1, -1, 7, 8, -1], [9, -1, -1, -1, -1]]
