"""`Model.stage_health` and logits edits, in one process and with a worker."""

from contextlib import closing

import finback
from support.cluster import Nodes
from support.waiting import eventually


def alive(model):
    return [stage.alive for stage in model.stage_health()]


def penalised(model):
    options = {"repetition_penalty": 0.3, "min_tokens": 6, "max_tokens": 12, "logprobs": 0}
    return list(model.submit(range(20, 29), seed=1, **options))


def test_a_workers_stages_are_alive_while_it_is_and_sample_as_local_ones_do(tmp_path):
    with finback.load("demo", devices=["cpu", "cpu"], ctx=1024) as model:
        assert alive(model) == [True, True]
        expected = penalised(model)
    assert alive(model) == [False, False]
    with closing(Nodes(tmp_path)) as nodes:
        worker = nodes.worker("demo", "3:output", devices="cpu,cpu")
        with nodes.load("demo", "0:2") as model:
            assert alive(model) == [True] * len(model.placement.stages) == [True] * 3
            eventually(lambda: all(stage.peak_bytes for stage in model.stage_health()))
            assert penalised(model) == expected
            worker.kill()
            eventually(lambda: alive(model) == [True, False, False])
            nodes.worker("demo", "3:output")  # with one device, where the first had two
            eventually(lambda: alive(model) == [True] * 3)
