"""From DeepSeek's tensor names, and from those of `transformers`, to GGUF's."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

FUSED_EXPERTS = "ffn_gate_up_exps.weight"  # `transformers` stacks gate on up; no GGUF name


class Role(NamedTuple):
    """The GGUF name of the tensor that a stored one belongs to, and whether it is the scales."""

    name: str
    is_scale: bool


_PROJECTIONS = (("gate", "w1"), ("up", "w3"), ("down", "w2"))


def _top_names() -> Iterator[tuple[str, ...]]:
    """Yield each GGUF name outside the layers, then its other spellings, without `.weight`."""
    yield "token_embd", "embed", "embed_tokens"
    yield "output", "head", "lm_head"
    yield "output_norm", "norm"
    for part in ("fn", "base", "scale"):
        yield f"output_hc_{part}", f"hc_head_{part}", f"hc_head.hc_{part}"


def _layer_names() -> Iterator[tuple[str, ...]]:
    """Yield each GGUF name inside a layer, then its other spellings, without `.weight`.

    The spellings apply once `self_attn.` has become `attn.`, and `mlp.` has become `ffn.`.
    """
    for sublayer in ("attn", "ffn"):
        for part in ("fn", "base", "scale"):
            yield f"hc_{sublayer}_{part}", f"hc_{sublayer}_{part}", f"{sublayer}_hc.{part}"
    yield "attn_norm", "attn_norm", "input_layernorm"
    yield "ffn_norm", "ffn_norm", "post_attention_layernorm"
    yield "attn_q_a", "attn.wq_a", "attn.q_a_proj"
    yield "attn_q_a_norm", "attn.q_norm", "attn.q_a_norm"
    yield "attn_q_b", "attn.wq_b", "attn.q_b_proj"
    yield "attn_kv", "attn.wkv", "attn.kv_proj"
    yield "attn_kv_a_norm", "attn.kv_norm", "attn.norm"
    yield "attn_sinks", "attn.attn_sink", "attn.sinks"
    yield "attn_output_a", "attn.wo_a", "attn.o_a_proj"
    yield "attn_output_b", "attn.wo_b", "attn.o_b_proj"
    yield "indexer.attn_q_b", "attn.indexer.wq_b", "attn.compressor.indexer.q_b_proj"
    yield "indexer.proj", "attn.indexer.weights_proj", "attn.compressor.indexer.scorer.weights_proj"
    yield "indexer.attn_k", "attn.indexer.wk"
    yield "indexer.k_norm", "attn.indexer.k_norm"
    yield "engram_embd", "engram.embed"
    yield "engram_kv", "engram.wkv"
    yield "engram_q_norm", "engram.q_weight"
    yield "engram_k_norm", "engram.k_weight"
    for name, official, renamed in (
        ("attn_compressor", "attn.compressor", "attn.compressor"),
        ("indexer_compressor", "attn.indexer.compressor", "attn.compressor.indexer"),
    ):
        yield f"{name}_kv", f"{official}.wkv", f"{renamed}.kv_proj"
        yield f"{name}_gate", f"{official}.wgate", f"{renamed}.gate_proj"
        yield f"{name}_ape", f"{official}.ape", f"{renamed}.position_bias"
        yield f"{name}_norm", f"{official}.norm", f"{renamed}.kv_norm"
    yield "ffn_gate_inp", "ffn.gate"
    yield "ffn_gate_tid2eid", "ffn.gate.tid2eid"
    yield "exp_probs_b", "ffn.gate.bias", "ffn.gate.e_score_correction_bias"
    yield "ffn_gate_up_exps", "ffn.experts.gate_up_proj"
    for name, official in _PROJECTIONS:
        for kind, owner in (("exps", "experts"), ("shexp", "shared_experts")):
            yield f"ffn_{name}_{kind}", f"ffn.{owner}.{official}", f"ffn.{owner}.{name}_proj"


def _by_spelling(rows: Iterator[tuple[str, ...]]) -> Mapping[str, str]:
    return {
        spelling: name + (".bias" if name == "exp_probs_b" else ".weight")
        for name, *spellings in rows
        for spelling in spellings
    }


_TOP, _LAYER = _by_spelling(_top_names()), _by_spelling(_layer_names())
_BLOCK = re.compile(r"(?:model\.)?(?:(layers|mtp)\.([0-9]{1,4})\.)?")
_SCALE = re.compile(r"(\.scale|\.weight_scale_inv|_scale_inv)$")


def split_expert(name: str) -> tuple[str, int | None]:
    """Split a tensor's name into what a layer's experts have in common, and the expert's number."""
    owner, _, rest = name.partition(".experts.")
    number, _, matrix = rest.partition(".")
    if number.isdecimal() and len(number) <= 4:
        return f"{owner}.experts.{matrix}", int(number)
    return name, None


@functools.lru_cache(maxsize=64)  # hundreds of experts in a row have the same few names
def role_of(name: str) -> Role | None:
    """Return the role of a stored name from which any expert's number has been removed.

    The result is None for a tensor that a text model does not use, such as a vision tower's.
    """
    block = _BLOCK.match(name)
    assert block is not None  # it matches the empty string
    kind, number = block.groups()
    name = re.sub(r"^mlp\.", "ffn.", re.sub(r"^self_attn\.", "attn.", name[block.end() :]))
    names = _LAYER if kind else _TOP
    is_scale = name not in names and _SCALE.search(name) is not None  # some weights end like one
    stem = _SCALE.sub("", name) if is_scale else name.removesuffix(".weight")
    if stem not in names and kind != "mtp":
        return None
    prefix = {None: "", "layers": f"blk.{number}.", "mtp": f"mtp.{number}."}[kind]
    # What a drafter has beyond a layer keeps DeepSeek's name.
    return Role(prefix + names.get(stem, f"{stem}.weight"), is_scale)
