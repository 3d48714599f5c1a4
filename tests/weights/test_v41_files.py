"""V4.1 is one model in llama.cpp's layout, in DeepSeek's and in antirez's."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from finback.cli.main import main
from finback.core.errors import ModelFileError
from finback.ops.reference.blocks import Decoder
from finback.weights.checkpoint import open_checkpoint
from finback.weights.engram import token_classes
from finback.weights.formats import BF16, F32, IQ4_NL, MXFP8, Format
from finback.weights.tensors import TensorReader
from support.golden import F32_PLAIN, against_golden, load_golden
from support.layouts import random_model, write_official
from support.stages import logits_of, open_stage, text
from support.v41_layouts import (
    TABLE,
    in_f32,
    llama_cpp_keys,
    llama_cpp_tensors,
    random_v41,
    write_parts,
    write_tensors,
)
from support.vocabularies import real_vocabulary

SHARED_TABLE = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"


@pytest.fixture(scope="module")
def mini(v41_mini):
    return open_checkpoint(v41_mini)


@pytest.fixture(scope="module")
def keys(mini):
    return llama_cpp_keys(mini)


@pytest.fixture(scope="module")
def tensors(mini):
    return llama_cpp_tensors(mini)


@pytest.fixture
def parts(tmp_path, keys, tensors):
    return write_parts(tmp_path / "IQ1_M", keys, tensors)


@pytest.fixture(scope="module")
def model(mini):
    return random_v41(mini)


@pytest.fixture(scope="module")
def official(model, tmp_path_factory):
    tower = {"vision.norm.weight": ("BF16", np.ones(8, np.uint16))}
    tower["image_start"] = "F32", np.ones(8, np.float32)
    return write_official(tmp_path_factory.mktemp("official"), model, model.stored | tower)


def decoded(tensor):
    with TensorReader() as reader:
        rows = torch.from_numpy(reader.read(tensor)).view(
            -1, tensor.format.nbytes(tensor.shape[-1:])
        )
    return Decoder(rows.device).decode(tensor.format, rows).view(tensor.shape).numpy()


def tables_of(path):
    checkpoint = open_checkpoint(path)
    return [decoded(each) for each in checkpoint.require_tables(range(checkpoint.config.layers))]


def assert_same_tables(path, mini):
    for found, expected in zip(tables_of(path), tables_of(mini.path), strict=True):
        assert np.array_equal(found, expected)


def logits(path, tokens):
    with open_stage(path, ctx=768, roundings=False) as stage:
        return logits_of(stage, tokens)


@pytest.mark.parametrize("table_format", [MXFP8, BF16], ids=lambda format: format.name)
def test_llama_cpps_layout_in_parts_has_antirezs_logits(mini, keys, tmp_path, table_format):
    paths = write_parts(tmp_path, keys, llama_cpp_tensors(mini, table_format))
    assert open_checkpoint(paths[-1]).config == mini.config
    assert_same_tables(tmp_path, mini)
    assert torch.equal(logits(paths[1], text(6)), logits(mini.path, text(6)))


@pytest.mark.long
def test_llama_cpps_layout_meets_the_golden(mini, keys, tmp_path, decode_once):
    path = write_tensors(tmp_path / "model.gguf", keys, llama_cpp_tensors(mini, BF16))
    golden = load_golden("v41-mini")
    assert against_golden(logits(path, golden["tokens"].tolist()), golden, "plain").within(
        F32_PLAIN
    )


@pytest.mark.parametrize("format", [IQ4_NL, Format("Q4_0", 2, 32, 18)], ids=lambda f: f.name)
def test_a_quantised_table_is_cut_at_each_layers_first_row(keys, tensors, tmp_path, format):
    shape = tensors[TABLE][1]
    blocks = np.random.default_rng(0).integers(0, 64, format.nbytes(shape), np.uint8)
    path = write_tensors(tmp_path / "model.gguf", keys, tensors | {TABLE: (format, shape, blocks)})
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(format.type_id))
    assert np.array_equal(np.concatenate(tables_of(path)).ravel(), expected)


def test_a_table_of_the_same_type_id_without_scales_is_not_taken_for_mxfp8(parts, tensors):
    shape = tensors[TABLE][1]
    unscaled = Format("F8_E4M3", MXFP8.type_id, 1, 1), shape, np.full(shape, 0x38, np.uint8)
    write_tensors(parts[-1], {}, {TABLE: unscaled})
    with pytest.raises(ModelFileError, match=f"{TABLE}' is stored as"):
        open_checkpoint(parts[0])


@pytest.mark.parametrize("split", [{}, {"split.no": 8, "split.count": 9, "split.tensors.count": 1}])
def test_the_table_may_come_from_another_quants_set(mini, parts, tensors, split):
    write_tensors(parts[-1], split, {TABLE: tensors[TABLE]})
    assert_same_tables(parts[0], mini)


@pytest.mark.parametrize("above", [0, 1])
def test_a_table_under_a_name_of_its_own_is_found(mini, parts, above):
    table = parts[-1].rename(parts[-1].parents[above] / SHARED_TABLE)
    assert_same_tables(parts[0].parent, mini)
    with pytest.raises(ModelFileError, match=r"only V4\.1's Engram tables"):
        open_checkpoint(table)
    shutil.copy(table, table.with_name("engram-Q5_K.gguf"))
    with pytest.raises(ModelFileError, match=r"00004-of-00004.*does not exist.*link to that file"):
        open_checkpoint(parts[0])


def test_a_table_does_not_stand_in_for_a_part_with_weights(parts):
    parts[-1].rename(parts[-1].with_name(SHARED_TABLE))
    parts[-2].unlink()
    with pytest.raises(ModelFileError, match=r"00003-of-00004.*does not exist"):
        open_checkpoint(parts[0])


def test_a_table_of_another_shape_is_refused_by_name(parts, tensors):
    format, (rows, width), data = tensors[TABLE]
    write_tensors(parts[-1], {}, {TABLE: (format, (rows - 1, width), data[:-1])})
    with pytest.raises(
        ModelFileError, match=rf"00004-of-00004.*{TABLE} has the shape \[{rows - 1}"
    ):
        open_checkpoint(parts[0])


def test_a_table_that_is_cut_short_is_refused(parts):
    parts[-1].write_bytes(parts[-1].read_bytes()[:-100])
    with pytest.raises(ModelFileError, match=r"00004-of-00004.*truncated: 100 of"):
        open_checkpoint(parts[0])


def test_a_part_that_names_another_checkpoint_is_refused(keys, tensors, tmp_path):
    paths = write_parts(tmp_path, keys | {"general.source.revision": "new"}, tensors)
    write_tensors(paths[-1], {"general.source.revision": "old"}, {TABLE: tensors[TABLE]})
    with pytest.raises(ModelFileError, match=r"00004-of-00004.*revision is 'old', not 'new'"):
        open_checkpoint(paths[0])


def test_a_file_from_before_llama_cpps_support_is_refused(keys, tensors, tmp_path):
    early = {key.replace(".ple.", ".engram."): value for key, value in keys.items()}
    with pytest.raises(ModelFileError, match=r"fork of llama\.cpp, from before.*finback pull"):
        open_checkpoint(write_tensors(tmp_path / "model.gguf", early, tensors))


def test_check_reads_the_tables_too(parts, capsys):
    assert main(["check", str(parts[0])]) == 0
    assert "  Engram  FP8_ROW " in capsys.readouterr().out
    data = bytearray(parts[-1].read_bytes())
    data[-MXFP8.block_bytes] = 255
    parts[-1].write_bytes(data)
    assert main(["check", str(parts[0])]) == 1
    assert "blk.4.engram_embd.weight has a NaN or infinite FP8_ROW scale" in capsys.readouterr().out


def test_safetensors_give_every_value_and_derive_the_hash_constants(mini, model, official):
    checkpoint = open_checkpoint(official)
    assert checkpoint.config == mini.config
    assert checkpoint.vocabulary.chat_format == mini.vocabulary.chat_format
    assert checkpoint.tensors.keys() == {tensor.name for tensor in mini.require_declared()}
    values = model.values | {name: each for name, (_, _, each) in in_f32(model.values).items()}
    for tensor in checkpoint.require_declared():
        assert np.array_equal(decoded(tensor), values[tensor.name]), tensor.name


def test_safetensors_have_the_logits_of_their_values_in_a_gguf(model, official, keys, tmp_path):
    plain = write_tensors(tmp_path / "model.gguf", keys, in_f32(model.values))
    assert open_checkpoint(plain).tensors["blk.1.engram_kv.weight"].format == F32
    torch.testing.assert_close(logits(official, text(6)), logits(plain, text(6)))


def test_deepseeks_vocabulary_has_the_published_classes():
    classes = token_classes(real_vocabulary().tokens)
    assert max(classes) + 1 == 99_092
    assert [classes[token] for token in (0, 671, 6102, 294, 8760)] == [0, 237, 5095, 251, 7208]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engram_compressed_vocab_size", 500),
        ("engram_vocab_size", 2**30),
        ("engram_layer_ids", [-1, 4]),
        ("engram_layer_ids", [1, 10]),
        ("engram_n_heads", None),
        ("candidate_block_size", 16),
    ],
)
def test_a_setting_that_would_read_other_rows_is_refused_by_name(official, tmp_path, name, value):
    settings = json.loads((official / "config.json").read_text())
    settings["text_config"][name] = value
    (tmp_path / "config.json").write_text(json.dumps(settings))
    shutil.copy(official / "tokenizer.json", tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelFileError, match=rf"config\.json: .*{name} is "):
        open_checkpoint(tmp_path)


def test_a_shard_of_v4_among_those_of_v41_is_refused_by_name(official, tmp_path):
    folder = shutil.copytree(official, tmp_path / "mixed")
    theirs = sorted(write_official(tmp_path / "v4", random_model()).glob("*.safetensors"))[2]
    ours = sorted(folder.glob("*.safetensors"))[2]
    shutil.copy(theirs, ours)
    with pytest.raises(ModelFileError, match=rf"{ours.name}: this is a part of another model"):
        open_checkpoint(folder)
