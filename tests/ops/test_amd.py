"""The kernels that only AMD gets, against the reference: in the interpreter, and on any GPU."""

import pytest
import torch

from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.weights.formats import F16, Q2_K, Q8_0
from support.experts import packed, random_experts, random_routing
from support.marks import long
from support.twins import INTERPRETED, Twins, error

pytestmark = pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=INTERPRETED), pytest.param("gpu", marks=pytest.mark.gpu)]
)


def twins_for(kind, arch="gfx1100"):
    twins = Twins(kind)
    twins.kernels = TritonOps(twins.config, twins.device, Target.named("hip", arch))
    return twins


@pytest.mark.parametrize(
    ("arch", "num_tokens"),
    [("gfx1100", 1), long("gfx1100", 3), ("gfx1100", 70), ("gfx1100", 257), ("gfx942", 70)],
)
def test_grouped_matrices_that_fill_no_tile(kind, arch, num_tokens):
    twins = twins_for(kind, arch)
    format = Q2_K if kind == "gpu" or num_tokens == 3 else F16  # the interpreter unpacks slowly
    matrix, x = twins.matrix(format, 2, 24, 768), twins.inputs(num_tokens, 2 * 768)
    found = twins.kernels.linear(x, twins.kernels.pack(matrix))
    assert error(found, twins.reference.linear(x.float(), matrix)) < 1.5e-3


def test_a_token_gets_the_same_bits_alone_and_in_any_column_of_a_block(kind):
    twins, inputs = twins_for(kind), 512 if kind == "cpu" else 4096
    matrix, x = twins.kernels.pack(twins.matrix(Q8_0, 1, 16, inputs)), twins.inputs(10, inputs)
    together = twins.kernels.linear(x, matrix)
    for token in (0, 7, 9):
        assert torch.equal(together[token], twins.kernels.linear(x[token, None], matrix)[0])


@pytest.mark.parametrize(
    ("routed", "num_tokens"),
    [(False, 1), (False, 65), (True, 65), pytest.param(True, 2, marks=pytest.mark.long)],
)
def test_experts_with_float_weights(kind, routed, num_tokens):
    twins = twins_for(kind)
    count = twins.config.experts_used + 1 if routed else 1
    experts = random_experts(twins, [F16] * 3, count)
    x = twins.inputs(num_tokens, twins.config.hidden_size)
    routing = random_routing(twins, num_tokens, count) if routed else None
    found = twins.kernels.moe(x, packed(twins, experts), routing)
    expected = twins.reference.moe(x.float(), experts, routing)
    assert error(found.flatten(0, 1), expected.flatten(0, 1)) < 4.5e-3


def test_attention_with_the_query_in_quarters(kind):
    twins, ratio = twins_for(kind), 128
    config, step = twins.config, twins.step([(5, 1), (2500, 1)])
    queries = twins.inputs(2, config.heads * config.head_dim)
    window = twins.recent(step, config.window + SPARE_POSITIONS, config.head_dim, torch.half)
    compressed = twins.paged(step, ratio, config.head_dim, twins.kv_codec)
    others = twins.normal(config.heads), twins.cos_sin(step, ratio).token, window, compressed
    found = twins.kernels.attend(queries, *others, None, step)
    assert error(found, twins.reference.attend(queries.float(), *others, None, step)) < 2e-3
