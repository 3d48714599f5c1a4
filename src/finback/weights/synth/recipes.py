"""Each synthetic tensor's format and distribution, chosen to keep a deep random model stable."""

import math
from dataclasses import dataclass, replace

from finback.core.config import V41, Config
from finback.weights.formats import F32, FP8_ROW, I32, Format
from finback.weights.gguf.header import TensorDeclaration
from finback.weights.gguf.v41_antirez import I8_TYPE_ID
from finback.weights.schema import TensorSpec, stage_tensors
from finback.weights.synth.mixes import Mix

# The spread of a router's biases. With the wider one, 56 of 256 experts take 60% of its choices.
ROUTINGS = {"even": 0.0, "skewed": 0.15}


@dataclass(frozen=True)
class Recipe:
    """One synthetic tensor's name, shape and format, and the distribution of its values."""

    name: str
    shape: tuple[int, ...]
    format: Format
    std: float = 0.0
    mean: float = 0.0
    skew: float = 0.0  # if set, the values become quantiles of a normal with this deviation
    as_bf16: bool = False  # if set, its F32 values are cut down to those of bf16

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape)

    def declaration(self, offset: int) -> TensorDeclaration:
        if self.format == FP8_ROW:
            shape = (self.shape[0], FP8_ROW.block_bytes)
            return TensorDeclaration(self.name, I8_TYPE_ID, shape, offset)
        assert self.format.type_id is not None, "mixes hold only ggml's formats"
        return TensorDeclaration(self.name, self.format.type_id, self.shape, offset)


def recipes(config: Config, mix: Mix, router_skew: float = 0.0) -> list[Recipe]:
    """Every tensor of the model, in file order."""
    specs = stage_tensors(config, range(config.layers), embedding=True, head=True)
    return [_recipe(spec, config, mix, router_skew) for spec in specs]


def _recipe(spec: TensorSpec, config: Config, mix: Mix, router_skew: float) -> Recipe:
    def values(fmt: Format, std: float, mean: float = 0.0) -> Recipe:
        return Recipe(spec.name, spec.shape, fmt, std, mean)

    def norm(gain: float) -> Recipe:
        return values(F32, 0.2 * gain, gain)

    def matrix(std: float) -> Recipe:
        return values(mix.format_of(spec.name, config.layers), std)

    def projection(gain: float) -> Recipe:
        """Maps inputs of RMS 1 to outputs of RMS `gain`."""
        return matrix(gain / math.sqrt(spec.shape[-1]))

    # Layers share one budget of variance; otherwise a deep random model is chaotic.
    depth_scale = 1 / math.sqrt(config.layers)
    parts, v41 = spec.name.split("."), config.architecture == V41
    match role := parts[-2]:
        case "engram_gate":
            return values(F32, 0.3, 1.0)
        case "engram_kv":
            return projection(0.8)
        case "attn_q_b" if v41 and "indexer" not in parts:
            return projection(1.3)  # not 1, so that a norm for each head, as in V4, would show
        case "attn_compressor_kv" if v41:
            return projection(0.03)  # faint, so that V4's epsilon in the next norm would show
        case "token_embd" | "attn_compressor_ape" | "indexer_compressor_ape":
            return matrix(1.0)
        case "hc_attn_scale" | "hc_ffn_scale" | "output_hc_scale":
            return values(F32, 0.2, 0.6)
        case "hc_attn_base" | "hc_ffn_base" | "output_hc_base":
            return values(F32, 0.8)
        case "attn_sinks":
            return values(F32, 2.0, 4.0)
        case "exp_probs_b":
            return replace(values(F32, 0.05), skew=router_skew)
        case "ffn_gate_tid2eid":
            return values(I32, 0.0)
        case "attn_kv_a_norm":
            return norm(1.15 if v41 else 1.5)
        case "attn_compressor_norm" | "indexer_compressor_norm":
            # It is louder than the window, so that a few compressed entries matter.
            return norm(1.25 if v41 else 1.75)
        case _ if role.endswith("_norm"):
            return norm(1.0)
        case "attn_q_a" | "attn_q_b" | "attn_kv" if "indexer" not in parts:
            return projection(0.7)
        case "attn_output_a":
            return projection(1.0)
        case "attn_output_b":
            return projection((1.5 if v41 else 1.2) * depth_scale)
        case "ffn_gate_exps" | "ffn_up_exps" | "ffn_gate_shexp" | "ffn_up_shexp":
            return projection(4.0)  # about 1% of values pass the clamp at 10
        case "ffn_down_exps":
            # Top-k layers are quieter, so that one flipped near-tie does not set off the next.
            hashed = config.layer(int(parts[1])).routing == "hash"
            return projection(0.08 if hashed else 0.035 * depth_scale)
        case "ffn_down_shexp":
            return projection(0.07 * depth_scale)
        case "output":
            return projection(2.0)
        case _:  # mHC, compressors, the indexer and the router
            return projection(1.0)
