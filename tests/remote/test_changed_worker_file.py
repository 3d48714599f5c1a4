"""A worker's copy of the model changes under it."""

import os
import shutil

import pytest

import finback
from finback.weights.checkpoint import DEMO_PATH
from support.cluster import ANSWERS, answer


@pytest.mark.long
def test_a_worker_whose_file_is_truncated_exits_and_the_request_has_the_cause(nodes, tmp_path):
    path = shutil.copyfile(DEMO_PATH, tmp_path / "theirs.gguf")
    worker = nodes.worker(path, "1:output")
    question, expected = next(iter(ANSWERS.items()))
    with nodes.load("demo", "0:0", worker_grace=0.5) as model:
        assert answer(model, question) == expected
        os.truncate(path, 4096)
        with pytest.raises(finback.EngineError, match=r"theirs\.gguf has changed"):
            answer(model, question)
    assert worker.status() == 1
