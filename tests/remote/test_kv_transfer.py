"""Saved state across links: whole through real workers, and refused when it is not as agreed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from finback.core.errors import LinkError
from finback.core.placement import Capacity, LayerRange
from finback.core.progress import no_progress
from finback.core.saved_kv import PageContents, Restore
from finback.planner.options import Options
from finback.remote.coordinator import open_cluster
from finback.remote.kv_transfer import KVCodec, SaveReceiver
from finback.remote.messages import Assignment, RestorePiece
from finback.remote.node import ThisNode
from finback.weights.checkpoint import open_checkpoint
from finback.weights.identity import part_identities
from finback.weights.watch import FileWatch
from support.saved import assert_same, resumed, saved_by
from support.stages import logits_of, open_stage, span

DEMO = open_checkpoint("demo")
TOKENS = list(range(5, 155))


def test_workers_save_and_restore_what_one_stage_does(nodes):
    asking = span(TOKENS, saves=((0, 128),))
    with open_stage("demo", backend="cpu") as whole:
        [expected] = saved_by(whole, asking)
        logits = resumed(whole, expected, TOKENS[128:131])

    nodes.worker("demo", "1:2")
    nodes.worker("demo", "3:5", devices="cpu,cpu")  # which leaves the head to the coordinator
    count = 700
    sizes = {"ctx": 128 * (count + 1), "chunk": 256}
    options = Options(devices=["cpu"], layers="0:0", listen=nodes.address, **sizes)
    _, cluster = open_cluster(ThisNode(DEMO, options), no_progress, FileWatch(DEMO))
    try:
        assert cluster.weights == part_identities(DEMO)
        assert torch.equal(resumed(cluster, expected, TOKENS[128:131], slot=1), logits)
        [saved] = saved_by(cluster, asking)
        assert_same(saved.pages, expected.pages)
        assert_same(saved.snapshot, expected.snapshot)

        random = np.random.default_rng(0)  # now many more pieces than may be in flight
        shapes = {layer: (count, pages.shape[1]) for layer, pages in saved.pages.items()}
        pages = {layer: random.integers(0, 100, shape, np.uint8) for layer, shape in shapes.items()}
        far = span([5], 128 * (count + 1) - 1, slots=1, saves=((0, 128 * (count + 1)),))
        restore = Restore([PageContents(far.pages[:count], pages)])
        [saved] = saved_by(cluster, replace(far, restore=restore))
        assert_same({layer: array[:count] for layer, array in saved.pages.items()}, pages)

        lacking = Restore(snapshot={0: saved.snapshot[0]})
        with pytest.raises(ValueError, match="snapshot must have bytes"):
            cluster.step([span([5], 128, restore=lacking)]).result()
        assert logits_of(cluster, TOKENS[:1]).isfinite().all()  # the mistake cost no worker
    finally:
        cluster.close()


@pytest.fixture
def codec():
    capacity = Capacity(ctx=1024, chunk=8, slots=2, pages=8)
    sizes = {"capacity": capacity, "roundings": True, "activation_bits": 32}
    return KVCodec(DEMO.config, Assignment(layer_range=LayerRange(2, 4, False), **sizes))


@pytest.mark.parametrize(
    "change", [{"pages": [8]}, {"pages": [0, 1]}, {"pages": []}, {"slot": 2}], ids=str
)
def test_a_piece_of_a_restore_that_does_not_fit_is_refused(codec, change):
    piece, sound = np.zeros(codec.layout.pages.total, np.uint8), {"slot": 1, "pages": [7]}
    codec.unpack_restore(RestorePiece(position=128, **sound), piece)
    with pytest.raises(LinkError):
        codec.unpack_restore(RestorePiece(position=128, **sound | change), piece)


def test_saved_state_that_is_short_or_surplus_is_refused(codec):
    batch = [span([1], 127, saves=((128, 128),))]
    snapshot = np.zeros(codec.layout.snapshot.total, np.uint8)
    with pytest.raises(LinkError, match="did not send all"):
        SaveReceiver(codec, batch).finish()
    with pytest.raises(LinkError, match="bytes for saved KV cache"):
        SaveReceiver(codec, batch).take(snapshot[1:])
    receiver = SaveReceiver(codec, batch)
    receiver.take(snapshot)
    with pytest.raises(LinkError, match="not asked for"):
        receiver.take(snapshot)
