"""Drafters in each published layout, and those that do not fit."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from finback.cli.main import main
from finback.core.errors import ModelFileError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import open_drafter
from finback.weights.drafters.schema import Design
from finback.weights.formats import F32, FORMATS, FP8, I32, MXFP4
from finback.weights.gguf.header import TensorDeclaration, read_header
from finback.weights.synth import drafters as synth
from support.drafter_files import (
    as_llama_cpp,
    read_gguf,
    write_gguf,
    write_hollow_shard,
    write_official,
)
from support.drafting import Pair
from support.gguf_files import listing, pack, write_hollow
from support.stages import text

each_kind = pytest.mark.parametrize("kind", ["mtp", "dspark"])

PUBLISHED = {
    "mtp": Design(kind="mtp", layers=range(43, 44)),
    "dspark": Design(
        kind="dspark",
        layers=range(43, 46),
        block_size=5,
        noise_token=128799,
        taps=(40, 41, 42),
        markov_rank=256,
    ),
}


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    metadata, tensors = listing("flash")
    path = tmp_path_factory.mktemp("models") / "flash.gguf"
    return open_checkpoint(write_hollow(path, metadata, pack(tensors)))


@pytest.fixture(scope="module")
def mini(mini_q2):
    return open_checkpoint(mini_q2)


def hollow_sidecar(listings, kind, folder):
    published = json.loads((listings / f"gguf-antirez-{kind}.json").read_text())
    metadata = {k: tuple(v) if isinstance(v, list) else v for k, _, v in published["metadata"]}
    ids = {fmt.name: fmt.type_id for fmt in FORMATS}
    entries = [
        TensorDeclaration(name, ids[fmt], tuple(reversed(shape)), offset)
        for name, fmt, shape, offset in published["tensors"]
    ]
    return write_hollow(folder / published["file"], metadata, entries), published


@each_kind
def test_antirezs_sidecars_open(listings, flash, kind, tmp_path):
    path, published = hollow_sidecar(listings, kind, tmp_path)
    drafter = open_drafter(path, flash)
    assert drafter.design == PUBLISHED[kind]
    assert len(drafter.checkpoint.tensors) == len(published["tensors"])
    assert drafter.nbytes == pytest.approx(published["file_size"], rel=0.002)
    assert drafter.checkpoint.require(drafter.design.layers, embedding=False, head=False)


@each_kind
def test_synthetic_drafters_have_the_published_tensors(listings, kind, tmp_path, monkeypatch):
    written = {}

    def note(path, metadata, recipes, *_):
        written.update({r.name: (r.format.type_id, r.shape) for r in recipes})

    monkeypatch.setattr(synth, "write_recipes", note)  # in place of some gigabytes
    synth.write_synthetic_drafter(tmp_path / "unwritten.gguf", "flash", kind)
    entries = read_header(hollow_sidecar(listings, kind, tmp_path)[0]).tensors
    assert written == {entry.name: (entry.type_id, entry.shape) for entry in entries}


@each_kind
def test_synth_writes_the_drafters_of_the_golden_numbers(kind, tmp_path):
    path = tmp_path / "drafter.gguf"
    assert main(["synth", "mini", str(path), "--drafter", kind]) == 0
    with safe_open(Path(__file__).parents[1] / "data" / f"mini-{kind}.safetensors", "np") as golden:
        assert hashlib.sha256(path.read_bytes()).hexdigest() == golden.metadata()["sha256"]


@pytest.mark.parametrize(("edition", "kind"), [("preview", "mtp"), ("0731", "dspark")])
def test_deepseeks_checkpoints_open_without_the_main_layers(
    listings, flash, edition, kind, tmp_path
):
    shards = json.loads((listings / f"safetensors-flash-{edition}.json").read_text())["shards"]
    (tmp_path / "config.json").symlink_to(listings / f"config-flash-{edition}.json")
    places = {row[0].format(E=0): shard for shard, rows in shards.items() for row in rows}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    own = sorted({shard for name, shard in places.items() if name.startswith("mtp.")})
    for shard in (places["embed.weight"], *own):
        write_hollow_shard(tmp_path / shard, shards[shard], experts=256)

    drafter = open_drafter(tmp_path, flash)
    assert drafter.design == PUBLISHED[kind]
    assert drafter.checkpoint.tensors["blk.43.ffn_up_exps.weight"].format == MXFP4
    assert drafter.checkpoint.tensors["blk.43.attn_kv.weight"].format == FP8

    (tmp_path / own[-1]).unlink()
    with pytest.raises(ModelFileError, match=f"{own[-1]}, which does not exist"):
        open_drafter(tmp_path, flash)


@each_kind
def test_every_layout_gives_the_same_drafts(mini_q2, mini_drafters, kind, tmp_path):
    source = mini_drafters[kind]
    converted = write_gguf(tmp_path / "converted.gguf", *as_llama_cpp(source, mini_q2))
    (expected, expected_logits), *others = (
        Pair(mini_q2, path, layers=range(3, 6)).after(text(3), count=2)
        for path in (source, converted, write_official(tmp_path, source))
    )
    for drafts, logits in others:
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
        torch.testing.assert_close(vars(drafts), vars(expected))


def test_a_pruned_model_keeps_a_whole_drafter(mini, mini_drafters):
    pruned = replace(mini, config=replace(mini.config, experts=10))
    assert open_drafter(mini_drafters["mtp"], pruned).checkpoint.config.experts == 16


def refusal(path, model):
    with pytest.raises(ModelFileError, match=f"^Cannot load {re.escape(str(path))}: ") as error:
        open_drafter(path, model)
    return str(error.value)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("mtp", {"hidden_size": 1024}, "tensor mtp.0.enorm.weight has the shape [512]"),
        ("mtp", {"heads": 8}, "tensor mtp.0.attn_q_b.weight has the shape [8192, 256]"),
        ("dspark", {"vocab": 2048}, "tensor mtp.2.markov_head.markov_w1.weight has the shape"),
        ("dspark", {"vocab": 512}, "its noise token is 543, and the model has 512 tokens"),
        ("dspark", {"layers": 5}, "it taps layers [3, 4, 5], and the model has 0 to 4"),
    ],
)
def test_a_drafter_of_another_model_is_refused(mini, mini_drafters, kind, change, cause):
    other = replace(mini, config=replace(mini.config, **change))
    assert f"this drafter does not fit mini-q2: {cause}" in refusal(mini_drafters[kind], other)


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("mtp", {"deepseek4.block_count": 44}, "it follows 43 layers, and the model has 6"),
        ("mtp", {"deepseek4.vocab_size": 5}, "it is for 5 tokens"),
        ("dspark", {"tokenizer.ggml.tokens": ("a", "b")}, "it is for 2 tokens"),
        ("dspark", {"dflash.embedding_length": 2560}, "it is for 2560 values in a hidden state"),
        ("dspark", {"dflash.target_layers": (0, 1, 2)}, "it taps layers [-1, 0, 1]"),
        ("dspark", {"dflash.target_layers": (5, 4, 6)}, "which must ascend"),
        ("dspark", {"dflash.block_size": 1000}, "dflash.block_size is 1000"),
        ("dspark", {"dflash.block_count": 4}, "tensor blk.3.hc_attn_fn.weight is missing"),
        ("dspark", {"dflash.expert_used_count": 17}, "it has 16 experts"),
        ("dspark", {"general.architecture": "deepseek4-dflash-draft"}, "Lucebox's private"),
        ("dspark", {"general.architecture": "llama"}, "'llama', not a drafter"),
    ],
)
def test_wrong_keys_are_refused(mini, mini_drafters, kind, keys, cause, tmp_path):
    metadata, tensors = as_llama_cpp(mini_drafters[kind], mini.path)
    entries = pack({name: tensor[:2] for name, tensor in tensors.items()})
    assert cause in refusal(write_hollow(tmp_path / "x.gguf", metadata | keys, entries), mini)


@pytest.mark.parametrize(
    ("name", "fmt", "shape", "cause"),
    [
        ("mtp.0.enorm.weight", I32, (512,), "is stored as I32"),
        ("mtp.0.ffn_gate_exps.weight", F32, (16,), "has the shape [16]"),
    ],
)
def test_wrong_tensors_are_refused(mini, mini_drafters, name, fmt, shape, cause, tmp_path):
    metadata, tensors = read_gguf(mini_drafters["mtp"])
    entries = pack({each: tensor[:2] for each, tensor in tensors.items()} | {name: (fmt, shape)})
    assert f"{name} {cause}" in refusal(write_hollow(tmp_path / "x.gguf", metadata, entries), mini)


def test_a_rank_that_kernels_cannot_multiply_is_refused(mini, mini_drafters, tmp_path):
    metadata, tensors = read_gguf(mini_drafters["dspark"])
    path = write_gguf(tmp_path / "x.gguf", metadata | {"dspark.markov_rank": 96}, tensors)
    assert "its Markov rank is 96" in refusal(path, mini)


def test_a_main_model_is_no_drafter(mini):
    assert "this is a main model" in refusal(mini.path, mini)
