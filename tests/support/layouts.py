"""One small random model, and writers for each layout that it may come in.

Its values are exact in DeepSeek's storage types, so every layout holds the very same model.
"""

import itertools
import json
import math
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch

from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES
from finback.weights.synth.presets import Preset, describe
from finback.weights.synth.recipes import recipes

SMALL = Preset(
    layers=4,
    hidden_size=128,
    vocab=384,
    heads=2,
    q_rank=128,
    out_rank=64,
    out_groups=2,
    experts=8,
    expert_size=256,
    index_heads=16,  # with few, the ReLU makes many rows tie at 0
    index_top_k=8,
)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
ITEM_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "BF16": 2, "F32": 4, "I64": 8}
INDEX = "model.safetensors.index.json"

_IN_FP8 = r"attn_(q_a|q_b|kv|output_a|output_b)\.|_shexp|engram_kv"
_IN_F32 = r"hc_|_ape|sinks|exp_probs"
_OFFICIAL_NAMES = (  # applied in this order
    (r"^token_embd", "embed"),
    (r"^output_hc", "hc_head"),
    (r"^output_norm", "norm"),
    (r"^output", "head"),
    (r"^blk", "layers"),
    (r"engram_embd", "engram.embed"),
    (r"engram_kv", "engram.wkv"),
    (r"engram_(q|k)_norm\.weight", r"engram.\1_weight"),
    (r"indexer\.attn_k", "attn.indexer.wk"),
    (r"indexer\.k_norm", "attn.indexer.k_norm"),
    (r"exp_probs_b_vl\.bias", "ffn.gate.bias_vl"),
    (r"indexer\.attn_q_b", "attn.indexer.wq_b"),
    (r"indexer\.proj", "attn.indexer.weights_proj"),
    (r"compressor_(kv|gate)", r"compressor_w\1"),
    (r"indexer_compressor_", "attn.indexer.compressor."),
    (r"attn_compressor_", "attn.compressor."),
    (r"attn_(q|kv)_a_norm", r"attn.\1_norm"),
    (r"attn_(q_a|q_b|kv)", r"attn.w\1"),
    (r"attn_output_", "attn.wo_"),
    (r"attn_sinks", "attn.attn_sink"),
    (r"ffn_gate_inp", "ffn.gate"),
    (r"ffn_gate_tid2eid", "ffn.gate.tid2eid"),
    (r"exp_probs_b", "ffn.gate"),
    (r"ffn_gate_", "w1_"),
    (r"ffn_down_", "w2_"),
    (r"ffn_up_", "w3_"),
    (r"(w\d)_shexp", r"ffn.shared_experts.\1"),
    (r"(w\d)_exps", r"ffn.experts.{}.\1"),
    (r"(hc_\w+|ape|sink|tid2eid)\.weight", r"\1"),
)


@dataclass
class Model:
    metadata: dict  # GGUF's
    values: dict  # by GGUF name: f32, or i32 for a hash table
    stored: dict  # by DeepSeek's name: (dtype, array)


def official_name(name):
    for pattern, replacement in _OFFICIAL_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def random_model(preset=SMALL, **keys):
    """`keys` replace those after "deepseek4.", with `__` for a dot."""
    metadata = describe(preset, MIXES["q2"])
    metadata |= {f"deepseek4.{key.replace('__', '.')}": value for key, value in keys.items()}
    config = read_config(metadata, preset.vocab)
    return random_weights(metadata, config, recipes(config, MIXES["q2"]))


def random_weights(metadata, config, listed, tile=128):
    """`tile` is the side of the square of FP8 weights that share a scale."""
    values, stored, random = {}, {}, np.random.default_rng(0)
    for recipe in listed:
        name, shape, official = recipe.name, recipe.shape, official_name(recipe.name)
        scale_name = official.replace(".weight", ".scale")
        if "tid2eid" in name:
            table = random.random((shape[0], config.experts)).argsort()[:, : shape[1]]
            values[name], stored[official] = table.astype(np.int32), ("I64", table)
        elif "_exps" in name:
            values[name], codes, scales = random_fp4(random, shape, recipe.std)
            for expert in range(shape[0]):
                stored[official.format(expert)] = "I8", codes[expert]
                stored[scale_name.format(expert)] = "F8_E8M0", scales[expert]
        elif (is_table := "engram_embd" in name) or re.search(_IN_FP8, name):
            std, tiles = (1.0, (1, tile)) if is_table else (recipe.std, (tile, tile))
            values[name], codes, scales = random_fp8(random, shape, std, tiles)
            stored |= {official: ("F8_E4M3", codes), scale_name: ("F8_E8M0", scales)}
        else:
            drawn = random.normal(recipe.mean, recipe.std, shape).astype(np.float32)
            upper = drawn.view(np.uint32) >> 16
            values[name] = (upper << 16).view(np.float32)
            wide = re.search(_IN_F32, name)
            stored[official] = ("F32", values[name]) if wide else ("BF16", upper.astype(np.uint16))
    return Model(metadata, values, stored)


def _exponents(random, shape, scale):
    return (127 + round(math.log2(scale)) + random.integers(-1, 2, shape)).astype(np.uint8)


def random_fp4(random, shape, std=1.0):
    """The values, and DeepSeek's codes and scales for them."""
    nibbles = random.integers(0, 16, shape, np.uint8)
    scales = _exponents(random, (*shape[:-1], shape[-1] // 32), std / 4)
    values = E2M1[nibbles] * np.exp2(scales - np.float32(127)).repeat(32, -1)
    return values, nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales


def random_fp8(random, shape, std=1.0, tile=(128, 128)):
    codes = torch.from_numpy(random.normal(0, 32, shape)).to(torch.float8_e4m3fn)
    scales = _exponents(
        random, [-(-size // side) for size, side in zip(shape, tile, strict=True)], std / 40
    )
    factors = np.exp2(scales - np.float32(127)).repeat(tile[0], 0).repeat(tile[1], 1)[: shape[0]]
    return codes.float().numpy() * factors, codes.view(torch.uint8).numpy(), scales


def as_converted(name):
    """Types that hold the model exactly, much as llama.cpp's converter chooses them."""
    return "MXFP4" if "_exps" in name else "F32" if re.search(_IN_F32, name) else "BF16"


def write_gguf(path, model, types=lambda name: "F32", keep="", **splitting):
    """With the `gguf` package's own writer. Only tensors whose names match `keep` are written."""
    writer = gguf.GGUFWriter(path, "deepseek4", **splitting)
    for key, value in model.metadata.items():
        if key != "general.architecture":
            value = list(value) if isinstance(value, tuple) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in model.values.items():
        if not re.search(keep, name):
            continue
        if values.dtype == np.float32:
            kind = gguf.GGMLQuantizationType[types(name)]
            writer.add_tensor(name, gguf.quants.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_by_layer(folder, model):
    """The first two layers with the embedding, and the rest with the head."""
    return (
        write_gguf(folder / "Layers00-01.gguf", model, as_converted, r"^(token|blk\.[01]\.)"),
        write_gguf(folder / "Layers-02-output.gguf", model, as_converted, r"^(out|blk\.[23]\.)"),
    )


def write_safetensors(path, tensors):
    """{name: (dtype, array)}, or a shape in place of every array, which leaves a hole."""
    table, end = {}, 0
    for name, (dtype, data) in tensors.items():
        shape = list(getattr(data, "shape", data))
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(data.tobytes() for _, data in tensors.values() if hasattr(data, "shape"))
        file.truncate(8 + len(header) + end)


def write_shards(folder, shards):
    for file, tensors in shards.items():
        write_safetensors(folder / file, tensors)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_official(folder, model, stored=None, **settings):
    """A shard for the embedding, for each layer and for the rest."""
    folder.mkdir(exist_ok=True)
    stored = model.stored if stored is None else stored
    groups = itertools.groupby(stored, lambda name: re.match(r"(\w+\.\d+)?", name)[0])
    shards = [{name: stored[name] for name in names} for _, names in groups]
    names = (f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards)))
    write_shards(folder, dict(zip(names, shards, strict=True)))
    (folder / "config.json").write_text(json.dumps(official_config(model) | settings, indent=2))
    write_tokenizer(folder, model.metadata)
    return folder


def unquantised(model):
    """For `write_official`: DeepSeek's names, with every float in F32."""
    stored = {}
    for name, values in model.values.items():
        for expert, matrix in enumerate(values if values.ndim == 3 else [values]):
            table = ("I64", matrix.astype(np.int64)) if matrix.dtype == np.int32 else None
            stored[official_name(name).format(expert)] = table or ("F32", matrix)
    return stored


def official_config(model):
    if "deepseek41.config" in model.metadata:
        return json.loads(model.metadata["deepseek41.config"])
    config = read_config(model.metadata, len(model.values["token_embd.weight"]))
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    return {
        "model_type": "deepseek_v4",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "hc_eps": 1e-6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "head_dim": config.head_dim,
        "hidden_size": config.hidden_size,
        "index_head_dim": config.index_dim,
        "index_n_heads": config.index_heads,
        "index_topk": config.index_top_k,
        "max_position_embeddings": config.max_context,
        "moe_intermediate_size": config.expert_size,
        "n_routed_experts": config.experts,
        "num_attention_heads": config.heads,
        "num_experts_per_tok": config.experts_used,
        "num_hidden_layers": config.layers,
        "num_hash_layers": config.hash_layers,
        "num_nextn_predict_layers": 1,
        "o_groups": config.out_groups,
        "o_lora_rank": config.out_rank,
        "q_lora_rank": config.q_rank,
        "qk_rope_head_dim": config.rope_dim,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {**yarn, "beta_fast": 32, "beta_slow": 1},
        "rope_theta": 10000,
        "routed_scaling_factor": 1.5,
        "sliding_window": 128,
        "swiglu_limit": 10.0,
        "vocab_size": config.vocab,
        "compress_rope_theta": 160000,
        "compress_ratios": [*config.ratios, 0],
    }


def write_tokenizer(folder, metadata):
    tokens, types, merges = (
        metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges")
    )
    added = [
        {"id": token, "content": tokens[token], "special": kind == 3}
        for token, kind in enumerate(types)
        if kind != 1
    ]
    vocab = {text: token for token, text in enumerate(tokens) if types[token] == 1}
    steps = [{"type": kind} for kind in ("Split", "Split", "Split", "ByteLevel")]
    document = {
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": [pair.split() for pair in merges]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(document))
