"""Chunks between nodes in the plans of clusters, for the real model's shapes."""

import pytest

from finback.core.errors import DeviceError
from finback.core.placement import LOCAL, LayerRange
from finback.core.units import GIB, MIB
from finback.hardware.assumed import assume_nodes
from finback.planner.cluster import Node, plan_cluster
from finback.planner.memory.budgets import CPU_OVERHEAD, GPU_OVERHEAD, HOST_OVERHEAD
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.hub.sketch import sketch

CHUNK_BYTES = 512 * MIB
CUT = {LOCAL: LayerRange(0, 21, False), "worker": LayerRange(21, 43, True)}


@pytest.fixture(scope="module")
def q2():
    return sketch("q2")


def planned(checkpoint, *assumed, **options):
    """Two like nodes with the same options."""
    hardware = assume_nodes([*assumed, "cpu=256"])[LOCAL]
    nodes = [
        Node(name=name, hardware=hardware, options=Options(**options), layer_range=layers)
        for name, layers in CUT.items()
    ]
    return plan_cluster(checkpoint, nodes).report.placement


def test_each_node_has_room_for_every_chunk_in_flight(q2):
    placement = planned(q2, "cuda:0=48", "cuda:1=48")
    assert (placement.capacity.chunk, placement.capacity.prompt_steps) == (8192, 5)
    chunks = [stage.transit_bytes // CHUNK_BYTES for stage in placement.stages]
    assert chunks == [5 + 4, 0, 5 + 1, 0]  # the first pins, and the other may have to convert
    assert placement.reason.count("Chunks between nodes take up to") == 2


def test_one_node_plans_for_none(q2):
    placement = plan(q2, assume_nodes(["cuda:0=48", "cuda:1=48"])[LOCAL], Options())
    assert [stage.transit_bytes for stage in placement.stages] == [0, 0]


@pytest.mark.parametrize("host_ram", [8, 16, 40])
def test_they_come_out_of_what_experts_and_the_prefix_cache_get(q2, host_ram):
    placement = planned(q2, "cuda:0=24", host_ram=host_ram)
    for stage in placement.stages:
        cache = placement.cache_bytes * (stage.node == LOCAL)
        assert stage.pinned_bytes > 0
        assert stage.transit_bytes >= 3 * placement.capacity.chunk * 2**16
        assert HOST_OVERHEAD + stage.transit_bytes + stage.pinned_bytes + cache <= host_ram * GIB


@pytest.mark.parametrize(
    ("assumed", "options", "overhead"),
    [
        ([], {"host_ram": 1.8}, CPU_OVERHEAD),
        (["hip:0=120:unified"], {"host_ram": 49}, HOST_OVERHEAD + GPU_OVERHEAD),
    ],
    ids=["cpu", "unified"],
)
def test_a_device_that_shares_the_ram_leaves_room_for_them(q2, assumed, options, overhead):
    for stage in planned(q2, *assumed, **options).stages:
        assert overhead + stage.bytes + stage.transit_bytes <= options["host_ram"] * GIB


def test_with_little_ram_the_default_chunk_shrinks_and_a_named_one_is_refused(q2):
    assert planned(q2, "cuda:0=80", host_ram=5).capacity.chunk == 2048
    with pytest.raises(DeviceError, match=r"8,192 tokens take 3.5 GiB .* 2.0 GiB .* --chunk"):
        planned(q2, "cuda:0=80", host_ram=5, chunk=8192)
