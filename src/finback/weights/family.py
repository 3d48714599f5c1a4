"""Tells a DeepSeek V4 that finback runs from its relatives, and says what to use for those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from finback.core.config import V4, V41, Config
from finback.core.errors import ModelFileError
from finback.weights.gguf.header import Value

INSTEAD = "`finback pull` lists files that work"

_DRAFTER = "a drafter, which cannot run without its main model, and belongs after --draft"
_RELATIVES: Mapping[Value, str] = {
    "deepseek4_mtp_support": _DRAFTER,
    "deepseek4-dspark": _DRAFTER,
    "deepseek41-dspark": _DRAFTER,
    "deepseek4-dflash-draft": _DRAFTER,
    "dflash": _DRAFTER,
    "deepseek41-engram": "V4.1's Engram tables, without the model",
}
_EARLY_ENDINGS = (".attn_kv_latent.weight", ".attn_kv_latent", ".attn_sinks")


def check_main_model(metadata: Mapping[str, Value], tensors: Sequence[str]) -> None:
    """Refuse a GGUF that is not a DeepSeek V4 or V4.1 main model, and say what it is instead.

    Architectures are compared whole, because the names of other models and of drafters begin with
    ours.
    """
    found = metadata.get("general.architecture")
    if found is None:
        raise ModelFileError("the key general.architecture is missing")
    if found not in (V4, V41):
        aside = f" ({_RELATIVES[found]})" if found in _RELATIVES else ""
        raise ModelFileError(
            f"the architecture is {found!r:.80}{aside}, "
            f"and finback runs only {V4!r} and {V41!r} (DeepSeek V4 and V4.1). {INSTEAD}"
        )
    if is_drafter(tensors):
        raise ModelFileError(f"this is llama.cpp's MTP file, {_DRAFTER}. {INSTEAD}")
    if found == V41 and not {f"{V41}.ple.layers", f"{V41}.engram.encoding"} & metadata.keys():
        raise ModelFileError(
            f"it lacks the key {V41}.ple.layers, so it is from a fork of llama.cpp, from before "
            f"the mainline supported DeepSeek V4.1. {INSTEAD}"
        )
    if early := next((name for name in tensors if name.endswith(_EARLY_ENDINGS)), None):
        raise ModelFileError(
            f"it has tensor {early!r:.80}, so it is from a fork of llama.cpp, from before the "
            f"mainline supported DeepSeek V4. {INSTEAD}"
        )


def is_drafter(tensors: Sequence[str]) -> bool:
    """Whether these tensors are those of llama.cpp's MTP file.

    That file declares the whole model, and holds only a block after its layers.
    """
    blocks = _blocks(tensors)
    return bool(blocks) and blocks == _drafting_blocks(tensors)


def without_drafter_blocks(
    config: Config, metadata: Mapping[str, Value], tensors: Sequence[str]
) -> Config:
    """Return `config` without its last layer, if that is really the MTP block.

    Most files leave that block out of `block_count`, but llama.cpp's may count it.

    It is known by its own tensors or, if absent, by not compressing as the last layers do.
    """
    last, held = config.layers - 1, _blocks(tensors)
    absent = (
        metadata.get(f"{V4}.nextn_predict_layers") == 1
        and str(last) not in held
        and str(last - 1) in held
        and config.ratios[last] == 0 < config.ratios[last - 1]
    )
    if not (absent or (last and str(last) in _drafting_blocks(tensors))):
        return config
    return replace(
        config,
        layers=last,
        ratios=config.ratios[:last],
        expert_limits=config.expert_limits[:last],
        shared_limits=config.shared_limits[:last],
    )


def _blocks(tensors: Sequence[str]) -> set[str]:
    return {name.split(".")[1] for name in tensors if name.startswith("blk.")}


def _drafting_blocks(tensors: Sequence[str]) -> set[str]:
    return _blocks([name for name in tensors if ".nextn." in name])
