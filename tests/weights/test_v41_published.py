"""V4.1's published headers, rebuilt over holes: every tensor resolves, and there is a plan."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

from finback.core.errors import ModelFileError
from finback.hardware.assumed import assume
from finback.ops.operands import NgramHash, Recent, Step
from finback.ops.reference.engram import engram_rows
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.stage.engram.reader import RowReader
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.engram import token_classes
from finback.weights.formats import FORMATS, IQ1_M, IQ1_S, IQ2_XXS, IQ4_NL, MXFP4, MXFP8, Q5_K, Q6_K
from finback.weights.hub.catalog import MODELS
from finback.weights.hub.sketch import sketch
from support.gguf_files import I8, pack, write_hollow, write_hollow_parts
from support.layouts import write_shards
from support.v41_layouts import TABLE
from support.vocabularies import real_tokenizer_json, real_vocabulary

pytestmark = pytest.mark.long

BY_NAME = {fmt.name: fmt for fmt in (*FORMATS, I8)}
MACHINE = ["cuda:0=24", "cpu=128"]


def read(listings, name):
    return json.loads((listings / f"v41-{name}.json").read_text())


def unfolded(published):
    """Yields each tensor's name, type and shape, as the listing has them."""
    for pattern, kind, shape, *layers in published["tensors"]:
        experts = published.get("experts", {}).get(pattern.split(".")[0]) if "{E}" in pattern else 1
        for layer in published["layers"][layers[0]] if layers else [None]:
            for expert in range(experts):
                yield pattern.format(N=layer, E=expert), kind, shape


@pytest.fixture(scope="module")
def gguf_of(listings):
    """Returns a listing's keys and tensors, with what it leaves out from the real vocabulary."""
    words = real_vocabulary()
    left_out = {
        "tokenizer.ggml.tokens": words.tokens,
        "tokenizer.ggml.token_type": words.token_types,
        "tokenizer.ggml.merges": words.merges,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "deepseek41.engram.token_map": np.array(token_classes(words.tokens), np.uint32),
    }

    def rebuild(name):
        published, keys = read(listings, f"gguf-{name}"), dict(left_out)
        for key, kind, value in published["metadata"]:
            if value is not None:
                value = tuple(value) if isinstance(value, list) else value
                keys[key] = np.array(value, np.uint64) if kind == "uint64[]" else value
        varying = itertools.cycle([IQ1_S, IQ1_M, IQ2_XXS, IQ1_M])
        return keys, {
            tensor: (BY_NAME[kind] if kind else next(varying), tuple(reversed(shape)))
            for tensor, kind, shape in unfolded(published)
        }

    return rebuild


@pytest.fixture(scope="module")
def antirez(gguf_of, tmp_path_factory):
    keys, tensors = gguf_of("antirez-q2")
    path = tmp_path_factory.mktemp("antirez") / "q2.gguf"
    return open_checkpoint(write_hollow(path, keys, pack(tensors, keys["general.alignment"])))


def assert_resolves_and_plans(checkpoint, unused):
    needed = {tensor.name for tensor in checkpoint.require_declared()}
    assert len(needed) == 1004
    assert all(unused in name for name in checkpoint.tensors.keys() - needed)
    (stage,) = plan(checkpoint, assume(MACHINE), Options()).stages
    assert 0 < stage.hot_experts < stage.hot_experts + stage.cold_experts == 40 * 384


def formats_of(checkpoint):
    return {tensor.name: tensor.format for tensor in checkpoint.require_declared()}


def test_antirezs_file(listings, antirez):
    assert_resolves_and_plans(antirez, unused="exp_probs_b_vl")
    assert all(table.in_place for table in antirez.require_tables(range(40)))
    assert formats_of(antirez) == formats_of(sketch("v41-q2"))
    published, known = read(listings, "gguf-antirez-q2"), MODELS["v41-q2"]
    assert (known.source.pattern, known.nbytes) == (published["file"], published["file_size"])


def test_antirezs_parts(gguf_of, antirez, tmp_path):
    """As in the published set, the alignment is 32, and each table is alone in a part."""
    keys, tensors = gguf_of("antirez-q2")
    del keys["general.alignment"]
    tensors |= {name: (MXFP4, shape) for name, (_, shape) in tensors.items() if "_exps" in name}
    cuts = [400, len(tensors) - 2, len(tensors) - 1]
    paths = write_hollow_parts(tmp_path / "model.gguf", keys, tensors, cuts)
    checkpoint = open_checkpoint(paths[-1])
    assert checkpoint.config == antirez.config
    assert_resolves_and_plans(checkpoint, unused="exp_probs_b_vl")
    assert formats_of(checkpoint) == formats_of(sketch("v41-mxfp4"))
    assert [table.path for table in checkpoint.require_tables(range(40))] == paths[-2:]

    paths[-1].unlink()  # llama.cpp's joint table cannot stand in for it
    write_hollow(tmp_path / "engram.gguf", {}, pack({TABLE: (IQ4_NL, (768_022_850, 256))}))
    with pytest.raises(ModelFileError, match=r"00004-of-00004.*does not exist.*one folder\.$"):
        open_checkpoint(paths[0])


@pytest.mark.parametrize("table_format", [IQ4_NL, Q5_K, Q6_K, MXFP8], ids=lambda each: each.name)
def test_llama_cpps_layout(gguf_of, antirez, tmp_path, table_format):
    keys, tensors = gguf_of("llamacpp")
    tensors[TABLE] = table_format, tensors[TABLE][1]
    paths = write_hollow_parts(tmp_path / "model.gguf", keys, tensors, [0, 400, len(tensors) - 1])
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config == antirez.config
    assert_resolves_and_plans(checkpoint, unused="exp_probs_b_vl")
    table = checkpoint.tensors["blk.14.engram_embd.weight"]
    (run,) = table.stored(0, table.nbytes)
    assert run.size == table_format.nbytes((384_016_682, 256))
    assert run.offset + run.size == paths[-1].stat().st_size


def rows_after(tokens, engram, table):
    """The rows of one table that the last of a sequence's first tokens reads."""
    with torch.device("cpu"):
        primes, tokens = torch.tensor(table.primes), torch.tensor(tokens)
        constants = torch.tensor(table.multipliers), primes, primes.cumsum(0) - primes
        ngram_hash = NgramHash(torch.tensor(engram.token_map), engram.pad_class, *constants)
        places = torch.tensor([[position, 0, 0, len(tokens)] for position in range(len(tokens))])
        step = Step(tokens, places, torch.zeros(1, 1), reach=len(tokens))
        recent = Recent(tokens.float()[:, None], torch.zeros(1, 3, 1))
        return engram_rows(recent, ngram_hash, step)[-1].numpy()


def test_the_published_constants_name_the_right_bytes_of_a_whole_table(gguf_of, tmp_path):
    """A small model's offsets fit in 32 bits, so only the true size can show that these do not."""
    keys, tensors = gguf_of("llamacpp")
    path = write_hollow(tmp_path / "model.gguf", keys, pack(tensors))
    checkpoint, size = open_checkpoint(path), IQ4_NL.nbytes((256,))
    start, engram = path.stat().st_size - 768_022_850 * size, checkpoint.config.engram
    examples = [  # a table's first row in the joint one, and the rows of columns 0, 8 and 23
        (0, [4_463_097, 143_421_909, 383_377_333]),
        (384_006_168, [1_850_933, 128_508_451, 371_789_926]),
    ]
    tables = checkpoint.require_tables(range(40))
    for spec, table, (first, expected) in zip(engram.tables, tables, examples, strict=True):
        rows = rows_after([0, 671, 6102, 294, 8760], engram, spec)[[0, 8, 23]]
        assert rows.tolist() == expected
        planted = np.random.default_rng(first).integers(0, 256, (3, size), np.uint8)
        with path.open("r+b") as file:
            for row, data in zip(expected, planted, strict=True):
                file.seek(start + (first + row) * size)
                file.write(data)
        with RowReader([table]) as reader:
            assert np.array_equal(reader.read_rows(table, rows), planted)


def test_deepseeks_safetensors(listings, antirez, tmp_path):
    published, shards = read(listings, "safetensors"), {}
    for name, kind, shape in unfolded(published):
        shard = "-".join(name.split(".")[:2] + ["table"] * ("engram.embed" in name))
        shards.setdefault(f"{shard}.safetensors", {})[name] = kind, shape
    assert sum(map(len, shards.values())) == published["tensor_count"]
    write_shards(tmp_path, shards)
    shutil.copyfile(listings / "v41-config.json", tmp_path / "config.json")
    (tmp_path / "tokenizer.json").write_text(real_tokenizer_json())
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config == antirez.config
    assert_resolves_and_plans(checkpoint, unused="mtp.")
    assert formats_of(checkpoint) == formats_of(sketch("v41-official"))
    drafter = with_drafter(antirez, tmp_path).drafter
    assert (drafter.checkpoint.config.experts, drafter.checkpoint.config.experts_used) == (128, 3)


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_a_drafter_of_v4_is_refused_by_name(listings, antirez, tmp_path, name):
    published = json.loads((listings / f"gguf-antirez-{name}.json").read_text())
    keys = {key: tuple(v) if isinstance(v, list) else v for key, _, v in published["metadata"]}
    tensors = {
        tensor: (BY_NAME[kind], tuple(reversed(shape)))
        for tensor, kind, shape, _ in published["tensors"]
    }
    with pytest.raises(ModelFileError, match=published["file"]):
        with_drafter(antirez, write_hollow(tmp_path / published["file"], keys, pack(tensors)))
