"""From `config.json`, DeepSeek's or one saved by `transformers`, to GGUF's keys.

What the values may be is decided where those keys are read, for every layout alike.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from finback.core.config import V4, V41
from finback.core.errors import ModelFileError
from finback.weights.family import INSTEAD
from finback.weights.gguf.header import Value
from finback.weights.gguf.metadata import CONFIG_NAMES
from finback.weights.safetensors.engram_keys import ENGRAM_NAMES

MODEL_TYPES: Mapping[str, str] = {"deepseek_v4": V4, "deepseek_v41": V41, "deepseek_v41_text": V41}

_DSPARK_KEYS = (
    "block_size",
    "markov_rank",
    "noise_token_id",
    "target_layer_ids",
    "num_experts_per_tok",
)
_BUILT_IN: Mapping[str, object] = {
    "scoring_func": "sqrtsoftplus",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}

_Setting = tuple[str, str, Any]  # the key in GGUF, where it is in `config.json`, and the value


@dataclass(frozen=True)
class Translation:
    """The settings of a `config.json` under GGUF's keys."""

    metadata: Mapping[str, Value]
    spellings: Mapping[str, str]  # each key's name in `config.json`, for messages


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a `config.json` with the settings of its `text_config`, as V4.1 has, at the top."""
    own = {
        name: value for name, value in _object(config, "text_config").items() if value is not None
    }
    return {**config, **own, "model_type": config.get("model_type")}


def translate(config: Mapping[str, Any]) -> Translation:
    _check_kind(config)
    architecture = MODEL_TYPES[config["model_type"]]
    settings = [
        *((key, name, config.get(name)) for key, name in {**CONFIG_NAMES, **ENGRAM_NAMES}.items()),
        *_derived(config),
        *_rotary(config),
    ]
    settings = [(f"{architecture}.{key}", name, value) for key, name, value in settings]
    settings += [(f"dspark.{k}", f"dspark_{k}", config.get(f"dspark_{k}")) for k in _DSPARK_KEYS]
    metadata: dict[str, Value] = {"general.architecture": architecture}
    spellings: dict[str, str] = {}
    for key, name, value in settings:  # a later one overrides, as in `transformers`
        spellings.setdefault(key, name)
        if value is not None:
            metadata[key], spellings[key] = _as_value(name, value), name
    return Translation(metadata, spellings)


def _check_kind(config: Mapping[str, Any]) -> None:
    """Refuse another architecture, quantisation or activation than finback runs.

    Model types are compared whole, because those of other models begin with ours.
    """
    if (found := config.get("model_type")) not in list(MODEL_TYPES):
        raise ModelFileError(
            f"model_type is {found!r:.80}, and finback runs only 'deepseek_v4' and 'deepseek_v41' "
            f"(DeepSeek V4 and V4.1). {INSTEAD}"
        )
    method = _object(config, "quantization_config").get("quant_method", "fp8")
    if config.get("quantization"):
        method = "MLX"
    if method != "fp8":
        raise ModelFileError(
            f"the weights are quantised by {method!r:.40}, and finback reads only plain floats and "
            f"DeepSeek's own FP8 and FP4 from safetensors. {INSTEAD}"
        )
    for name, value in _BUILT_IN.items():
        if config.get(name, value) != value:
            raise _refusal(name, config[name], repr(value))


def _derived(config: Mapping[str, Any]) -> Iterator[_Setting]:
    """Yield the settings that `transformers` saves in a form of its own."""
    if (kinds := config.get("layer_types")) is not None:
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
        rates |= {**_object(config, "compress_rates"), "sliding_attention": 0}
        if not isinstance(kinds, list) or not all(kind in list(rates) for kind in kinds):
            raise _refusal("layer_types", kinds, f"a list of {', '.join(rates)!r:.120}")
        ratios = [rates[kind] for kind in kinds]
        yield "attention.compress_ratios", "layer_types with compress_rates", ratios
    if (kinds := config.get("mlp_layer_types")) is not None:
        hashed = kinds.count("hash_moe") if isinstance(kinds, list) else None
        if hashed is None or any(kind != "moe" for kind in kinds[hashed:]):
            raise _refusal("mlp_layer_types", kinds, "'hash_moe' layers, and then only 'moe'")
        yield "hash_layer_count", "mlp_layer_types", hashed
    if (fraction := config.get("partial_rotary_factor")) is not None:
        head = config.get("head_dim")
        if not (type(fraction) in (int, float) and 0 < fraction <= 1):
            raise _refusal("partial_rotary_factor", fraction, "a fraction")
        if type(head) is int and 0 < head < 2**31:
            yield "rope.dimension_count", "partial_rotary_factor of head_dim", int(fraction * head)


def _rotary(config: Mapping[str, Any]) -> Iterator[_Setting]:
    where = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    scaling = _object(config, where)
    if "compress" in scaling:
        main, scaling = _object(scaling, "main"), _object(scaling, "compress")
        if (kind := _scaling_kind(main, f"{where}.main")) != "default":
            raise _refusal(f"{where}.main.rope_type", kind, "'default'")
        yield "rope.freq_base", f"{where}.main.rope_theta", main.get("rope_theta")
        where += ".compress"
        yield "attention.compress_rope_freq_base", f"{where}.rope_theta", scaling.get("rope_theta")
    kind = _scaling_kind(scaling, where)
    if kind == "default":  # which is YaRN that stretches nothing
        context = config.get("max_position_embeddings")
        kind, scaling = "yarn", {"factor": 1.0, "original_max_position_embeddings": context}
    if where.startswith("rope_parameters"):
        factor = _object(config, "rope_scaling").get("factor")
        if factor not in (None, scaling.get("factor")):
            raise _refusal("rope_scaling.factor", factor, f"it to agree with {where}")
    if scaling.get("truncate", True) is not True:
        raise _refusal(f"{where}.truncate", scaling["truncate"], "True")
    yield "rope.scaling.type", f"{where}.type", kind
    for key, name, default in (
        ("factor", "factor", None),
        ("original_context_length", "original_max_position_embeddings", None),
        ("yarn_beta_fast", "beta_fast", 32),
        ("yarn_beta_slow", "beta_slow", 1),
        ("attn_factor", "attention_factor", None),
    ):
        yield f"rope.scaling.{key}", f"{where}.{name}", scaling.get(name, default)


def _scaling_kind(scaling: Mapping[str, Any], where: str) -> Any:
    """Return the kind of RoPE scaling, which has two spellings and may be left out."""
    new, old = scaling.get("rope_type"), scaling.get("type")
    if new is not None and old is not None and new != old:
        raise _refusal(f"{where}.type", old, f"it to agree with rope_type, which is {new!r:.40}")
    if new is not None or old is not None:
        return old if new is None else new
    if "beta_fast" in scaling or "beta_slow" in scaling:  # no other kind has those
        return "yarn"
    if scaling.keys() - {"type", "rope_type", "rope_theta", "partial_rotary_factor"}:
        raise ModelFileError(
            f"{where} has no type, so its settings could mean several things. DeepSeek V4 has "
            '"type": "yarn"'
        )
    return "default"


def _object(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = parent.get(name) or {}
    if not isinstance(value, dict):
        raise _refusal(name, value, "an object")
    return value


def _as_value(name: str, value: Any) -> Value:
    """Convert a JSON value to a GGUF value.

    Floats take 32 bits, as in a GGUF, so that a model has one `Config` in every layout.
    """
    if isinstance(value, list) and all(type(item) is int for item in value):
        return tuple(value)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    raise _refusal(name, value, "a number, a name or a list of integers")


def _refusal(name: str, value: object, needed: str) -> ModelFileError:
    return ModelFileError(f"{name} is {value!r:.80}, and finback needs {needed}")
