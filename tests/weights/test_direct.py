"""Reads that bypass the page cache, on real files."""

import errno
import fcntl
import mmap
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.core.errors import ModelFileError
from finback.weights import direct
from finback.weights.direct import BLOCK, DirectReader
from finback.weights.formats import F16
from finback.weights.tensors import Extent, TensorInfo

OFFSET, SIZE = 96, 5 * BLOCK + 200  # so the tensor, and the file, end inside a block
DATA = np.random.default_rng(0).integers(0, 256, OFFSET + SIZE, np.uint8)


def write_tensor(folder):
    path = folder / "weights"
    path.write_bytes(DATA.tobytes())
    return TensorInfo("weights", F16, (SIZE // 2,), (Extent(path, OFFSET, SIZE),))


@pytest.fixture(scope="module")
def tensor(tmp_path_factory):
    return write_tensor(tmp_path_factory.mktemp("direct"))


def pages():
    return np.frombuffer(mmap.mmap(-1, 8 * BLOCK), np.uint8)


edges = st.sampled_from([0, BLOCK - OFFSET, 3 * BLOCK - OFFSET, SIZE]) | st.integers(0, SIZE)


@given(edges, edges, st.sampled_from([0, 0, 8]))
def test_any_range_is_read_and_nothing_beside_it_is_written(tensor, one, other, misplaced):
    start, size = min(one, other), abs(one - other)
    memory, first = pages(), BLOCK + (OFFSET + start) % BLOCK + misplaced
    expected = np.zeros_like(memory)
    expected[first : first + size] = DATA[OFFSET + start :][:size]
    with pytest.MonkeyPatch.context() as monkeypatch, DirectReader() as reader:
        monkeypatch.setattr(direct, "BOUNCE_BYTES", 2 * BLOCK)
        reader.read_into(memory[first : first + size], tensor, start)
    assert np.array_equal(memory, expected)


def test_an_aligned_buffer_is_filled_by_one_direct_read(tensor, monkeypatch):
    try:
        os.close(os.open(tensor.path, os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        pytest.skip("the temporary folder refuses direct reads")
    flags, preadv = [], os.preadv

    def recorded(descriptor, *args):
        flags.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        return preadv(descriptor, *args)

    monkeypatch.setattr(os, "preadv", recorded)
    with DirectReader() as reader:
        reader.read_into(pages()[OFFSET:][:SIZE], tensor)
        assert (flags, reader.refused) == ([os.O_DIRECT], False)


@pytest.mark.parametrize("refused", ["the flag", "the read"])
def test_a_refusal_is_logged_once_and_the_reads_go_on(tensor, refused, monkeypatch, caplog):
    control, preadv = fcntl.fcntl, os.preadv

    def refusing_flag(descriptor, command, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    def refusing_read(descriptor, *args):
        if control(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, *args)

    patch = (
        (fcntl, "fcntl", refusing_flag) if refused == "the flag" else (os, "preadv", refusing_read)
    )
    monkeypatch.setattr(*patch)
    with DirectReader() as reader:
        assert all(np.array_equal(reader.read(tensor), DATA[OFFSET:]) for _ in range(2))
    assert caplog.text.count("are refused (Invalid argument)") == 1


@pytest.mark.parametrize("length", [0, 2 * BLOCK, OFFSET + SIZE - 1])
@pytest.mark.parametrize("misplaced", [0, 8])
def test_a_file_that_has_shrunk_is_an_error(tmp_path, length, misplaced):
    tensor = write_tensor(tmp_path)
    os.truncate(tensor.path, length)
    with DirectReader() as reader, pytest.raises(ModelFileError, match="cut short"):
        reader.read_into(pages()[OFFSET + misplaced :][:SIZE], tensor)
