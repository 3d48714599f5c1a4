"""One model gives the same logits from every layout, and so does each member of the family."""

import random
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import finback
from finback.core.errors import EngineError, ModelFileError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.convert import decoding
from finback.weights.identity import part_identities
from support.cluster import Nodes
from support.golden import F32_PLAIN, LOW_PRECISION, agreement
from support.layouts import (
    SMALL,
    as_converted,
    random_model,
    unquantised,
    write_by_layer,
    write_gguf,
    write_official,
    write_tokenizer,
)
from support.stages import logits_of, open_stage

TOKENS = random.Random(0).choices(range(SMALL.vocab), k=132)  # past a group of 128
REFERENCE = {"devices": ["cpu"], "backend": "reference", "roundings": False, "ctx": 256}
FP8_SETTINGS = {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}


def logits(path, tokens=TOKENS):
    with finback.load(path, **REFERENCE) as model:
        return model.logits(tokens)


def assert_agree(found, expected, limits=F32_PLAIN):
    measured = agreement(found, expected, found.argmax(1) == expected.argmax(1))
    assert measured.within(limits), measured


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("plain") / "f32.gguf", small)


@pytest.fixture(scope="module")
def expected(plain):
    return logits(plain)


def single(folder, model):
    return write_gguf(folder / "model.gguf", model, as_converted)


def in_parts(folder, model):
    """In this set of parts, the first has no tensors, and layers straddle the others."""
    write_gguf(folder / "m.gguf", model, as_converted, split_max_tensors=45, small_first_shard=True)
    return folder / "m-00003-of-00004.gguf"


def by_layer(folder, model):
    write_by_layer(folder, model)
    return folder


def preview(folder, model):
    return write_official(folder, model, **FP8_SETTINGS)


def with_dspark(folder, model):
    layer = {name: each for name, each in model.stored.items() if name.startswith("layers.1.")}
    drafter = {
        name.replace("layers.1", f"mtp.{n}"): layer[name] for n in range(3) for name in layer
    }
    settings = {"compress_ratios": [0, 0, 4, 128, 0, 0, 0], "dspark_block_size": 5}
    return write_official(folder, model, model.stored | drafter, **FP8_SETTINGS, **settings)


def with_f32_scales(folder, model):
    """The FP8 scales are stored as F32, as in Flash-Base."""
    fp8 = {name for name, (dtype, _) in model.stored.items() if dtype == "F8_E4M3"}
    scales = {name.replace(".weight", ".scale") for name in fp8}
    wide = {name: ("F32", np.exp2(model.stored[name][1] - np.float32(127))) for name in scales}
    return write_official(folder, model, model.stored | wide)


def with_vision(folder, model):
    unused = (
        "vision.norm.weight",
        "image_pad",
        "layers.3.ffn.gate.bias_vl",
        "layers.0.ffn.gate.bias",
    )
    extras = dict.fromkeys(unused, ("F32", np.full(SMALL.experts, np.nan, np.float32)))
    return write_official(folder, model, model.stored | extras, vision_n_layers=32)


@pytest.mark.parametrize(
    "write", [single, in_parts, by_layer, preview, with_dspark, with_f32_scales, with_vision]
)
def test_every_layout_holds_the_same_model(small, plain, expected, tmp_path, write, caplog):
    path = write(tmp_path, small)
    found, wanted = open_checkpoint(path), open_checkpoint(plain)
    assert (found.config, found.vocabulary) == (wanted.config, wanted.vocabulary)
    assert_agree(logits(path), expected)
    assert not [record for record in caplog.records if record.name.startswith("finback.weights")]


def through_transformers(folder, model):
    transformers = pytest.importorskip("transformers")
    write_official(folder, model, unquantised(model))
    with torch.device("cpu"), torch.no_grad():
        loaded, report = transformers.DeepseekV4ForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        return loaded, loaded(torch.tensor([TOKENS])).logits[0]


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{}, {"save_original_format": False}, {"max_shard_size": "3MB"}], ids=str
)
def test_a_folder_saved_by_transformers(small, plain, expected, tmp_path, options):
    loaded, theirs = through_transformers(tmp_path / "source", small)
    assert_agree(expected, theirs)
    with torch.device("cpu"):
        loaded.save_pretrained(saved := tmp_path / "saved", **options)
    write_tokenizer(saved, small.metadata)
    assert open_checkpoint(saved).config == open_checkpoint(plain).config
    assert_agree(logits(saved), expected)


def relative(kind):
    if kind == "pro":  # its first layers compress too, and some sizes are no powers of two
        preset = replace(SMALL, hidden_size=384, experts=12, expert_size=384)
        return random_model(preset, attention__compress_ratios=(128, 128, 4, 128, 0))
    if kind == "pruned":
        return random_model(replace(SMALL, experts=10))
    return random_model(expert_used_count=4)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["pro", "pruned", "top-4"])
def test_the_family_agrees_with_transformers(kind, tmp_path):
    model = relative(kind)
    _, theirs = through_transformers(tmp_path / "source", model)
    assert_agree(logits(single(tmp_path, model)), theirs)
    assert_agree(logits(preview(tmp_path / "official", model)), theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pro", "pruned", "top-4"])
def test_the_family_runs_from_safetensors_on_a_gpu(kind, tmp_path):
    path = preview(tmp_path, relative(kind))
    with open_stage(path) as reference, open_stage(path, "cuda:0") as stage:
        for chunk in (len(TOKENS), 4):
            assert_agree(
                logits_of(stage, TOKENS, chunk), logits_of(reference, TOKENS), LOW_PRECISION
            )


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [2**40, 0], ids=["pinned", "unpinned"])
def test_assembled_experts_may_be_cold(small, tmp_path, pinned, caplog):
    path = preview(tmp_path, small)
    with open_stage(path, "cuda:0") as whole:
        wanted = logits_of(whole, TOKENS, 33)
    with open_stage(path, "cuda:0", cold=8, pinned=pinned) as hybrid:
        assert torch.equal(logits_of(hybrid, TOKENS, 33), wanted)
    assert "were copied" not in caplog.text


def test_types_without_a_kernel_load_and_say_so(small, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "MAX_F32_VALUES", 100_000)  # so that the experts count as large
    kinds = {name: "Q4_0" for name in small.values if "_exps" in name}
    kinds |= {"token_embd.weight": "Q5_0", "blk.2.hc_attn_fn.weight": "Q4_1"}
    path = write_gguf(tmp_path / "rare.gguf", small, lambda name: kinds.get(name, "F32"))
    decoded = dict(small.values)
    for name, kind in kinds.items():
        kind = gguf.GGMLQuantizationType[kind]
        decoded[name] = gguf.quants.dequantize(gguf.quants.quantize(decoded[name], kind), kind)
    exact = write_gguf(tmp_path / "f32.gguf", replace(small, values=decoded))
    assert_agree(logits(path, TOKENS[:24]), logits(exact, TOKENS[:24]))
    assert caplog.text.count("no kernel for Q4_0 or Q4_1 or Q5_0, so 14 tensors") == 1
    assert "of F32 and Q8_0." in caplog.text


def edited(folder, model, name, value):
    dtype, array = model.stored[name]
    return write_official(folder, model, model.stored | {name: (dtype, np.full_like(array, value))})


@pytest.mark.parametrize(
    "name", ["layers.1.attn.wq_b.scale", "layers.3.ffn.shared_experts.w2.scale"]
)
def test_a_nan_scale_gives_an_error_and_no_text(small, tmp_path, name):
    with (
        finback.load(edited(tmp_path, small, name, 255), **REFERENCE) as model,
        pytest.raises(EngineError, match="NaN"),
    ):
        list(model.submit(TOKENS[:3], max_tokens=1))


@pytest.mark.parametrize("expert", [SMALL.experts, -1, 2**32 + 1])
def test_a_wide_hash_table_is_held_to_the_experts(small, tmp_path, expert):
    with pytest.raises(ModelFileError, match=r"00004-of.*blk\.2\.ffn_gate_tid2eid.*outside 0 to 7"):
        logits(edited(tmp_path, small, "layers.2.ffn.gate.tid2eid", expert))


def test_identity_sees_each_assembled_expert_and_its_scales(small, tmp_path):
    before = part_identities(open_checkpoint(preview(tmp_path, small)))
    for name in ("ffn.experts.5.w3.weight", "ffn.experts.7.w2.scale", "attn.wkv.scale"):
        after = part_identities(open_checkpoint(edited(tmp_path, small, f"layers.2.{name}", 1)))
        assert [part for part in before if before[part] != after[part]] == ["layer 2"]


@pytest.mark.long
def test_each_node_needs_only_the_file_of_its_own_layers(small, expected, tmp_path):
    first, rest = write_by_layer(tmp_path, small)
    with pytest.raises(ModelFileError, match=r"only layers 0 to 1 of 4.*--layers 0:1"):
        logits(first)
    with closing(Nodes(tmp_path)) as nodes:
        nodes.worker(rest, "1:output").says("only layers 2 to 3 of 4")
        nodes.worker(rest, "2:output", "--backend", "reference")
        with nodes.load(first, "0:1", **REFERENCE) as model:
            assert_agree(model.logits(TOKENS), expected)
