"""GEMM, GEMV and MoE kernels against the reference, and its dequantisation against `gguf`."""

import math

import gguf
import pytest
import torch

from finback.ops.operands import Matrix, Router, Routing
from finback.ops.reference.blocks import Decoder
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.matrices import Matrices
from finback.ops.triton.selftest import run_selftest
from finback.weights.formats import (
    BF16,
    F16,
    FP8,
    FP8_32,
    IQ1_M,
    IQ2_XXS,
    IQ3_S,
    MXFP4,
    Q2_K,
    Q8_0,
)
from support.experts import packed, random_experts, random_routing
from support.twins import (
    COMMON_FORMATS,
    FLASH,
    MATRIX_FORMATS,
    RANDOM_BLOCKS,
    RARER_FORMATS,
    Twins,
    cases,
    error,
    with_tokens,
)

F16_WEIGHTS = 1.5e-3  # unpacked weights are rounded to f16, some of them twice


def with_formats(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.name)


@with_formats([format for format in MATRIX_FORMATS if format.type_id is not None])
def test_reference_decodes_as_gguf_does(format):
    rows = Twins("cpu").matrix(format, 1, 12, 512).data.view(12, -1)
    expected = gguf.quants.dequantize(rows.numpy(), gguf.GGMLQuantizationType(format.type_id))
    assert torch.equal(Decoder(rows.device).decode(format, rows), torch.from_numpy(expected))


def test_reference_decodes_every_fp8_code():
    with torch.device("cpu"):
        scales, codes = torch.tensor([[0.3], [-5.0]]), torch.arange(256, dtype=torch.uint8)
    blocks = torch.cat([scales.view(torch.uint8), codes.view(2, 128)], dim=1)
    found = Decoder(blocks.device).decode(FP8, blocks.view(1, -1)).view(2, 128)
    expected = codes.view(torch.float8_e4m3fn).float().view(2, 128) * scales
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found[1, [1, 126]].tolist() == [5 / 512, 5 * 448]
    assert found[:, 127].isnan().all()


def check_linear(twins, num_tokens, format):
    # 40 outputs fill neither a tile nor a program.
    shape = (40, 512) if twins.device.type == "cpu" else (2624, twins.config.hidden_size)
    matrix, x = twins.matrix(format, 1, *shape), twins.inputs(num_tokens, shape[1])
    kernel_matrix = twins.kernels.pack(matrix)
    found = twins.kernels.linear(x, kernel_matrix)
    assert error(found, twins.reference.linear(x.float(), matrix)) < F16_WEIGHTS
    assert kernel_matrix.data.numel() <= matrix.data.numel() * (-(-shape[0] // 16) * 16) // shape[0]


@with_formats(COMMON_FORMATS)
@with_tokens([3, 70], [1, 20, 100, 700])
def test_linear(twins, num_tokens, format):
    check_linear(twins, num_tokens, format)


@with_formats(RARER_FORMATS)
@with_tokens([3], [1, 100, 300])
def test_linear_in_rarer_formats(twins, num_tokens, format):
    check_linear(twins, num_tokens, format)


class MeasuringLauncher(Launcher):
    """A launcher that runs nothing, and notes the largest scratch that it is asked for."""

    largest = 0

    def __call__(self, *arguments, **options):
        pass

    def empty(self, *shape, **options):
        scratch = super().empty(*shape, **options)
        self.largest = max(self.largest, scratch.nbytes)
        return scratch


@pytest.mark.parametrize("num_tokens", [129, 256, 257])
def test_logits_of_many_tokens_need_no_copy_of_the_head(num_tokens):
    launch = MeasuringLauncher(Target.named("cuda", 90), torch.device("meta"))
    shape = (1, FLASH.vocab, FLASH.hidden_size)
    head = Matrix(Q8_0, shape, torch.empty(1, Q8_0.nbytes(shape), dtype=torch.uint8))
    x = torch.empty(num_tokens, FLASH.hidden_size, dtype=torch.float16)
    logits = Matrices(launch).linear(x, head, torch.float32)
    assert launch.largest == logits.nbytes


@pytest.mark.gpu
def test_the_head_takes_more_tokens_than_split_k_does():
    twins = Twins("gpu")
    head, x = (
        twins.matrix(Q8_0, 1, FLASH.vocab, FLASH.hidden_size),
        twins.inputs(260, FLASH.hidden_size),
    )
    found = twins.kernels.linear(x, twins.kernels.pack(head))
    assert error(found, twins.reference.linear(x.float(), head)) < F16_WEIGHTS


@with_formats([Q8_0, IQ2_XXS])
@pytest.mark.parametrize(("twins", "rows"), cases([16], [1008]), indirect=["twins"])
def test_unpack(twins, rows, format):
    matrices, matrix = Matrices(twins.kernels.launch), twins.matrix(format, 2, rows, 256)
    found = torch.empty(2 * rows, 256, dtype=torch.float16, device=twins.device)
    matrices.unpack(matrices.pack(matrix), found)
    expected = Decoder(twins.device).decode(format, matrix.data.view(2 * rows, -1))
    assert error(found, expected) < F16_WEIGHTS


def linear_with_edited_weights(twins, num_tokens, format, edits):
    """Returns the kernel's and the reference's outputs, with each edit written to its own row.

    An edit is (byte offset, value, dtype).
    """
    inputs = 256 if twins.device.type == "cpu" else twins.config.hidden_size
    matrix, x = twins.matrix(format, 1, 16, inputs), twins.inputs(num_tokens, inputs)
    for row, (offset, value, dtype) in zip(matrix.data.view(16, -1), edits, strict=False):
        written = torch.tensor(value, dtype=dtype, device=twins.device).view(-1).view(torch.uint8)
        row[offset : offset + len(written)] = written
    found = twins.kernels.linear(x, twins.kernels.pack(matrix))
    return found, twins.reference.linear(x.float(), matrix)


# Edits that make a weight NaN or infinite; that put one beyond f16; and that are only extreme.
FLOAT_EDITS = {
    BF16: (
        [(2, math.nan, torch.bfloat16), (4, -math.inf, torch.bfloat16)],
        [(6, 65536.0, torch.bfloat16)],
        [(0, -65280.0, torch.bfloat16), (0, 1e-30, torch.bfloat16)],
    ),
    FP8: (
        [(0, math.nan, torch.float32), (132, math.inf, torch.float32), (131, 255, torch.uint8)],
        [(0, -300.0, torch.float32)],
        [(0, 128.0, torch.float32), (0, [0, 0, 128, 63, *range(8)] + [1] * 120, torch.uint8)],
    ),
    FP8_32: (
        [(3, 255, torch.uint8), (131, 255, torch.uint8), (136, 127, torch.uint8)],
        [(1, 135, torch.uint8)],
        [(2, 134, torch.uint8), (0, 0, torch.uint8)],
    ),
    MXFP4: (
        [(17, 255, torch.uint8)],
        [(0, 141, torch.uint8), (34, 200, torch.uint8)],
        [(0, 140, torch.uint8), (0, 0, torch.uint8)],
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@with_formats(FLOAT_EDITS)
@with_tokens([2], [1])
def test_weights_that_f16_cannot_hold_give_nan(twins, num_tokens, format):
    broken, huge, extreme = FLOAT_EDITS[format]
    found, expected = linear_with_edited_weights(
        twins, num_tokens, format, [*broken, *huge, *extreme]
    )
    lost = len(broken) + len(huge)
    assert not expected[:, : len(broken)].isfinite().any()
    assert found[:, :lost].isnan().all()
    torch.testing.assert_close(found[:, lost:], expected[:, lost:], rtol=0.01, atol=0.01)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@with_formats(RANDOM_BLOCKS)
@with_tokens([2], [1])
def test_a_broken_scale_gives_nan(twins, num_tokens, format):
    offset = RANDOM_BLOCKS[format][1][0][0]
    edits = [(offset, value, torch.float16) for value in (math.nan, math.inf)]
    if format == IQ1_M:  # the same two, in the top nibbles of four words
        edits = [(offset, bits << 32, torch.int64) for bits in (0x7000E000, 0x7000C000)]
    for outputs in linear_with_edited_weights(twins, num_tokens, format, edits):
        assert outputs[:, :2].isnan().all()
        assert outputs[:, 2:].isfinite().all()


@with_tokens([9, 65], [1, 9, 100, 700])
def test_attention_projections(twins, num_tokens):
    config = twins.config
    all_heads = config.heads * config.head_dim
    for shape in [
        (1, all_heads if twins.device.type == "cuda" else 32, config.q_rank),
        (config.out_groups, config.out_rank, all_heads // config.out_groups),
    ]:
        format = F16 if twins.device.type == "cpu" else Q8_0
        matrix, x = twins.matrix(format, *shape), twins.inputs(num_tokens, shape[0] * shape[2])
        found = twins.kernels.linear(x, twins.kernels.pack(matrix), as_input=True)
        assert error(found, twins.reference.linear(x.float(), matrix)) < F16_WEIGHTS


@pytest.mark.parametrize(
    "formats",
    [
        pytest.param((IQ3_S, FP8, MXFP4), id="mixed", marks=pytest.mark.gpu),
        pytest.param((F16, F16, F16), id="f16"),  # the interpreter unpacks the others slowly
    ],
)
@with_tokens([1, 9, 70], [1, 33, 200, 3000])
def test_routed_experts_with_a_float_format(twins, num_tokens, formats):
    count = min(twins.config.experts, 24)
    experts = random_experts(twins, formats, count)
    x, routing = (
        twins.inputs(num_tokens, twins.config.hidden_size),
        random_routing(twins, num_tokens, count),
    )
    found = twins.kernels.moe(x, packed(twins, experts), routing)
    expected = twins.reference.moe(x.float(), experts, routing)
    assert error(found.flatten(0, 1), expected.flatten(0, 1)) < 3 * F16_WEIGHTS


@pytest.mark.long
@with_tokens([6], [2, 8])
def test_tokens_that_share_experts_are_batch_invariant(twins, num_tokens):
    formats = [F16] * 3 if twins.device.type == "cpu" else (IQ2_XXS, IQ2_XXS, Q2_K)
    count = twins.config.experts_used + 1
    experts = packed(twins, random_experts(twins, formats, count))
    x, routing = (
        twins.inputs(num_tokens, twins.config.hidden_size),
        random_routing(twins, num_tokens, count),
    )
    routing.experts[1:] *= (
        twins.integers(8, num_tokens - 1, count - 1) == 0
    )  # more than a block holds
    alone = [
        twins.kernels.moe(token.clone(), experts, Routing(chosen.clone(), weights.clone()))
        for token, chosen, weights in zip(
            x[:, None], routing.experts[:, None], routing.weights[:, None], strict=True
        )
    ]
    assert torch.equal(twins.kernels.moe(x, experts, routing), torch.cat(alone))


@with_tokens([2, 65], [1, 100, 700])
def test_shared_expert(twins, num_tokens):
    formats = (F16, Q8_0, F16) if twins.device.type == "cpu" else [Q8_0] * 3
    experts, x = (
        random_experts(twins, formats, 1),
        twins.inputs(num_tokens, twins.config.hidden_size),
    )
    found = twins.kernels.moe(x, packed(twins, experts), None)
    assert error(found, twins.reference.moe(x.float(), experts, None)) < 3 * F16_WEIGHTS


@pytest.mark.parametrize("hashed", [False, True])
@with_tokens([12], [500])
def test_route(twins, num_tokens, hashed):
    config = twins.config
    logits, tokens = (
        6 * twins.normal(num_tokens, config.experts),
        twins.integers(config.vocab, num_tokens),
    )
    logits[0] = 1.0
    logits[1] -= 40
    router = Router(8.9 + 0.05 * twins.normal(config.experts).round(), None)  # with ties
    if hashed:
        router = Router(None, random_routing(twins, config.vocab, config.experts).experts)
    found, expected = (
        ops.route(logits, router, tokens) for ops in (twins.kernels, twins.reference)
    )
    assert torch.equal(found.experts, expected.experts)
    assert error(found.weights, expected.weights) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@with_tokens([2], [2])
def test_nan_scores_still_name_real_experts(twins, num_tokens):
    config = twins.config
    logits = torch.full((num_tokens, config.experts), torch.nan, device=twins.device)
    router = Router(twins.normal(config.experts), None)
    routing = twins.kernels.route(logits, router, twins.integers(9, num_tokens))
    assert 0 <= routing.experts.min() <= routing.experts.max() < config.experts
    assert routing.weights.isnan().all()


@with_tokens([0], [0])
def test_selftest_passes(twins, num_tokens):
    run_selftest(str(twins.device))
