"""V4.1's hyper-parameters and tensors, from antirez's layout."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from finback.cli.main import main
from finback.core.errors import ModelFileError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.gguf.header import read_header
from finback.weights.gguf.metadata import read_config
from finback.weights.gguf.v41_antirez import translate_keys
from finback.weights.identity import part_identities
from finback.weights.synth.v41 import V41_PRESETS, describe_v41, v41_config
from finback.weights.tensors import TensorReader

# The independent generator's files. The golden logits were computed from the first.
V41_MINI = "b78ef1671c538a06450eaa2fc935c2023c46f4fbae1f5284490fa1a18248c557"
RESIZED = "856308abac0fa967c13b6d118fc33dde2cd606fd1d04278054e44a37ce126eab"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def flash():
    preset = replace(V41_PRESETS["v41-flash"], vocab=1024)
    return v41_config(describe_v41(preset), preset.vocab)


def test_synth_writes_the_bytes_of_the_independent_generator(v41_mini, tmp_path):
    assert sha256(v41_mini) == V41_MINI
    path = tmp_path / "resized.gguf"
    sizes = ["--experts", "7", "--buckets", "30", "--seed", "3"]
    assert main(["synth", "v41-mini", str(path), *sizes]) == 0
    assert sha256(path) == RESIZED


def test_synth_makes_distinct_experts_when_they_outnumber_a_matrixs_blocks(tmp_path):
    path = tmp_path / "model.gguf"
    assert main(["synth", "v41-mini", str(path), "--experts", "384"]) == 0
    gates, _, _ = open_checkpoint(path).routed_experts(0)
    with TensorReader() as reader:
        assert len({expert.tobytes() for expert in reader.read(gates).reshape(384, -1)}) == 384


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mini", "--experts", "8"], "--experts is for the v41 presets"),
        (["v41-mini", "--experts", "5"], "--experts takes 6 to"),
        (["v41-mini", "--buckets", "0"], "--buckets takes 2 to"),
        (["v41-mini", "--mix", "q3-k"], "not whole Q3_K blocks"),
    ],
)
def test_synth_refuses_sizes_that_make_no_model(tmp_path, capsys, arguments, cause):
    assert main(["synth", arguments[0], str(tmp_path / "model.gguf"), *arguments[1:]]) != 0
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_flashs_layers_share_as_deepseeks_do(flash):
    specs = [flash.layer(index) for index in range(flash.layers)]
    encoder = [None] * 2 + [2] * 6 + [8] * 6 + [14] * 6
    assert [spec.kv_from for spec in specs] == encoder + [20] * 20
    assert [spec.top_k_from for spec in specs] == encoder + [n // 4 * 4 for n in range(20, 40)]
    assert [spec.candidates_from for spec in specs] == [None] * 24 + [20] * 16
    assert [n for n, spec in enumerate(specs) if spec.attention.has_compressor] == [2, 8, 14, 20]
    tables = {n: spec.engram.rows for n, spec in enumerate(specs) if spec.engram}
    assert tables == {1: 384_006_168, 14: 384_016_682}


def test_only_the_bias_for_images_is_unused_and_tables_are_no_weights(v41_mini):
    checkpoint, every = open_checkpoint(v41_mini), range(10)
    weights = checkpoint.require(every, embedding=True, head=True)
    tables = checkpoint.require_tables(every)
    assert [table.name for table in tables] == [f"blk.{n}.engram_embd.weight" for n in (1, 4)]
    unused = checkpoint.tensors.keys() - {tensor.name for tensor in weights + tables}
    assert unused == {f"blk.{n}.exp_probs_b_vl.bias" for n in every}


def test_engrams_gate_is_the_product_of_its_stored_gains(v41_mini):
    header, data = read_header(v41_mini), v41_mini.read_bytes()
    q, k = (
        np.frombuffer(data, "<f4", 4 * 256, header.data_start + entry.offset)
        for entry in header.tensors
        if entry.name in ("blk.4.engram_q_norm.weight", "blk.4.engram_k_norm.weight")
    )
    with TensorReader() as reader:
        gate = reader.read(open_checkpoint(v41_mini).tensors["blk.4.engram_gate.weight"])
    assert np.array_equal(gate.view("<f4"), q * k)


def test_the_padding_is_a_class_in_antirezs_keys_and_a_token_in_llama_cpps(v41_mini):
    """Token 2 has class 2 in the published files, which would hide a mix-up of the two."""
    metadata = dict(read_header(v41_mini).metadata)
    classes = metadata["deepseek41.engram.token_map"][::-1]
    keys, _ = translate_keys(metadata | {"deepseek41.engram.token_map": classes})
    assert keys["deepseek41.engram.pad_token_id"] == 1021
    assert read_config(keys, 1024).engram.pad_class == 2


def test_another_table_is_another_layer(v41_mini, tmp_path):
    table = open_checkpoint(v41_mini).tensors["blk.4.engram_embd.weight"]
    data = bytearray(v41_mini.read_bytes())
    data[table.offset : table.offset + table.nbytes] = bytes(table.nbytes)
    (tmp_path / "other.gguf").write_bytes(data)
    one, other = (part_identities(open_checkpoint(p)) for p in (v41_mini, tmp_path / "other.gguf"))
    assert [name for name in one if one[name] != other[name]] == ["layer 4"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", (0, 0, 4, 4, 4, 4, 1, 1, 1, 1)),
        ("kv_source_layer_ids", (2, 4)),
        ("kv_source_layer_ids", (4, 2, 6)),
        ("kv_source_layer_ids", (0, 2, 6)),
        ("index_source_layer_ids", (2, 6, 8)),
        ("candidate_source_layer_id", 4),
        ("candidate_topk_blocks", 4),
        ("candidate_block_size", 16),
        ("index_head_dim", 64),
        ("scoring_func", "sigmoid"),
        ("engram.encoding", "e5m2"),
        ("engram.layer_ids", (1, 10)),
        ("engram.multipliers", (2**62,) * 8),
        ("engram.primes", (0,) * 12),
        ("engram.primes", (2**30,) * 12),
        ("engram.token_map", (2,) * 1023),
        ("engram.pad_id", 5000),
    ],
)
def test_a_value_that_the_engine_does_not_implement_is_refused_by_name(v41_mini, key, value):
    def read(metadata):
        keys, spellings = translate_keys(metadata)
        return read_config(keys, 1024, spellings)

    with pytest.raises(ModelFileError, match=f"deepseek41.{key} is "):
        read({**read_header(v41_mini).metadata, f"deepseek41.{key}": value})
