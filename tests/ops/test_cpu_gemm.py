"""The CPU's GEMV and GEMM with quantised matrices, against the reference."""

import ctypes
import math
import mmap
from dataclasses import replace

import pytest
import torch

from finback.ops.cpu.blocks import FLOAT_DECODERS, INTEGER_DECODERS
from finback.ops.operands import Experts, Router, Routing
from finback.weights.formats import F16, FP8, IQ2_XXS, MXFP4, Q2_K, Q4_K, Q6_K, Q8_0
from support.twins import MATRIX_FORMATS, SIMD_KINDS, Twins, error

EXACT = 1e-5  # all that may differ is the order of f32 sums
EIGHT_BITS = 0.03  # for inputs with outliers

# Between them these take every path of `gemv`, `gemm` and of `instructions`.
TELLING_FORMATS = [F16, Q8_0, MXFP4, Q2_K, Q6_K, IQ2_XXS]
EVERY_FORMAT = [
    pytest.param(
        kind,
        format,
        id=f"{kind}-{format.name}",
        marks=[] if kind == "simd" and format in TELLING_FORMATS else [pytest.mark.long],
    )
    for kind in SIMD_KINDS
    for format in (MATRIX_FORMATS if kind != "simd-portable" else [FP8, *TELLING_FORMATS[:4]])
]


@pytest.fixture
def host():
    return Twins("simd")


def whole_inputs(twins, num_tokens, width):
    """Makes inputs that eight bits hold exactly, with a different scale for each block."""
    codes = twins.integers(255, num_tokens, width // 32, 32) - 127
    codes[..., 5] = 127
    return (codes * twins.normal(num_tokens, width // 32, 1).exp()).flatten(1)


def before_a_guard_page(matrix):
    """Copies a matrix to the end of a mapping, where a read past its end kills the process."""
    size, page = matrix.data.numel(), mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + -size % page + page), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory[-page:].data_ptr())
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    data = memory[-page - size : -page].view_as(matrix.data)
    return replace(matrix, data=data.copy_(matrix.data))


def random_experts(twins, count):
    parts = zip((IQ2_XXS, Q8_0, Q2_K), ((256, 512), (256, 512), (512, 256)), strict=True)
    return Experts(*(twins.matrix(format, count, *shape, 4) for format, shape in parts), limit=10)


def random_routing(twins, num_tokens, count):
    """Makes a routing that favours the first experts, so that both GEMV and GEMM get jobs."""
    liking = twins.normal(num_tokens, count) - torch.arange(count, device="cpu") / 2
    return Routing(liking.topk(2).indices.int(), twins.normal(num_tokens, 2).abs() + 0.1)


def test_every_format_has_a_decoder():
    assert {*INTEGER_DECODERS, *FLOAT_DECODERS} == set(MATRIX_FORMATS)


@pytest.mark.parametrize(("twins", "format"), EVERY_FORMAT, indirect=["twins"])
def test_linear(twins, format):
    # 40 outputs do not fill a strip, and 4,352 inputs overflow a panel.
    matrix = before_a_guard_page(twins.matrix(format, 1, 40, 4352))
    for num_tokens in (1, 6, 67):
        x = whole_inputs(twins, num_tokens, 4352)
        assert error(twins.kernels.linear(x, matrix), twins.reference.linear(x, matrix)) < EXACT


@pytest.mark.parametrize(("format", "inputs"), [(Q8_0, 96), (MXFP4, 32), (F16, 25)])
def test_groups_of_odd_sizes(host, format, inputs):
    matrix = before_a_guard_page(host.matrix(format, 3, 7, inputs))
    for num_tokens in (3, 70):
        x = whole_inputs(host, num_tokens, 96 * 3)[:, : 3 * inputs]
        assert error(host.kernels.linear(x, matrix), host.reference.linear(x, matrix)) < EXACT


@pytest.mark.parametrize("twins", SIMD_KINDS[:2], indirect=True)
@pytest.mark.parametrize(
    ("format", "codes", "byte"),
    [(Q8_0, slice(2, 34), 0x80), (Q2_K, slice(16, 80), 0xFF), (Q6_K, slice(0, 192), 0xFF)],
)
def test_the_largest_codes_overflow_no_sum(twins, format, codes, byte):
    matrix = twins.matrix(format, 1, 32, 256)
    matrix.data.view(-1, format.block_bytes)[:, codes] = byte
    for num_tokens in (2, 70):
        x = torch.tensor([[1.0], [-1.0]], device="cpu").repeat(num_tokens // 2, 256)
        assert error(twins.kernels.linear(x, matrix), twins.reference.linear(x, matrix)) < EXACT


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_an_outlier_costs_only_its_own_block(host, scale):
    matrix, x = host.matrix(Q8_0, 1, 64, 1024), scale * host.normal(3, 1024)
    matrix.data.view(64, -1)[:, :2] = 0  # nothing reads the first block
    x[:, 0] *= 1e6
    assert error(host.kernels.linear(x, matrix), host.reference.linear(x, matrix)) < 0.01


def test_real_activations_survive_eight_bits(host, vectors):
    from safetensors.torch import load_file

    with torch.device("cpu"):
        samples = load_file(vectors / "real-weights" / "flash-0731.safetensors")
    names = ("router.input", "hc.streams", "hc.branch_output", "hc.expected_streams")
    x = torch.cat([samples[name].float().view(-1, 4096) for name in names])
    matrix = host.matrix(Q8_0, 1, 512, 4096)
    assert error(host.kernels.linear(x, matrix), host.reference.linear(x, matrix)) < 0.015


@pytest.mark.parametrize("num_tokens", [2, 70])
def test_nan_and_infinity_are_not_lost(host, num_tokens):
    experts, x = random_experts(host, 1), host.normal(num_tokens + 2, 512)
    x[0, 7], x[1, 300], x[2] = math.nan, math.inf, 0
    found = host.kernels.moe(x, experts, None)
    assert found[:2].isnan().all()
    assert (found[2] == 0).all()
    assert found[3:].isfinite().all()


@pytest.mark.parametrize(("format", "offset"), [(MXFP4, 0), (FP8, 9), (Q8_0, 1)])
def test_a_weight_that_is_nan_spoils_its_output(host, format, offset):
    matrix = host.matrix(format, 1, 32, 256)
    matrix.data[0, offset] = 255
    found = host.kernels.linear(host.normal(1, 256), matrix)
    assert found.isnan().tolist() == [[True] + [False] * 31]


@pytest.mark.parametrize("num_tokens", [1, 8, 70])
def test_experts(host, num_tokens):
    experts, routing = random_experts(host, 8), random_routing(host, num_tokens, 8)
    x = host.inputs(num_tokens, 512)
    for chosen in (routing, None):
        found, expected = (ops.moe(x, experts, chosen) for ops in (host.kernels, host.reference))
        assert error(found, expected) < 2 * EIGHT_BITS


def test_a_token_has_the_same_bits_in_any_small_step(host):
    experts, routing = random_experts(host, 3), random_routing(host, 64, 3)
    x = host.inputs(64, 512)

    def of(tokens):
        some = Routing(routing.experts[tokens], routing.weights[tokens])
        return host.kernels.moe(x[tokens], experts, some)

    alone = torch.cat([of(slice(token, token + 1)) for token in range(64)])
    for count in (*range(2, 10), 32, 64):
        assert torch.equal(of(slice(count)), alone[:count])


@pytest.mark.parametrize("twins", SIMD_KINDS, indirect=True)
@pytest.mark.parametrize("hashed", [False, True])
def test_route(twins, hashed):
    config = twins.config
    logits, tokens = 8 * twins.normal(50, config.experts), twins.integers(config.vocab, 50)
    logits[0], logits[1] = 1, -200  # ties, and scores that underflow
    table = twins.normal(config.vocab, config.experts).topk(config.experts_used).indices.int()
    bias = torch.full((config.experts,), 8.9, device="cpu")
    bias[-1] += 0.3
    router = Router(None, table) if hashed else Router(bias, None)
    found, expected = (
        ops.route(logits, router, tokens) for ops in (twins.kernels, twins.reference)
    )
    assert torch.equal(found.experts, expected.experts)
    torch.testing.assert_close(found.weights, expected.weights, rtol=1e-5, atol=1e-9)


def test_operands_that_a_kernel_would_misread_are_refused(host):
    matrix = host.matrix(Q4_K, 1, 32, 256)
    with pytest.raises(ValueError, match="256 inputs was given 512"):
        host.kernels.linear(host.normal(1, 512), matrix)
    with pytest.raises(ValueError, match="float16"):
        host.kernels.linear(host.normal(1, 256).half(), matrix)
    with pytest.raises(ValueError, match="do not hold"):
        host.kernels.moe(host.normal(9, 512), random_experts(host, 1), random_routing(host, 9, 8))
