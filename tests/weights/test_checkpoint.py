import json
import os
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from finback.core.config import Config
from finback.core.errors import ModelFileError
from finback.hardware.assumed import assume
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.checkpoint import open_checkpoint
from finback.weights.formats import F16, F32, GGML_FORMATS, I32, IQ2_XXS, Q4_K, Q8_0, grid
from finback.weights.gguf.header import TensorDeclaration
from support.gguf_files import listing, pack, write_hollow


def whole(checkpoint):
    return checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)


@pytest.fixture
def variant(tmp_path):
    """Opens the mini model with some keys and tensors replaced, or removed by None."""

    def open_variant(keys=None, tensors=None):
        metadata, table = (
            {name: value for name, value in (base | (edits or {})).items() if value is not None}
            for base, edits in zip(listing(), (keys, tensors), strict=True)
        )
        return open_checkpoint(write_hollow(tmp_path / "model.gguf", metadata, pack(table)))

    return open_variant


def test_formats_agree_with_the_gguf_package():
    for fmt in GGML_FORMATS:
        kind = gguf.GGMLQuantizationType[fmt.name]
        assert fmt.type_id == kind.value
        assert (fmt.block_values, fmt.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    points = grid(IQ2_XXS)
    assert (points.shape, points.dtype, set(points.ravel())) == ((256, 8), np.uint8, {8, 25, 43})


def test_tensors_and_vocabulary_agree_with_the_gguf_package(mini_q2):
    checkpoint, reader = open_checkpoint(mini_q2), gguf.GGUFReader(mini_q2)
    assert {t.name: (t.format.name, t.shape, t.offset, t.nbytes) for t in whole(checkpoint)} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in reader.tensors
    }
    vocabulary = checkpoint.vocabulary
    assert list(vocabulary.tokens) == reader.fields["tokenizer.ggml.tokens"].contents()
    assert list(vocabulary.merges) == reader.fields["tokenizer.ggml.merges"].contents()
    assert list(vocabulary.token_types) == reader.fields["tokenizer.ggml.token_type"].contents()
    assert (vocabulary.bos, vocabulary.eos) == (0, 1)


def test_the_published_q2_file_resolves(listings, tmp_path):
    published = json.loads((listings / "gguf-antirez-q2.json").read_text())
    synthetic, synthetic_tensors = listing("flash")
    # The listing leaves out the tokenizer's arrays.
    metadata = {key: value for key, value in synthetic.items() if key.startswith("tokenizer.")}
    for key, _, value in published["metadata"]:
        metadata[key] = tuple(value) if isinstance(value, list) else value
    entries = [
        TensorDeclaration(
            name, gguf.GGMLQuantizationType[kind].value, tuple(reversed(shape)), offset
        )
        for name, kind, shape, offset in published["tensors"]
    ]
    checkpoint = open_checkpoint(write_hollow(tmp_path / "q2.gguf", metadata, entries))

    tensors = whole(checkpoint)
    assert sorted(t.name for t in tensors) == sorted(entry.name for entry in entries)
    span = max(t.offset + t.nbytes for t in tensors) - min(t.offset for t in tensors)
    assert span == published["file_size"] - published["data_offset"]
    assert {t.name: (t.format, t.shape) for t in tensors} == synthetic_tensors
    assert checkpoint.config.ratios == (0, 0, *(4, 128) * 20, 4)
    assert plan(checkpoint, assume(["cuda:0=24", "cpu=256"]), Options()).mode == "hybrid"


def test_every_hyperparameter_comes_from_its_own_key(variant):
    fields = {
        "layers": ("block_count", 5),
        "hidden_size": ("embedding_length", 768),
        "max_context": ("context_length", 9000),
        "norm_eps": ("attention.layer_norm_rms_epsilon", 2.0**-60),
        "hc_mult": ("hyper_connection.count", 8),
        "sinkhorn_rounds": ("hyper_connection.sinkhorn_iterations", 11),
        "hc_eps": ("hyper_connection.epsilon", 2.0**-10),
        "heads": ("attention.head_count", 12),
        "head_dim": ("attention.key_length", 224),
        "rope_dim": ("rope.dimension_count", 32),
        "q_rank": ("attention.q_lora_rank", 320),
        "out_rank": ("attention.output_lora_rank", 96),
        "out_groups": ("attention.output_group_count", 3),
        "window": ("attention.sliding_window", 100),
        "ratios": ("attention.compress_ratios", (128, 128, 4, 0, 4)),
        "index_heads": ("attention.indexer.head_count", 7),
        "index_dim": ("attention.indexer.key_length", 64),
        "index_top_k": ("attention.indexer.top_k", 13),
        "rope_base": ("rope.freq_base", 500.0),
        "compress_rope_base": ("attention.compress_rope_freq_base", 600.0),
        "yarn_factor": ("rope.scaling.factor", 2.5),
        "yarn_context": ("rope.scaling.original_context_length", 3600),
        "yarn_beta_fast": ("rope.scaling.yarn_beta_fast", 24.0),
        "yarn_beta_slow": ("rope.scaling.yarn_beta_slow", 0.5),
        "experts": ("expert_count", 160),
        "experts_used": ("expert_used_count", 4),
        "expert_size": ("expert_feed_forward_length", 1280),
        "hash_layers": ("hash_layer_count", 0),
        "route_scale": ("expert_weights_scale", 1.25),
        "expert_limits": ("swiglu_clamp_exp", (1.0, 2.0, 3.0, 4.0, 5.0)),
        "shared_limits": ("swiglu_clamp_shexp", (6.0, 7.0, 8.0, 9.0, 10.0)),
    }
    keys = {f"deepseek4.{key}": value for key, value in fields.values()}
    config = variant(keys | {"deepseek4.attention.value_length": 224}).config
    assert config == Config(vocab=1024, **{name: value for name, (_, value) in fields.items()})


def test_optional_keys_may_be_absent_and_one_clamp_may_serve_every_expert(variant):
    absent = ("vocab_size", "expert_gating_func", "rope.scaling.type", "nextn_predict_layers")
    keys = {f"deepseek4.{key}": None for key in absent} | {"deepseek4.swiglu_clamp_exp": 10.0}
    config = variant(keys).config
    assert config == variant().config
    assert config.shared_limits == (10.0,) * 6


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("deepseek4.block_count", None),
        ("deepseek4.block_count", 0),
        ("deepseek4.embedding_length", "512"),
        ("deepseek4.vocab_size", 2048),
        ("deepseek4.attention.head_count_kv", 8),
        ("deepseek4.attention.value_length", 128),
        ("deepseek4.attention.output_group_count", 5),
        ("deepseek4.attention.indexer.key_length", 96),
        ("deepseek4.attention.compress_ratios", (0, 0, 2, 1, 2, 1)),
        ("deepseek4.attention.compress_ratios", (0, 0, 4)),
        ("deepseek4.attention.layer_norm_rms_epsilon", float("nan")),
        ("deepseek4.attention.sliding_window", 2**31 - 1),
        ("deepseek4.attention.indexer.top_k", 2**31 - 1),
        ("deepseek4.attention.compress_rope_freq_base", 1.0),
        ("deepseek4.hyper_connection.sinkhorn_iterations", 2**31 - 1),
        ("deepseek4.rope.dimension_count", 63),
        ("deepseek4.rope.scaling.type", "linear"),
        ("deepseek4.rope.scaling.yarn_log_multiplier", 0.1),
        ("deepseek4.expert_used_count", 17),
        ("deepseek4.expert_shared_count", 2),
        ("deepseek4.expert_gating_func", 2),
        ("deepseek4.expert_group_count", 8),
        ("deepseek4.expert_weights_norm", False),
        ("deepseek4.swiglu_clamp_exp", (10.0, 10.0)),
        ("deepseek4.swiglu_clamp_shexp", 0.0),
        ("general.architecture", None),
        ("tokenizer.ggml.model", "llama"),
        ("tokenizer.ggml.pre", "qwen2"),
        ("tokenizer.ggml.tokens", None),
        ("tokenizer.ggml.merges", (1, 2)),
        ("tokenizer.ggml.token_type", (1, 1)),
        ("tokenizer.ggml.eos_token_id", 1024),
    ],
)
def test_a_value_that_the_engine_does_not_implement_is_refused_by_name(variant, key, value):
    with pytest.raises(ModelFileError, match=f"{key} is "):
        variant({key: value})


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("llama", "architecture is 'llama'"),
        ("deepseek42", "architecture is 'deepseek42'"),
        ("deepseek4-dspark", "a drafter"),
        ("\x1b[2J", r"'\\x1b\[2J'"),
    ],
)
def test_another_architecture_is_named_before_its_other_faults(tmp_path, architecture, cause):
    q6_k = TensorDeclaration("token_embd.weight", 14, (8, 256), 0)
    path = write_hollow(tmp_path / "other.gguf", {"general.architecture": architecture}, [q6_k])
    with pytest.raises(ModelFileError, match=cause):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.4.indexer.proj.weight", None, "is missing"),
        ("output.weight", (Q8_0, (512, 1024)), r"has the shape \[512, 1024\].*\[1024, 512\]"),
        ("blk.0.attn_norm.weight", (Q8_0, (512,)), "is stored as Q8_0, and must be F32 or F16"),
        ("blk.0.attn_kv.weight", (I32, (512, 512)), "is stored as I32"),
        ("blk.1.ffn_gate_tid2eid.weight", (F32, (1024, 6)), "is stored as F32, and must be I32"),
    ],
)
def test_a_faulty_tensor_is_named(variant, name, tensor, cause):
    checkpoint = variant(tensors={name: tensor})
    with pytest.raises(ModelFileError, match=f"model.gguf: tensor {name} {cause}"):
        whole(checkpoint)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"type_id": 15}, "'blk.0.hc_attn_fn.weight' is stored as Q8_K"),
        ({"type_id": 99}, "the unknown type 99"),
        ({"type_id": 107}, "Lucebox's private ROCmFPX types.*finback pull"),
        ({"type_id": Q4_K.type_id, "shape": (24, 100)}, "whole number of Q4_K blocks"),
        ({"offset": 64}, "overlap"),
        ({"offset": 2**30 + 2}, "not aligned"),
        ({"name": "output.weight"}, "'output.weight' appears twice"),
    ],
)
def test_a_faulty_tensor_table_is_refused(tmp_path, edit, cause):
    metadata, tensors = listing()
    entries = pack(tensors)
    entries[1] = replace(entries[1], **edit)
    with pytest.raises(ModelFileError, match=cause):
        open_checkpoint(write_hollow(tmp_path / "model.gguf", metadata, entries))


def test_the_format_is_free_for_each_tensor(variant):
    edits = {
        "token_embd.weight": (Q4_K, (1024, 512)),
        "blk.2.ffn_up_exps.weight": (F16, (16, 256, 512)),
        "blk.2.attn_compressor_ape.weight": (Q8_0, (4, 1024)),
        "blk.3.exp_probs_b.bias": (F16, (16,)),
    }
    found = {t.name: (t.format, t.shape) for t in whole(variant(tensors=edits))}
    assert edits.items() <= found.items()


def test_a_stage_requires_only_its_own_tensors(variant):
    first = variant().require(range(3), embedding=True, head=False)
    rest = variant().require(range(3, 6), embedding=False, head=True)
    assert first + rest == whole(variant())
    without_first = variant(tensors=dict.fromkeys(tensor.name for tensor in first))
    assert len(without_first.require(range(3, 6), embedding=False, head=True)) == len(rest)


@pytest.mark.parametrize("missing", [1, 3_000_000])
def test_a_truncated_file_says_how_much_is_missing(variant, missing):
    path = variant().path
    size = path.stat().st_size
    os.truncate(path, size - missing)
    with pytest.raises(ModelFileError, match=f"truncated: {missing:,} of its {size:,} bytes"):
        open_checkpoint(path)


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = {"absent.gguf": "does not exist", ".": "a folder", "pipe": "not a regular file"}
    for name, cause in causes.items():
        with pytest.raises(ModelFileError, match=cause):
            open_checkpoint(tmp_path / name)
    with pytest.raises(ModelFileError, match="too long"):
        open_checkpoint(tmp_path / ("x" * 5000))


def test_ordinary_paths_work(mini_q2, tmp_path, monkeypatch):
    link = tmp_path / "mon modèle.GGUF"
    link.symlink_to(mini_q2)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for spelling in (f"~/{link.name}", link.name, Path(link.name)):
        checkpoint = open_checkpoint(spelling)
        assert (checkpoint.name, checkpoint.path) == ("mon modèle", link)
