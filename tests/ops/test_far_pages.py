"""Kernels at the end of the context, on pages whose offsets pass 32 bits."""

from dataclasses import replace

import pytest
import torch

from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops.operands import Compressor, PagedKV
from support.twins import cases, error

LAST = 2**20 - 1
DISTINCT = 7  # pages, which the sequence repeats
at_the_end = pytest.mark.parametrize(("twins", "last"), cases([LAST], [LAST]), indirect=["twins"])


def near_and_far(twins, last, width, codec):
    """Returns a (pool, step) at low page numbers, and the same KV entries past 2**32 bytes.

    On the CPU, pages that are never touched take no memory.
    """
    step = twins.step([(last - 1, 2)])
    step = replace(step, page_table=step.page_table % DISTINCT)
    near = twins.paged(replace(step, page_table=step.page_table[:, :DISTINCT]), 4, width, codec)
    first = 2**32 // near.values[0].numel() + 1
    pools = [x.new_empty(first + DISTINCT, *x.shape[1:]) for x in (near.values, near.exponents)]
    pools[0][first:], pools[1][first:] = near.values, near.exponents
    return (near, step), (PagedKV(*pools, 4), replace(step, page_table=step.page_table + first))


@pytest.mark.parametrize("kind", ["kv", "keys"])
@at_the_end
def test_compress(twins, last, kind):
    width = twins.config.head_dim if kind == "kv" else twins.config.index_dim
    codec = twins.kv_codec if kind == "kv" else twins.key_codec
    (near, step), far = near_and_far(twins, last, width, codec)
    before, cos_sin = near.values.clone(), twins.cos_sin(step, 4).group
    values, gates = (twins.recent(step, 8 + SPARE_POSITIONS, 2 * width) for _ in "ab")
    compressor = Compressor(4, twins.normal(4, 2 * width), twins.normal(width))
    for where in ((near, step), far):
        getattr(twins.kernels, f"compress_{kind}")(values, gates, compressor, cos_sin, *where)
    assert not torch.equal(near.values, before)
    assert torch.equal(far[0].values[-DISTINCT:], near.values)
    assert torch.equal(far[0].exponents[-DISTINCT:], near.exponents)


@pytest.mark.parametrize(("twins", "last"), cases([1023], [LAST]), indirect=["twins"])
def test_indexer_topk(twins, last):
    config = twins.config
    near, far = near_and_far(twins, last, config.index_dim, twins.key_codec)
    queries = twins.inputs(2, config.index_heads * config.index_dim)
    operands = (queries, twins.normal(2, config.index_heads), twins.cos_sin(near[1], 4).token)
    topk_indices = twins.kernels.indexer_topk(*operands, *near)
    assert torch.equal(twins.kernels.indexer_topk(*operands, *far), topk_indices)


@at_the_end
def test_attend(twins, last):
    config = twins.config
    (near, step), (far, far_step) = near_and_far(twins, last, config.head_dim, twins.kv_codec)
    queries = twins.inputs(2, config.heads * config.head_dim)
    window = twins.recent(step, config.window + SPARE_POSITIONS, config.head_dim, torch.float16)
    ranks = torch.arange(-config.index_top_k, 0, dtype=torch.int32, device=twins.device)
    topk_indices = (last // 4 + 3 * ranks).repeat(2, 1)
    operands = (twins.normal(config.heads), twins.cos_sin(step, 4).token, window)
    found = twins.kernels.attend(queries, *operands, far, topk_indices, far_step)
    expected = twins.reference.attend(queries.float(), *operands, near, topk_indices, step)
    assert error(found, expected) < 2e-3
