"""A process forks while it has a model."""

import subprocess
import sys

import pytest

from support.marks import long
from support.waiting import PATIENCE

PROGRAM = """
import asyncio, os, sys
import finback

def ids(model):
    return [each.id for each in model.submit(range(5, 205), max_tokens=4, temperature=0)]

options = dict(devices=["cpu"], ctx=2048, kv_disk_dir=sys.argv[1])
if sys.argv[2] == "cluster":
    options |= dict(layers="0:0", spawn_worker=sys.argv[3])
with finback.load("demo", **options) as model:
    before = ids(model)
    generation = model.submit([5], max_tokens=3, ignore_eos=True)
    stream = model.generate([6], max_tokens=3, ignore_eos=True)
    if not os.fork():
        uses = [
            lambda: ids(model), lambda: model.generate("a"), lambda: model.logits([1]),
            lambda: model.chat([{"role": "user", "content": "a"}]), model.stats,
            lambda: next(generation), lambda: next(stream),
            lambda: asyncio.run(generation.__anext__()),
        ]
        for use in uses:
            try:
                use()
                sys.exit("it did not raise")
            except finback.EngineError as error:
                assert "forked" in str(error)
        assert "forked" in model.failure
        sys.exit()  # closes the model, and runs the exit hooks
    assert os.wait()[1] == 0
    assert len(list(generation)) == 3
    assert ids(model) == before
    assert model.failure is None
    assert model.stats().preemptions == 0
assert os.listdir(sys.argv[1])
"""


@pytest.mark.parametrize("kind", ["alone", long("cluster")])
def test_a_child_is_refused_at_once_and_its_exit_leaves_the_parent_alone(tmp_path, kind):
    worker = tmp_path / "finback"
    worker.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m finback "$@" --devices cpu\n')
    worker.chmod(0o700)
    command = [sys.executable, "-c", PROGRAM, tmp_path / "cache", kind, worker]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 0, ended.stderr
    assert "was lost" not in ended.stderr
    assert "Traceback" not in ended.stderr
