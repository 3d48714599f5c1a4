"""Engram's tables on the host: in RAM, or on the disk behind a cache of rows."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.errors import ModelFileError
from finback.stage.engram import aio, reader
from finback.stage.engram.cache import RowCache
from finback.stage.engram.reader import RowReader
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint
from finback.weights.convert.stored import JoinedRows, Mxfp8Rows
from finback.weights.formats import FP8_ROW
from finback.weights.tensors import Extent, TensorInfo, TensorReader
from support.stages import capacity_for, logits_of, place_layers
from support.waiting import PATIENCE


def open_with(path, engram_bytes):
    checkpoint = open_checkpoint(path)
    placement = place_layers(checkpoint, "cpu", range(5), engram_bytes=engram_bytes)
    return closing(LocalStage(checkpoint, placement, capacity_for(128)))


@pytest.mark.parametrize("rows", [0, 7, 10_000])
def test_a_cache_of_any_size_gives_the_files_rows_to_several_threads(v41_tiny, rows):
    table, _ = open_checkpoint(v41_tiny).require_tables(range(5))
    with TensorReader() as files:
        stored = files.read(table).reshape(table.shape[0], -1)

    def gather(seed):
        numbers = np.random.default_rng(seed).integers(len(stored), size=40, dtype=np.int32)
        cache.gather(numbers, out := np.empty((40, 264), np.uint8))
        return np.array_equal(out, stored[numbers])

    with RowReader([table]) as files, ThreadPoolExecutor(3) as askers:
        cache = RowCache(table, rows * 268, files)
        assert all(askers.map(gather, range(9)))
        with mock.patch.object(files, "read_rows", wraps=files.read_rows) as read_rows:
            assert gather(0)
    assert read_rows.called == (rows < len(stored))


@pytest.mark.parametrize("system", ["as it is", "with larger sectors", "without queues"])
def test_scattered_rows_are_read_from_every_kind_of_table(tmp_path, monkeypatch, caplog, system):
    if system == "with larger sectors":
        monkeypatch.setattr(reader, "SECTOR", 8)
    elif system == "without queues":
        monkeypatch.setattr(aio, "_CALLS", {})
    random, path, count = np.random.default_rng(0), tmp_path / "table", reader.OWN_ROWS + 52
    path.write_bytes(random.bytes(40 + count * 264))  # it ends inside a sector
    whole = Extent(path, 40, count * 264)
    apart = JoinedRows(whole.part(0, count * 256), whole.part(count * 256, count * 8))
    for source in (whole, apart, Mxfp8Rows(whole)):
        table = TensorInfo("table", FP8_ROW, (count, 256), (source,))
        with TensorReader() as plain, RowReader([table]) as rows:
            stored = plain.read(table).reshape(count, -1)
            for numbers in ([count - 1, 0, 5], *map(random.permutation, (700, count))):
                assert np.array_equal(rows.read_rows(table, np.int32(numbers)), stored[numbers])
    assert ("read one by one" in caplog.text) == (system == "without queues")


def test_a_decode_steps_rows_do_not_queue_behind_a_prompts(v41_tiny):
    table, _ = open_checkpoint(v41_tiny).require_tables(range(5))
    numbers, prompt_read = np.zeros(MAX_GRAPH_TOKENS * 24, np.int32), threading.Event()
    with RowReader([table]) as rows:
        prompts = [rows._threads.submit(prompt_read.wait, PATIENCE) for _ in range(reader.THREADS)]
        rows.read_rows(table, numbers)
        overtook = not any(each.done() for each in prompts)
        prompt_read.set()
    assert overtook


def test_tables_in_ram_and_on_the_disk_give_the_same_bits(v41_tiny):
    logits = []
    for engram_bytes in (2**30, 2000):
        with open_with(v41_tiny, engram_bytes) as stage:
            logits.append(logits_of(stage, list(range(30, 50)), 9))
    assert torch.equal(*logits)


def test_a_table_that_was_cut_short_fails_the_step(v41_tiny, tmp_path):
    path = shutil.copy(v41_tiny, tmp_path / "copy.gguf")
    _, last = open_checkpoint(path).require_tables(range(5))
    with open_with(path, 0) as stage:
        os.truncate(path, last.offset)
        with pytest.raises(ModelFileError, match="cut short"):
            logits_of(stage, [5, 6, 7])
