import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.core.errors import ModelFileError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.gguf.header import read_header
from support.gguf_files import listing, pack, write_hollow


def string(text):
    return struct.pack("<Q", len(text)) + text


def start(tensors=0, keys=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys)


def one_key(kind, payload):
    return start(keys=1) + string(b"key") + struct.pack("<I", kind) + payload


def test_reads_every_value_type_that_the_gguf_package_writes(tmp_path):
    values = {
        "uint8": 255,
        "int8": -128,
        "uint16": 65535,
        "int16": -32768,
        "uint32": 2**32 - 1,
        "int32": -(2**31),
        "uint64": 2**64 - 1,
        "int64": -(2**63),
        "float32": 0.25,
        "float64": 0.1,
        "bool": True,
        "string": "naïve 鲸",
    }
    writer = gguf.GGUFWriter(tmp_path / "all.gguf", "test")
    writer.add_custom_alignment(128)
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("strings", ["a", "", "ç"])
    writer.add_array("floats", [1.5, -2.0])
    matrix = np.arange(6, dtype="<f4").reshape(2, 3)
    writer.add_tensor("first", np.zeros(5, np.float16))
    writer.add_tensor("second", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    header = read_header(tmp_path / "all.gguf")
    assert {kind: header.metadata[kind] for kind in values} == values
    assert header.metadata["strings"] == ("a", "", "ç")
    assert header.metadata["floats"] == (1.5, -2.0)
    second = header.tensors[1]
    assert (second.name, second.shape, second.offset) == ("second", (2, 3), 128)
    data = (tmp_path / "all.gguf").read_bytes()[header.data_start + second.offset :]
    assert data.startswith(matrix.tobytes())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer"),
        (b"\n<!DOCTYPE html>\n<title>404</title>", "a web page"),
        (string(b'{"weight": {}}'), "a safetensors file"),
        (b"PK\x03\x04\x1b[2J", r"not a GGUF file: it begins with b'PK\\x03\\x04\\x1b"),
        (start(version=1), "GGUF version 1"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), "big-endian"),
        (start()[:10], "ends inside its header, after 10 bytes"),
        (one_key(8, string(b"\xff")), "not UTF-8"),
        (start(tensors=800_000), "claims 800,000 tensors"),
        (one_key(13, b""), "invalid type 13"),
        (one_key(9, struct.pack("<IQ", 9, 1)), "invalid type 9"),
        (start(keys=2) + (string(b"key") + struct.pack("<IB", 0, 1)) * 2, "key 'key' twice"),
        (start(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is 0"),
    ],
)
def test_names_what_is_wrong_with_a_file(tmp_path, content, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match=cause) as refusal:
        open_checkpoint(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    "content",
    [
        start(tensors=2**60),
        start(keys=2**31),
        start(keys=1) + struct.pack("<Q", 2**33),
        one_key(9, struct.pack("<IQ", 0, 2**33)),
        one_key(9, struct.pack("<IQ", 8, 2**30)),
        start(tensors=1) + string(b"tensor") + struct.pack("<I", 2**30),
    ],
)
def test_absurd_counts_take_bounded_memory_even_in_a_file_that_could_hold_them(tmp_path, content):
    path = tmp_path / "model.gguf"
    with path.open("wb") as file:
        file.write(content)
        file.truncate(2**34)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match="header is damaged"):
            open_checkpoint(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 << 20


def test_arrays_that_are_absurd_only_together_are_refused(tmp_path):
    array = struct.pack("<IIQ", 9, 0, 600_000) + bytes(600_000)
    path = tmp_path / "model.gguf"
    path.write_bytes(start(keys=2) + string(b"one") + array + string(b"two") + array)
    with pytest.raises(ModelFileError, match="claims 600,000 more items"):
        open_checkpoint(path)


@pytest.fixture(scope="module")
def scratch_model(tmp_path_factory):
    metadata, tensors = listing()
    path = write_hollow(tmp_path_factory.mktemp("fuzz") / "model.gguf", metadata, pack(tensors))
    return path, path.read_bytes()[: read_header(path).data_start]


@settings(max_examples=150)
@given(st.data())
def test_a_corrupted_header_loads_or_is_refused_but_never_crashes(scratch_model, data):
    path, header = scratch_model
    # The vocabulary in the middle is most of the bytes and the least of the logic.
    keys, table = st.integers(0, 2500), st.integers(len(header) - 11000, len(header) - 1)
    corrupted = bytearray(header)
    for position in data.draw(st.lists(keys | table, min_size=1, max_size=3)):
        corrupted[position] = data.draw(st.integers(0, 255))
    with path.open("r+b") as file:
        file.write(corrupted)
    try:
        checkpoint = open_checkpoint(path)
        tensors = checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)
    except ModelFileError:
        return
    assert all(tensor.offset + tensor.nbytes <= path.stat().st_size for tensor in tensors)
