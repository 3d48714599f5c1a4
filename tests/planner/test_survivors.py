"""The plans of a cluster that has lost a node, for the real model's shapes."""

import re
from dataclasses import replace

import pytest

from finback.core.errors import DeviceError, ModelFileError, OptionError
from finback.core.placement import Capacity, LayerRange
from finback.hardware.assumed import assume_nodes
from finback.planner.cluster import Node, plan_cluster
from finback.planner.options import Options
from finback.planner.survivors import Survivor, plan_survivors
from finback.weights.hub.sketch import sketch

SIZES = Capacity(ctx=131072, chunk=8192, slots=32, pages=32768)
CUT = [LayerRange(0, 14, False), LayerRange(14, 28, False), LayerRange(28, 43, True)]


@pytest.fixture(scope="module")
def q2():
    return sketch("q2")


def survivor(name, gib, layers=range(43), head=True, named=None, **options):
    hardware = assume_nodes([f"cuda:0={gib}"])["local"]
    node = Node(name=name, hardware=hardware, options=Options(**options), layer_range=named)
    return Survivor(node, frozenset(layers), head)


def test_the_pool_gives_way_to_the_lost_layers_and_the_other_sizes_stay(q2):
    three = [survivor(name, 52) for name in ("local", "a", "b")]
    before = plan_cluster(q2, [each.node for each in three]).report.placement.capacity
    after = plan_survivors(q2, three[:2], before).report.placement
    assert [layer for stage in after.stages for layer in stage.layers] == list(range(43))
    assert not any(stage.hybrid for stage in after.stages)
    assert after.capacity.pages < before.pages
    assert replace(after.capacity, pages=before.pages, prompt_steps=before.prompt_steps) == before


def test_a_node_gets_only_what_its_files_hold(q2):
    left = [survivor("local", 139), survivor("a", 139, range(35, 43), head=False)]
    own, other = plan_survivors(q2, left, SIZES).layer_ranges
    assert (own, other) == (LayerRange(0, 35, True), LayerRange(35, 43, False))

    left[0] = survivor("local", 139, range(33))
    with pytest.raises(ModelFileError, match=r"hold 2 of the 43 layers: 33, 34\."):
        plan_survivors(q2, left, SIZES)


def test_the_shortfall_is_all_that_the_nodes_lack(q2):
    def plan(gib):  # this backend cannot offload experts
        left = [survivor(*each, backend="reference") for each in [("local", 40), ("a", gib)]]
        return plan_survivors(q2, left, replace(SIZES, chunk=512))

    with pytest.raises(DeviceError, match="On a, ") as refusal:
        plan(40)
    short = float(re.search(r"it is ([\d.]+) GiB short", str(refusal.value))[1])
    plan(40 + short + 0.1)
    with pytest.raises(DeviceError):
        plan(40 + short - 2)  # a layer is nearly 2 GiB


def test_named_layers_hold_again_once_every_range_has_a_node(q2):
    nodes = [survivor("local", 139, named=CUT[0]), survivor("b", 139, named=CUT[2])]
    assert plan_survivors(q2, nodes, SIZES, CUT).layer_ranges[0] != CUT[0]
    nodes.append(survivor("unnamed", 139))
    assert plan_survivors(q2, nodes, SIZES, CUT).layer_ranges == (CUT[0], CUT[2], CUT[1])


def test_only_a_coordinator_can_replan():
    with pytest.raises(OptionError, match="--replan is for a coordinator"):
        Options(replan=True)
