"""Loading onto a GPU that shares the host's RAM leaves no second copy in the page cache."""

import ctypes
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from finback.hardware.assumed import assume
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.stage import assemble
from finback.stage.loading import reader
from finback.weights.checkpoint import open_checkpoint
from finback.weights.tensors import TensorReader, evict_files

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")


def is_cached(tensor):
    """Whether the page cache holds the middle of a tensor. Asking reads nothing."""
    page = (tensor.offset + tensor.nbytes // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    mapped, state = reader.map_file(tensor.path, page, 1), ctypes.c_ubyte()
    start, size = ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(1)
    assert ctypes.CDLL(None).mincore(start, size, ctypes.byref(state)) == 0
    return bool(state.value & 1)


@pytest.fixture
def cached(mini_q2, tmp_path):
    """A model that is all in the page cache, and its largest tensor."""
    path = shutil.copy(mini_q2, tmp_path / "model.gguf")
    checkpoint = open_checkpoint(path)
    tensor = max(checkpoint.tensors.values(), key=lambda each: each.nbytes)
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if is_cached(tensor):
            pytest.skip("this file system keeps its files in RAM")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # so it is read in small pages
        file.read()
    assert is_cached(tensor)
    return checkpoint, tensor


@pytest.mark.parametrize("shared", [True, False])
def test_a_tensor_leaves_the_page_cache_once_it_is_uploaded(cached, monkeypatch, shared):
    _, tensor = cached
    empty = torch.empty
    monkeypatch.setattr(reader, "shares_host_ram", lambda _: shared)
    monkeypatch.setattr(
        torch, "empty", lambda *size, pin_memory=False, **rest: empty(*size, **rest)
    )
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    with TensorReader() as files, ThreadPoolExecutor(2) as threads:
        data = reader._Uploader(torch.device("cpu"), files, threads).read(tensor)
        assert is_cached(tensor) != shared
        assert data.numpy().tobytes() == files.read(tensor).tobytes()


@pytest.mark.parametrize("shared", [True, False])
def test_the_file_leaves_the_page_cache_before_a_stage_allocates(cached, monkeypatch, shared):
    checkpoint, tensor = cached
    seen = []
    monkeypatch.setattr(assemble, "shares_host_ram", lambda _: shared)
    monkeypatch.setattr(assemble, "Pipeline", list)
    monkeypatch.setattr(
        assemble, "LocalStage", lambda *_, **__: seen.append(is_cached(tensor)) or mock.Mock()
    )
    assemble.open_stages(checkpoint, plan(checkpoint, assume(["cpu=8"]), Options()))
    assert seen == [not shared]


def test_a_file_that_has_gone_is_left_for_the_reader_to_name(tmp_path):
    evict_files([tmp_path / "absent.gguf"])
