"""Snapshots that a CUDA graph would gather are those that a direct launch copies."""

from finback.stage.kv_transfer.snapshot_gather import SnapshotGather
from finback.stage.kv_transfer.transfer import StepSaves
from support.saved import assert_same
from support.stages import open_stage, span, text


def test_gathered_snapshots_equal_copied_ones(monkeypatch):
    def saved(stage):
        stage.step([span(text(100), slot=1)]).result()
        batch = [
            span(text(150, 1), saves=((0, 128),)),
            span(text(190, 2), 100, slot=1, saves=((0, 128), (128, 256))),
        ]
        return [each for result in stage.step(batch).result() for each in result.saved]

    with open_stage("demo", backend="cpu") as stage:
        expected = saved(stage)
        gather, finish = (
            SnapshotGather(stage.runner.model.kv_cache, 4, stage.lane.device),
            StepSaves.finish,
        )
        monkeypatch.setattr(
            StepSaves, "watcher", lambda saves: gather.aim(saves.stops) or gather.watch
        )
        monkeypatch.setattr(
            StepSaves, "finish", lambda saves: saves.take_gathered(gather) or finish(saves)
        )
        for gathered, copied in zip(saved(stage), expected, strict=True):
            assert_same(gathered.snapshot, copied.snapshot)
