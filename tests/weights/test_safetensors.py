"""Folders of safetensors: what is ordinary works, and what is damaged is named."""

import contextlib
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.core.errors import DeviceError, ModelFileError
from finback.core.units import GIB
from finback.hardware.devices import Hardware
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.checkpoint import open_checkpoint
from finback.weights.tensors import TensorReader
from support.layouts import INDEX, as_converted, write_gguf, write_official, write_safetensors

LAYER_1 = "model-00003-of-00006.safetensors"


def whole(path):
    checkpoint = open_checkpoint(path)
    return checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)


@pytest.fixture(scope="module")
def original(small, tmp_path_factory):
    return write_official(tmp_path_factory.mktemp("official"), small)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "mon modèle")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_table(path):
    with path.open("rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.read()


def write_table(path, table, data):
    header = json.dumps(table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def edit_entry(**fields):
    def edit(path):
        table, data = read_table(path)
        table["layers.1.attn.wq_a.weight"] |= fields
        write_table(path, table, data)

    return edit


def test_any_of_its_files_opens_the_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "LINK.SAFETENSORS").symlink_to(folder / LAYER_1)
    names = [folder.name, *(f"{folder.name}/{name}" for name in (LAYER_1, INDEX, "config.json"))]
    for name in (*names, "LINK.SAFETENSORS"):
        assert open_checkpoint(f"~/{name}").name == "mon modèle"
        assert whole(f"~/{name}") == whole(folder)


def test_a_read_only_snapshot_of_links_in_the_hubs_cache(folder, tmp_path):
    snapshot = tmp_path / "models--deepseek-ai--DeepSeek-V4-Flash" / "snapshots" / "9e165c3"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(folder.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(tmp_path / f"blob{number}"))
    snapshot.chmod(0o555)
    assert open_checkpoint(snapshot / LAYER_1).name == "DeepSeek-V4-Flash"
    assert {tensor.path.parent for tensor in whole(snapshot)} == {snapshot}
    snapshot.chmod(0o755)


def test_json_may_come_from_windows_and_the_index_may_be_absent(folder, original):
    (folder / INDEX).unlink()
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(folder).config == open_checkpoint(original).config
    assert len(whole(folder)) == len(whole(original))


def test_tied_embeddings_and_spare_rows(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True, vocab_size=386)
    checkpoint = open_checkpoint(folder)
    head, embedding = (checkpoint.tensors[f"{name}.weight"] for name in ("output", "token_embd"))
    assert head.sources == embedding.sources
    assert checkpoint.vocabulary.tokens[384:] == ("[PAD384]", "[PAD385]")


def test_another_way_to_split_text_is_reported(folder, caplog):
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "ByteLevel"})
    open_checkpoint(folder)
    assert "not as tokenizer.json asks" in caplog.text


def test_a_tensor_at_an_odd_offset_is_not_mapped(folder, small):
    table, data = read_table(folder / LAYER_1)
    header = json.dumps(table).encode()
    header += b" " * (1 + -len(header) % 8)
    (folder / LAYER_1).write_bytes(len(header).to_bytes(8, "little") + header + data)
    tensor = open_checkpoint(folder).tensors[name := "blk.1.hc_attn_fn.weight"]
    assert not tensor.in_place
    with TensorReader() as reader:
        assert reader.read(tensor).tobytes() == small.values[name].tobytes()


def test_only_a_stage_that_needs_a_missing_shard_is_refused(folder):
    (folder / LAYER_1).unlink()
    assert open_checkpoint(folder).require(range(2, 4), embedding=False, head=True)
    with pytest.raises(ModelFileError, match=f"{LAYER_1}: the file does not exist"):
        whole(folder)


def test_assembled_weights_count_against_the_hosts_memory(small, folder, tmp_path):
    mapped = open_checkpoint(write_gguf(tmp_path / "model.gguf", small, as_converted))
    options = Options(devices=["cpu"], ctx=256, chunk=64, max_streams=1)

    def planned(checkpoint, free=GIB * 64):
        return plan(checkpoint, Hardware(host_free=free), options).stages[0].bytes

    def assembled(path):
        return sum(tensor.nbytes for tensor in whole(path) if not tensor.in_place)

    official = open_checkpoint(folder)
    assert planned(official) - planned(mapped) == assembled(folder) - assembled(mapped.path) > 0
    with pytest.raises(DeviceError, match="does not fit"):
        planned(official, free=planned(mapped) * 8 // 7 + 8)
    assert (official.pinnable_files, mapped.pinnable_files) == ((), (mapped.path,))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: os.truncate(path, 5), "ends inside its header, after 5 bytes"),
        (lambda path: os.truncate(path, 900), "ends inside its header, after 900 bytes"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated: 1 of its"),
        (lambda path: os.truncate(path, path.stat().st_size - 70000), "truncated: 70,000 of its"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: path.write_text("<!DOCTYPE html><p>429</p>"), "a web page"),
        (lambda path: path.write_text("GGUF" + "x" * 99), "not a safetensors file"),
        (lambda path: path.write_bytes((99999).to_bytes(8, "little") + b'{"a":' * 20000), "JSON"),
        (lambda path: write_safetensors(path, {"x": ("F32", [1])}), "part of another model"),
        (edit_entry(data_offsets=[0, 128 * 128]), "overlap"),
        (edit_entry(data_offsets=[-128 * 128, 0]), "header is damaged"),
        (edit_entry(shape=[2**40, 2**40]), "header is damaged"),
        (edit_entry(shape=None), "header is damaged"),
        (edit_entry(shape=[64, 256]), r"wq_a\.scale.*shape \[1, 1\].*call for.*\[1, 2\]"),
        (edit_entry(dtype="F8_E5M2"), "stored as 'F8_E5M2' with scales"),
    ],
)
def test_a_damaged_shard_is_named(folder, damage, cause):
    damage(folder / LAYER_1)
    with pytest.raises(ModelFileError, match=f"{LAYER_1}: .*{cause}"):
        whole(folder)


def test_an_absurd_length_takes_bounded_memory(folder):
    for name, start in ((LAYER_1, (2**33).to_bytes(8, "little") + b"{"), ("config.json", b"{")):
        (folder / name).write_bytes(start)
        os.truncate(folder / name, 2**34)
        tracemalloc.start()
        try:
            with pytest.raises(ModelFileError, match=f"{name}: .*(claims to take|larger than)"):
                open_checkpoint(folder)
            assert tracemalloc.get_traced_memory()[1] < 64 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("attn.wkv.scale", None, "stored as 'F8_E4M3' without scales"),
        ("ffn.experts.3.w1.weight", None, "lacks expert 3"),
        ("ffn.experts.7.w1.weight", None, r"has the shape \[7, 256, 128\]"),
        ("ffn.experts.3.w1.scale", ("F8_E4M3", np.zeros((256, 8), "u1")), "MXFP4 weights call for"),
        ("attn_norm.weight", ("F32", np.zeros(64, "f4")), r"has the shape \[64\]"),
        ("input_layernorm.weight", ("F32", np.zeros(128, "f4")), "is also in"),
    ],
)
def test_a_faulty_tensor_is_named(small, tmp_path, name, tensor, cause):
    stored = {
        key: each for key, each in (small.stored | {f"layers.1.{name}": tensor}).items() if each
    }
    with pytest.raises(ModelFileError, match=rf"\.safetensors: tensor .*{cause}"):
        whole(write_official(tmp_path, small, stored))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", None, "does not exist"),
        ("config.json", {"model_type": "deepseek_v42"}, r"'deepseek_v42'.*finback pull"),
        ("config.json", {"quantization_config": {"quant_method": "exl3"}}, "by 'exl3'"),
        ("config.json", {"quantization": {"bits": 4}}, "by 'MLX'"),
        ("config.json", {"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid'"),
        ("config.json", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("config.json", {"hidden_size": None}, "hidden_size is missing"),
        ("config.json", {"num_hidden_layers": 2**30}, "compress_ratios is"),
        ("config.json", {"vocab_size": 2**30}, "vocab_size is"),
        ("config.json", {"rope_scaling": {"type": "linear"}}, r"rope_scaling\.type is 'linear'"),
        ("config.json", {"mlp_layer_types": ["moe", "hash_moe"]}, "mlp_layer_types is"),
        ("config.json", {"eos_token_id": [1, 2]}, "eos_token_id is"),
        ("tokenizer.json", None, "does not exist.*Copy it"),
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "needs 'BPE'"),
        ("tokenizer.json", {"added_tokens": [{"id": 384, "content": "x", "special": 1}]}, "id 384"),
        (INDEX, {"weight_map": {"embed.weight": "../model.safetensors"}}, "no file of its own"),
    ],
)
def test_settings_are_refused_under_their_own_names(folder, file, changes, cause):
    if changes:
        edit_json(folder / file, **changes)
    else:
        (folder / file).unlink()
    with pytest.raises(ModelFileError, match=f"{file}: .*{cause}"):
        open_checkpoint(folder)


@pytest.fixture(scope="module")
def scratch(original, tmp_path_factory):
    return shutil.copytree(original, tmp_path_factory.mktemp("fuzz") / "model")


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 128, 10**400, 0.5, 1e300, "", "F32", "I8", "yarn"]),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.just("compress"), items),
    max_leaves=3,
)
SAVED_KEYS = ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"]


@settings(max_examples=150)
@given(st.data())
def test_corrupted_json_loads_or_is_refused_but_never_crashes(original, scratch, data):
    name = data.draw(st.sampled_from([LAYER_1, LAYER_1, "config.json", "tokenizer.json", INDEX]))
    source = original / name
    document, rest = (
        read_table(source) if name == LAYER_1 else (json.loads(source.read_text()), b"")
    )
    document = dict.fromkeys(SAVED_KEYS if name == "config.json" else ()) | document
    node = document
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = data.draw(JSON_VALUES)
    if rest:
        write_table(scratch / name, document, rest)
    else:
        (scratch / name).write_text(json.dumps(document))
    try:
        with contextlib.suppress(ModelFileError), TensorReader() as reader:
            for tensor in whole(scratch):
                if tensor.path.name == name:
                    assert len(reader.read(tensor, tensor.nbytes - 1)) == 1
    finally:
        shutil.copy(source, scratch / name)
