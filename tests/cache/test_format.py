"""A segment of the first format. It stands for what users have on disk, so it is never rewritten.

The demo model made it on the reference backend, from the first 128 tokens of `QUESTION`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import finback
from support.golden import LOW_PRECISION
from support.watching import Watched, agree

(KEPT,) = (Path(__file__).parents[1] / "data" / "cache-v1").iterdir()
QUESTION = f"Remember the word lantern. {'We like the old house. ' * 22}What was the word?"
WINDOW_BYTES = 128 * 128 * 2


@pytest.fixture(params=["reference", "cpu"])
def model(request, tmp_path, decode_once):
    options = {"devices": ["cpu"], "ctx": 512, "kv_disk_dir": tmp_path}
    return lambda: finback.load("demo", backend=request.param, **options)


def test_it_is_resumed_from(model, tmp_path):
    shutil.copy(KEPT, tmp_path)
    prompt = load_file(KEPT)["tokens"].tolist()
    prompt += prompt[:40]
    with model() as loaded:
        messages = [{"role": "user", "content": QUESTION}]
        stream = loaded.chat(messages, thinking=False, temperature=0, max_tokens=20)
        assert finback.Reply.join(stream).content == "The word was lantern."
        assert stream.generation.cached_tokens == 128
        watched = Watched(loaded)
        assert agree(watched.ask(prompt).logits, watched.cold(prompt)[128:], LOW_PRECISION)


def test_the_same_tokens_are_still_written_as_it_was(model, tmp_path):
    """This sees changes that logits hardly show. Roundings differ between CPUs and backends."""
    kept = load_file(KEPT)
    with model() as loaded:
        list(loaded.submit([*kept["tokens"], 5], max_tokens=1))
    (path,) = tmp_path.iterdir()
    assert description(path) == description(KEPT)
    for key, written in load_file(path).items():
        if key.startswith("snapshot"):
            for ours, theirs in zip(rows(written), rows(kept[key]), strict=True):
                assert np.linalg.norm(ours - theirs) < 0.15 * np.linalg.norm(theirs), key
        else:
            assert np.sum(written != kept[key]) <= written.size // 2, key


def description(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return (
        path.name.rpartition("-")[0],
        {key: key == "name" or "crc32" in key or value for key, value in metadata.items()},
        {key: (each.dtype, each.shape) for key, each in load_file(path).items()},
    )


def rows(snapshot):
    window, tails = snapshot[:WINDOW_BYTES].view("<f2"), snapshot[WINDOW_BYTES:].view("<f4")
    return np.concatenate([window, tails]).reshape(-1, 128)
