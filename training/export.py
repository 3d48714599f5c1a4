"""Writes a checkpoint as a GGUF: `python -m training.export FOLDER FILE`.

Names, keys and types follow the published DeepSeek V4 Flash files, but the experts are Q8_0.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer
from torch import Tensor
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from training import transcript
from training.architecture import HASH_LAYERS, RATIOS
from training.initial import untrained
from training.vocabulary import CONTROL, MARKUP

Stored = tuple[str, Type, Tensor]


def stored_tensors(model: DeepseekV4ForCausalLM) -> Iterator[Stored]:
    """Each tensor's GGUF name and type, with a view of its values in the model."""
    body = model.model
    yield "token_embd.weight", Type.F16, body.embed_tokens.weight
    for index, layer in enumerate(body.layers):
        for name, kind, values in (*_attention(layer), *_experts(layer)):
            suffix = "bias" if name == "exp_probs_b" else "weight"
            yield f"blk.{index}.{name}.{suffix}", kind, values
    yield "output_hc_fn.weight", Type.F16, body.hc_head.hc_fn
    yield "output_hc_scale.weight", Type.F32, body.hc_head.hc_scale
    yield "output_hc_base.weight", Type.F32, body.hc_head.hc_base
    yield "output_norm.weight", Type.F32, body.norm.weight
    yield "output.weight", Type.Q8_0, model.lm_head.weight


def _attention(layer: Any) -> Iterator[Stored]:
    attention = layer.self_attn
    yield from _hyper_connection("hc_attn", layer.attn_hc)
    yield "attn_norm", Type.F32, layer.input_layernorm.weight
    yield "attn_q_a", Type.Q8_0, attention.q_a_proj.weight
    yield "attn_q_a_norm", Type.F32, attention.q_a_norm.weight
    yield "attn_q_b", Type.Q8_0, attention.q_b_proj.weight
    yield "attn_kv", Type.Q8_0, attention.kv_proj.weight
    yield "attn_kv_a_norm", Type.F32, attention.kv_norm.weight
    yield "attn_sinks", Type.F32, attention.sinks
    yield "attn_output_a", Type.Q8_0, attention.o_a_proj.weight
    yield "attn_output_b", Type.Q8_0, attention.o_b_proj.weight
    if attention.compressor is None:
        return
    yield from _compressor("attn_compressor", attention.compressor)
    if (indexer := attention.compressor.indexer) is not None:
        yield "indexer.attn_q_b", Type.F16, indexer.q_b_proj.weight
        yield "indexer.proj", Type.F16, indexer.scorer.weights_proj.weight
        yield from _compressor("indexer_compressor", indexer)


def _experts(layer: Any) -> Iterator[Stored]:
    block = layer.mlp
    yield from _hyper_connection("hc_ffn", layer.ffn_hc)
    yield "ffn_norm", Type.F32, layer.post_attention_layernorm.weight
    yield "ffn_gate_inp", Type.F16, block.gate.weight
    if block.is_hash:
        yield "ffn_gate_tid2eid", Type.I32, block.gate.tid2eid
    else:
        yield "exp_probs_b", Type.F32, block.gate.e_score_correction_bias
    gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
    for name, routed in (("gate", gate), ("up", up), ("down", block.experts.down_proj)):
        yield f"ffn_{name}_exps", Type.Q8_0, routed
        yield f"ffn_{name}_shexp", Type.Q8_0, getattr(block.shared_experts, f"{name}_proj").weight


def _hyper_connection(name: str, connection: Any) -> Iterator[Stored]:
    yield f"{name}_fn", Type.F16, connection.fn
    yield f"{name}_scale", Type.F32, connection.scale
    yield f"{name}_base", Type.F32, connection.base


def _compressor(name: str, compressor: Any) -> Iterator[Stored]:
    yield f"{name}_ape", Type.F16, compressor.position_bias
    yield f"{name}_kv", Type.F16, compressor.kv_proj.weight
    yield f"{name}_gate", Type.F16, compressor.gate_proj.weight
    yield f"{name}_norm", Type.F32, compressor.kv_norm.weight


def _hyper_parameters(config: DeepseekV4Config) -> dict[str, Any]:
    c = config.to_dict()
    yarn = c["rope_parameters"]["compress"]
    return {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "vocab_size": c["vocab_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": 1,
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.output_lora_rank": c["o_lora_rank"],
        "attention.output_group_count": c["o_groups"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "attention.sliding_window": c["sliding_window"],
        "attention.compress_ratios": list(RATIOS),
        "attention.compress_rope_freq_base": c["compress_rope_theta"],
        "attention.indexer.head_count": c["index_n_heads"],
        "attention.indexer.key_length": c["index_head_dim"],
        "attention.indexer.top_k": c["index_topk"],
        "rope.dimension_count": c["qk_rope_head_dim"],
        "rope.freq_base": c["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": yarn["factor"],
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": yarn["beta_fast"],
        "rope.scaling.yarn_beta_slow": yarn["beta_slow"],
        "expert_count": c["n_routed_experts"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_shared_count": 1,
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "expert_gating_func": 4,  # sqrt(softplus)
        "expert_weights_scale": c["routed_scaling_factor"],
        "expert_weights_norm": True,
        "hash_layer_count": HASH_LAYERS,
        "swiglu_clamp_exp": [c["swiglu_limit"]] * c["num_hidden_layers"],
        "hyper_connection.count": c["hc_mult"],
        "hyper_connection.sinkhorn_iterations": c["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": c["hc_eps"],
    }


def _add_tokenizer(writer: gguf.GGUFWriter, path: Path) -> None:
    bpe = json.loads(path.read_text(encoding="utf-8"))["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    kinds = dict.fromkeys(CONTROL, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(MARKUP, gguf.TokenType.USER_DEFINED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("joyai-llm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(tokens.index(transcript.BOS))
    writer.add_eos_token_id(tokens.index(transcript.EOS))
    writer.add_pad_token_id(tokens.index(transcript.PAD))
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)


@torch.no_grad()
def export(folder: Path, path: Path) -> None:
    # A checkpoint has no indexers: they are never trained, and keep their first weights.
    model = untrained(Tokenizer.from_file(str(folder / "tokenizer.json")))
    model.load_state_dict(model.state_dict() | torch.load(folder / "checkpoint.pt")["model"])

    writer = gguf.GGUFWriter(path, "deepseek4")
    writer.add_type("model")
    writer.add_name("finback demo")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in _hyper_parameters(model.config).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"deepseek4.{key}", value, kind)
    _add_tokenizer(writer, folder / "tokenizer.json")
    for name, stored_as, values in stored_tensors(model):
        array = values.detach().contiguous().numpy()
        packed = array.astype("<i4") if stored_as is Type.I32 else gguf.quantize(array, stored_as)
        writer.add_tensor(name, packed, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    export(arguments.folder, arguments.file)


if __name__ == "__main__":
    main()
