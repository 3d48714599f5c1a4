"""Snapshots that a CUDA graph would gather are those that a direct launch copies."""

from functools import partial

from finback.core.pausable import finish
from finback.stage.kv_transfer.snapshot_gather import SnapshotGather
from finback.stage.runner.model_runner import _Graph
from finback.stage.runner.results import Outputs
from support.saved import assert_same
from support.stages import open_stage, span, text


def stand_in_for_graphs(runner, sizes, device):
    """Give a runner graphs whose replay launches the step, on the graph's own buffers."""
    gather = SnapshotGather(runner.model.kv_cache, 4, device)
    runner._sizes = sizes

    def replay(inputs, hidden):
        finish(runner._run(inputs, hidden, 1024, gather.watch))

    for size in sizes:
        inputs, hidden = runner._padding(size, 8), runner._padded(None, size)
        launch = partial(replay, inputs, hidden)
        runner._graphs[size] = _Graph(launch, inputs, hidden.values, Outputs(hidden), gather)


def test_gathered_snapshots_equal_copied_ones():
    def saved(stage):
        stage.step([span(text(128), slot=1)]).result()
        batch = [
            span(text(150, 1), saves=((0, 128),)),
            span(text(234, 2), 120, slot=1, saves=((0, 128), (128, 256))),
        ]
        return [each for result in stage.step(batch).result() for each in result.saved]

    with open_stage("demo", backend="cpu") as stage:
        expected = saved(stage)
        stand_in_for_graphs(stage.runner, [128, 384], stage.lane.device)
        for _ in range(2):  # the second time, a smaller graph follows one that gathered
            for gathered, copied in zip(saved(stage), expected, strict=True):
                assert_same(gathered.snapshot, copied.snapshot)
