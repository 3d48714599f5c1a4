"""The published files' headers, rebuilt over holes: every tensor resolves, and there is a plan."""

import json
import re
import shutil
import subprocess
import sys

import gguf
import pytest

from finback.core.errors import ModelFileError
from finback.hardware.assumed import assume
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.checkpoint import open_checkpoint
from finback.weights.containers import open_layout
from finback.weights.formats import FORMATS
from finback.weights.gguf.header import TensorDeclaration, aligned
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES
from finback.weights.synth.presets import PRESETS, Preset, describe
from finback.weights.synth.recipes import recipes
from support.gguf_files import pack, write_hollow, write_hollow_parts
from support.layouts import write_shards
from support.vocabularies import real_tokenizer, real_tokenizer_json

BY_NAME = {fmt.name: fmt for fmt in FORMATS}
MACHINE = ["cuda:0=24", "cpu=256"]


def read(listings, name):
    return json.loads((listings / f"{name}.json").read_text())


def keys_of(published):
    return {key: tuple(v) if isinstance(v, list) else v for key, _, v in published["metadata"]}


def whole(checkpoint):
    return checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)


@pytest.fixture(scope="module")
def flash():
    return describe(PRESETS["flash"], MIXES["q2"])


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *("antirez-q4", "antirez-q2-q4", "antirez-mxfp4", "llamacpp-converter-mxfp4"),
        *("unsloth-0731-UD-IQ2_XXS", "unsloth-0731-UD-IQ3_XXS"),
    ],
)
def test_each_publishers_gguf(listings, flash, tmp_path, name):
    q2, mix = read(listings, "gguf-antirez-q2"), read(listings, "gguf-type-mixes")[name]
    tensors = {}
    for tensor, kind, shape, _ in q2["tensors"]:
        kind = next((to for pattern, to in mix["rules"] if re.search(pattern, tensor)), kind)
        tensors[tensor] = BY_NAME[kind], tuple(reversed(shape))
    metadata = {key: value for key, value in flash.items() if "tokenizer." in key} | keys_of(q2)
    if name.startswith("antirez"):
        write_hollow(tmp_path / "model.gguf", metadata, pack(tensors))
    else:
        del metadata["deepseek4.vocab_size"]
        metadata["deepseek4.swiglu_clamp_shexp"] = metadata["deepseek4.swiglu_clamp_exp"]
        metadata["deepseek4.embedding_length_out"] = 16384
        metadata["deepseek4.attention.compress_ratios"] += (0, 0)
        write_hollow_parts(tmp_path / "model.gguf", metadata, tensors, [0, 70, 700])
    checkpoint = open_checkpoint(tmp_path)
    assert sum(aligned(tensor.nbytes) for tensor in whole(checkpoint)) == mix["payload_bytes"]
    assert all(tensor.in_place for tensor in whole(checkpoint))
    assert plan(checkpoint, assume(MACHINE), Options()).mode == "hybrid"


def write_published(folder, listings, name):
    shards = {
        file: {
            tensor.replace("{E}", str(expert)): (dtype, shape)
            for tensor, dtype, shape in rows
            for expert in range(256 if "{E}" in tensor else 1)
        }
        for file, rows in read(listings, f"safetensors-flash-{name}")["shards"].items()
    }
    write_shards(folder, shards)
    shutil.copyfile(listings / f"config-flash-{name}.json", folder / "config.json")
    (folder / "tokenizer.json").write_text(real_tokenizer_json())
    return folder


@pytest.mark.long
@pytest.mark.parametrize(("name", "sidecar"), [("preview", "mtp"), ("0731", "dspark")])
def test_deepseeks_safetensors(listings, tmp_path, name, sidecar):
    checkpoint = open_checkpoint(write_published(tmp_path, listings, name))
    shapes = {
        tensor: tuple(reversed(shape))
        for file in ("q2", sidecar)
        for tensor, _, shape, _ in read(listings, f"gguf-antirez-{file}")["tensors"]
    }
    assert {tensor.name: tensor.shape for tensor in checkpoint.tensors.values()} == shapes
    assert len(whole(checkpoint)) == 1328
    q2 = keys_of(read(listings, "gguf-antirez-q2"))
    written = open_layout(write_hollow(tmp_path / "keys.gguf", q2, [])).metadata
    assert checkpoint.config == read_config(written, 129280)
    assert checkpoint.vocabulary == real_tokenizer().vocabulary

    script = "import sys; from finback.cli.main import main; main(); print('torch' in sys.modules)"
    flags = [f"--assume={entry}" for entry in MACHINE]
    command = [sys.executable, "-c", script, "plan", tmp_path, "--json", *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert '"mode": "hybrid"' in output
    assert output.endswith("False\n")


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_a_sidecar_yields_its_tensors_but_is_no_model(listings, tmp_path, name):
    published = read(listings, f"gguf-antirez-{name}")
    entries = [
        TensorDeclaration(
            tensor, gguf.GGMLQuantizationType[kind].value, tuple(reversed(shape)), offset
        )
        for tensor, kind, shape, offset in published["tensors"]
    ]
    path = write_hollow(tmp_path / published["file"], keys_of(published), entries)
    assert list(open_layout(path).tensors()) == [entry.name for entry in entries]
    with pytest.raises(ModelFileError, match="a drafter, which cannot run without its main model"):
        open_checkpoint(path)


def test_pros_shape_gets_a_plan(tmp_path):
    sizes = {
        "hidden_size": 7168,
        "heads": 128,
        "q_rank": 1536,
        "out_groups": 16,
        "index_top_k": 1024,
    }
    pro = Preset(layers=61, vocab=1024, experts=384, expert_size=3072, **sizes)
    ratios = (128, 128, *pro.ratios[2:])
    metadata = describe(pro, MIXES["q2"]) | {"deepseek4.attention.compress_ratios": (*ratios, 0)}
    tensors = {
        r.name: (r.format, r.shape) for r in recipes(read_config(metadata, 1024), MIXES["q2"])
    }
    checkpoint = open_checkpoint(write_hollow(tmp_path / "pro.gguf", metadata, pack(tensors)))
    assert checkpoint.config.ratios == ratios
    (stage,) = plan(checkpoint, assume(["cuda:0=80", "cpu=512"]), Options()).stages
    assert stage.hot_experts + stage.cold_experts == 61 * 384
