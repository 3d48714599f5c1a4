"""Routing in layers that have different numbers of experts, by one model's kernels."""

from dataclasses import replace

import pytest
import torch

from finback.ops.operands import Router
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.matrices import ROUTED_THRESHOLDS
from support.twins import FLASH, INTERPRETED, simd_ops

PRUNED = replace(FLASH, kept_experts=(256, 192, 7))
HOST = torch.device("cpu")


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("kernels", ["simd", pytest.param("triton", marks=INTERPRETED)])
def test_a_pruned_router_chooses_as_a_whole_one_with_a_mask(kernels, hashed):
    ops = simd_ops(PRUNED) if kernels == "simd" else TritonOps(PRUNED, HOST)
    source = {"generator": torch.Generator().manual_seed(0), "device": HOST}
    logits, bias = 6 * torch.randn(5, 256, **source), torch.randn(256, **source)
    tokens = torch.arange(5, dtype=torch.int32, device=HOST)
    for count in PRUNED.kept_experts:
        mask = torch.arange(256, device=HOST) >= count
        pruned, whole = Router(bias[:count], None), Router(bias.masked_fill(mask, -1e4), None)
        if hashed:
            pruned = whole = Router(None, torch.rand(5, count, **source).topk(6).indices.int())
        found = ops.route(logits[:, :count].contiguous(), pruned, tokens)
        expected = ReferenceOps(FLASH, HOST).route(logits, whole, tokens)
        assert torch.equal(found.experts, expected.experts)
        torch.testing.assert_close(found.weights, expected.weights)


def test_the_warm_up_reaches_each_layers_kernels():
    sizes = TritonOps(PRUNED, HOST).warm_up_sizes(8192)
    for count in PRUNED.kept_experts:
        assert {jobs * count // 6 for jobs in ROUTED_THRESHOLDS} <= set(sizes)
