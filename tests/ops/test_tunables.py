"""Each alternative that `finback tune` may choose computes what the shipped settings do."""

import pytest

from finback.ops.triton import tuning
from finback.ops.triton.tunables import Tunables, table
from finback.weights.formats import F16, Q8_0
from ops.test_attend import operands_for
from support.experts import packed, random_experts, random_routing
from support.twins import INTERPRETED, Twins, error


def linear(twins, tokens, inputs=256):
    matrix, x = twins.kernels.pack(twins.matrix(F16, 1, 72, inputs)), twins.inputs(tokens, inputs)
    return lambda: twins.kernels.linear(x, matrix)


def moe(twins, tokens, format):
    experts = packed(twins, random_experts(twins, [format] * 3, 2, shape=(128, 128)))
    x, routing = twins.inputs(tokens, 128), random_routing(twins, tokens, 2, 1)
    return lambda: twins.kernels.moe(x, experts, routing)


def attend(twins):
    operands = operands_for(twins, twins.step([(20, 1)]), 0)
    return lambda: twins.kernels.attend(**operands)


@INTERPRETED
@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "make", "arguments"),
    [
        ("gemv", linear, (2, 1536)),
        ("dense blocks", linear, (16,)),
        ("split-K", linear, (70, 1536)),
        ("gemm", linear, (257,)),
        ("gemm", moe, (150, F16)),
        ("expert gemv", moe, (1, Q8_0)),
        ("expert gemv", moe, (2, Q8_0)),
        ("attention", attend, ()),
    ],
)
def test_every_alternative_gives_the_same_result(monkeypatch, kind, make, arguments):
    monkeypatch.setattr(tuning, "WAVE_WARPS", 10)  # so that these matrices count as large
    twins = Twins("cpu")
    run, tunables = make(twins, *arguments), twins.kernels.launch.tunables
    expected = run()
    names = [name for name in tunables.met if name.startswith(kind)]
    for alternative in tunables.met[names[0]]:
        tunables.chosen = dict.fromkeys(names, alternative)
        assert error(run(), expected) < 1e-4, alternative


def test_settings_that_are_no_alternative_are_ignored():
    alternatives = table(("num_warps", "num_stages"), (4, 2), (8, 3))
    tunables = Tunables({"a": {"num_warps": 8, "num_stages": 3}, "b": {"SPLIT_K": 2}})
    assert [tunables(name, alternatives) for name in "abc"] == [alternatives[1], {}, {}]
