"""The last positions of a context of 1,048,576 tokens, over a KV cache that is made up."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from finback.core.batch import Span
from finback.core.placement import Capacity
from finback.core.saved_kv import PageContents, Restore
from finback.model.rope import Rope
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint
from support.saved import assert_same, rings, saved_by
from support.stages import CPU, GPU, place_layers, span, text
from support.twins import FLASH

CTX, PAGES = 2**20, 2**13


def official_frequencies(compressed):
    """RoPE's frequencies by the f32 steps of DeepSeek's code, whose last bits matter here."""
    base = 160000 if compressed else 10000
    plain = 1.0 / (base ** (torch.arange(0, 64, 2, dtype=torch.float32, device="cpu") / 64))
    if not compressed:
        return plain.numpy()
    smooth = 1 - ((torch.arange(32, dtype=torch.float32, device="cpu") - 15) / 10).clamp(0, 1)
    return (plain / 16 * (1 - smooth) + plain * smooth).numpy()


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_rope_angles_are_right_at_the_last_position(device, ratio):
    positions = np.array([0, 65_537, CTX - 2, CTX - 1], np.int32)
    rope = Rope(FLASH, torch.device(device))
    cos_sin = rope.cos_sin(torch.from_numpy(positions).to(device))[ratio]
    for found, lag in ((cos_sin.token, 0), (cos_sin.group, max(ratio - 1, 0))):
        products = np.outer((positions - lag).astype(np.float32), official_frequencies(ratio > 0))
        angles = products.astype(np.float64)
        expected = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        assert np.abs(found.cpu().numpy() - expected).max() < 3e-7


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.long), GPU])
def test_the_last_step_does_not_depend_on_where_its_pages_lie(mini_q2, device):
    """Offsets in the far pages pass 32 bits. On the CPU, pages never touched take no memory."""
    checkpoint = open_checkpoint(mini_q2)
    capacity = Capacity(ctx=CTX, chunk=128, slots=2, pages=2**32 // (32 * 576) + 2 * PAGES)
    placement = replace(place_layers(checkpoint, device, range(4)), head=True)
    stage = LocalStage(checkpoint, placement, capacity)
    try:
        [seed] = saved_by(stage, span(text(128), saves=((0, 128),)))
        near, far = range(PAGES), range(capacity.pages - 1, capacity.pages - 1 - PAGES, -1)
        (logits, saved), (far_logits, far_saved) = (
            last_step(stage, seed, tuple(pages), slot) for slot, pages in enumerate((near, far))
        )
    finally:
        stage.close()
    assert logits.isfinite().all()
    assert torch.equal(far_logits, logits)
    assert_same(far_saved.pages, saved.pages)
    assert not np.array_equal(saved.pages[2][-1], seed.pages[2][0])  # the last entry was written


def last_step(stage, seed, pages, slot):
    """Run the last step, with the seed in every page and one value in every ring."""
    with stage.lane.current():
        for ring in rings(stage):
            ring.fill_(0.25)
    contents = {n: np.broadcast_to(page, (PAGES, page.shape[1])) for n, page in seed.pages.items()}
    wanted = {"saves": ((CTX - 256, CTX),), "wants_logits": True}
    restore = Restore([PageContents(pages, contents)])
    last = Span(slot=slot, start=CTX - 2, tokens=[6, 7], pages=pages, restore=restore, **wanted)
    [result] = stage.step([last]).result()
    return result.logits, result.saved[0]
