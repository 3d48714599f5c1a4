"""What each publisher calls a drafter's tensors. Each function takes finback's name for one."""

from collections.abc import Mapping

from finback.weights.drafters.schema import Design

MTP_ARCHITECTURE, DSPARK_ARCHITECTURE = "deepseek4_mtp_support", "deepseek4-dspark"  # antirez's
V41_DSPARK_ARCHITECTURE = "deepseek41-dspark"
DFLASH_ARCHITECTURE = "dflash"  # llama.cpp's for DSpark; its MTP has the main model's

# DeepSeek puts a drafter's inputs in its first block and its outputs in its last.
_FIRST_BLOCK = ("enorm", "hnorm", "e_proj", "h_proj", "main_proj", "main_norm")
_LAST_BLOCK: Mapping[str, str] = {
    "output_hc_fn": "hc_head_fn",
    "output_hc_base": "hc_head_base",
    "output_hc_scale": "hc_head_scale",
    "output_norm": "norm",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "confidence": "confidence_head.proj",
}
_DFLASH: Mapping[str, str] = {
    "main_proj": "fc",
    "main_norm": "enc.output_norm",
    "confidence": "conf_proj",
}
_NEXTN: Mapping[str, str] = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "e_proj": "eh_proj",  # the first half of its inputs
    "h_proj": "eh_proj",
    "output_norm": "shared_head_norm",
}


def as_in_v4(name: str) -> str:
    """Give V4's name to a stored Markov table, which V4.1's checkpoint calls otherwise."""
    renamed = name.replace("markov_head.embed.", "markov_head.markov_w1.")
    return renamed.replace("markov_head.head.", "markov_head.markov_w2.")


def antirez_name(name: str, design: Design) -> str:
    if name.startswith("blk."):
        return _renumbered(name, "mtp", design)
    stem = name.removesuffix(".weight")
    if stem in _FIRST_BLOCK:
        return f"mtp.0.{name}"
    return f"mtp.{len(design.layers) - 1}.{_LAST_BLOCK[stem]}.weight"


def llama_cpp_name(name: str, design: Design) -> str:
    stem = name.removesuffix(".weight")
    if design.kind == "mtp":
        return f"blk.{design.layers[0]}.nextn.{_NEXTN[stem]}.weight" if stem in _NEXTN else name
    if name.startswith("blk."):
        return _renumbered(name, "blk", design)
    return f"{_DFLASH.get(stem, stem)}.weight"


def _renumbered(name: str, prefix: str, design: Design) -> str:
    _, layer, rest = name.split(".", 2)
    return f"{prefix}.{int(layer) - design.layers.start}.{rest}"
