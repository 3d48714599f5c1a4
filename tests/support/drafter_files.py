"""One of antirez's drafters as other publishers lay it out. Shares no names with finback's maps."""

import json
import math
import re

import gguf
import numpy as np
from safetensors.numpy import save_file

from finback.weights.formats import FORMATS
from finback.weights.gguf.header import aligned, encode_header, read_header
from support.gguf_files import pack
from support.layouts import random_fp4, random_fp8

DFLASH = {
    r"mtp\.0\.main_proj": "fc",
    r"mtp\.0\.main_norm": "enc.output_norm",
    r"mtp\.2\.norm": "output_norm",
    r"mtp\.2\.hc_head": "output_hc",
    r"mtp\.2\.markov_head\.": "",
    r"mtp\.2\.confidence_head\.proj": "conf_proj",
    "mtp": "blk",
}
NEXTN = {
    r"mtp\.0\.([eh]norm|eh_proj)": r"blk.6.nextn.\1",
    r"mtp\.0\.norm": "blk.6.nextn.shared_head_norm",
    r"mtp\.0\.hc_head": "output_hc",
    r"mtp\.0": "blk.6",
}
OFFICIAL = {
    "attn_q_a_norm": "attn.q_norm",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_q_([ab])": r"attn.wq_\1",
    "attn_kv": "attn.wkv",
    "attn_output_([ab])": r"attn.wo_\1",
    "attn_sinks.weight": "attn.attn_sink",
    r"(hc_\w+)\.weight": r"\1",
    "ffn_gate_inp": "ffn.gate",
    "exp_probs_b": "ffn.gate",
    **{
        f"ffn_{ours}_{kind}": f"ffn.{owner}.{theirs}"
        for ours, theirs in (("gate", "w1"), ("down", "w2"), ("up", "w3"))
        for kind, owner in (("exps", "experts.{E}"), ("shexp", "shared_experts"))
    },
}
IN_FP8 = r"attn\.w|shared_experts|\.(e|h|main)_proj"
ITEM_BYTES = {"F32": 4, "BF16": 2}  # the others that drafters have take one


def read_gguf(path):
    """The metadata, and {name: (format, shape, bytes)}. Both may be edited."""
    header, data, tensors = read_header(path), np.fromfile(path, np.uint8), {}
    for entry in header.tensors:
        fmt = next(fmt for fmt in FORMATS if fmt.type_id == entry.type_id)
        stored = data[header.data_start + entry.offset :][: fmt.nbytes(entry.shape)]
        tensors[entry.name] = fmt, entry.shape, stored
    return dict(header.metadata), tensors


def write_gguf(path, metadata, tensors):
    entries = pack({name: (fmt, shape) for name, (fmt, shape, _) in tensors.items()})
    parts = (data.tobytes().ljust(aligned(data.size), b"\0") for _, _, data in tensors.values())
    path.write_bytes(encode_header(metadata, entries) + b"".join(parts))
    return path


def renamed(tensors, rules):
    """The first rule that matches holds."""

    def rename(name):
        for pattern, replacement in rules.items():
            if re.search(pattern, name):
                return re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def as_llama_cpp(source, model):
    """The metadata and the tensors. `model` is the file of the mini preset."""
    metadata, tensors = read_gguf(source)
    main_metadata, main_tensors = read_gguf(model)
    if "dspark.block_size" in metadata:
        return {
            "general.architecture": "dflash",
            "dflash.block_count": 3,
            "dflash.embedding_length": 512,
            "dflash.expert_used_count": 6,
            "dflash.block_size": 5,
            "dflash.target_layers": (4, 5, 6),
            "tokenizer.ggml.tokens": main_metadata["tokenizer.ggml.tokens"],
            "tokenizer.ggml.mask_token_id": metadata["dspark.noise_token_id"],
        }, renamed(tensors, DFLASH)
    (fmt, _, first), (_, _, second) = (tensors.pop(f"mtp.0.{x}_proj.weight") for x in "eh")
    joined = np.hstack([first.reshape(512, -1), second.reshape(512, -1)])
    tensors["mtp.0.eh_proj.weight"] = fmt, (512, 1024), joined
    ends = {
        f"{n}.weight": main_tensors[f"{n}.weight"] for n in ("token_embd", "output", "output_norm")
    }
    return main_metadata | {"deepseek4.block_count": 7}, ends | renamed(tensors, NEXTN)


def write_official(folder, source):
    """Only the drafter's file of a checkpoint, with its values in f32."""
    metadata, tensors = read_gguf(source)
    arrays = {}
    for name, (fmt, shape, data) in renamed(tensors, OFFICIAL).items():
        values = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[fmt.name]).reshape(shape)
        members = values if "{E}" in name else [values]
        arrays |= {name.format(E=index): each for index, each in enumerate(members)}
    save_file(arrays, folder / "model.safetensors")
    settings = dspark_settings(metadata)
    settings |= {"model_type": "deepseek_v4", "num_hidden_layers": 6, "vocab_size": 1024}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def as_released(source):
    """Random tensors of the drafter's shapes and sizes, under DeepSeek's names.

    Returns them in DeepSeek's types, the very same values in F32, and the keys of `config.json`.
    """
    metadata, tensors = read_gguf(source)
    random, stored, plain = np.random.default_rng(0), {}, {}
    for pattern, (fmt, shape, data) in renamed(tensors, OFFICIAL).items():
        original = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[fmt.name]).reshape(shape)
        for index, values in enumerate(original if "{E}" in pattern else [original]):
            name = pattern.format(E=index)
            if "{E}" in pattern or re.search(IN_FP8, name):
                dtype, draw = ("I8", random_fp4) if "{E}" in pattern else ("F8_E4M3", random_fp8)
                values, codes, scales = draw(random, values.shape, values.std())
                stored[name] = dtype, codes
                stored[name.replace(".weight", ".scale")] = "F8_E8M0", scales
            elif name.endswith(".weight"):
                upper = values.view(np.uint32) >> 16
                stored[name] = "BF16", upper.astype(np.uint16)
                values = (upper << 16).view(np.float32)
            else:
                stored[name] = "F32", values
            plain[name] = "F32", values.astype(np.float32)
    return stored, plain, dspark_settings(metadata)


def dspark_settings(metadata):
    return {k.replace(".", "_"): v for k, v in metadata.items() if k.startswith("dspark.")}


def write_hollow_shard(path, rows, experts):
    """From a listing's [name, dtype, shape] rows."""
    table, end = {}, 0
    for pattern, dtype, shape in rows:
        for expert in range(experts if "{E}" in pattern else 1):
            start, end = end, end + math.prod(shape) * ITEM_BYTES.get(dtype, 1)
            fields = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            table[pattern.format(E=expert)] = fields
    header = json.dumps(table).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + end)
