"""antirez's layout of V4.1, translated into the keys and tensors that the rest of finback knows.

Its keys have the names of `config.json`. An Engram table is an array of bytes, and Engram's gate
is left as two factors.
"""

from collections.abc import Mapping
from dataclasses import replace

from finback.core.config import V41
from finback.core.errors import ModelFileError
from finback.weights.formats import FP8_ROW, Format
from finback.weights.gguf.header import TensorDeclaration, Value
from finback.weights.gguf.keys import Keys
from finback.weights.gguf.metadata import CONFIG_NAMES
from finback.weights.schema import ENGRAM_TABLE

I8_TYPE_ID = 24
ROW_ENCODING = "e4m3_e8m0_32_row264"

_NAMES: Mapping[str, str] = {
    **CONFIG_NAMES,
    "rope.scaling.factor": "rope_scaling.factor",
    "rope.scaling.original_context_length": "rope_scaling.original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "rope_scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope_scaling.beta_slow",
    "ple.layers": "engram.layer_ids",
    "ple.layer_multipliers": "engram.multipliers",
    "ple.head_vocab_sizes": "engram.primes",
    "engram.token_map": "engram.token_map",
}


def is_antirez_layout(metadata: Mapping[str, Value]) -> bool:
    """Whether a V4.1 file has this layout, and not llama.cpp's."""
    return f"{V41}.num_hidden_layers" in metadata


def translate_keys(metadata: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, str]]:
    """Return the model's keys as llama.cpp spells them, and each one's own name for messages."""
    own = Keys(metadata, f"{V41}.")
    own.allow_only("scoring_func", "sqrtsoftplus")
    own.allow_only("hidden_act", "silu")
    own.allow_only("topk_method", "noaux_tc")
    own.allow_only("engram.encoding", ROW_ENCODING)
    keys = {key: own[name] for key, name in _NAMES.items() if name in own}
    context = keys.get("rope.scaling.original_context_length")
    if isinstance(context, float) and context.is_integer():
        keys["rope.scaling.original_context_length"] = int(context)

    # The file leaves these to follow from the lengths of its arrays.
    tables = max(len(own.array("engram.layer_ids", int)), 1)
    ngram = len(own.array("engram.multipliers", int)) // tables
    columns = len(own.array("engram.primes", int)) // tables
    token_map, pad_class = own.array("engram.token_map", int), own["engram.pad_id"]
    if not isinstance(pad_class, int) or pad_class not in token_map:
        raise own.refusal("engram.pad_id", "one of the classes in engram.token_map")
    keys |= {
        "ple.ngram_size": ngram,
        "ple.heads_per_ngram": columns // max(ngram - 1, 1),
        "engram.pad_token_id": token_map.index(pad_class),
        "embedding_length_per_layer_input": FP8_ROW.block_values,
    }
    spellings = {f"{V41}.{key}": f"{V41}.{name}" for key, name in _NAMES.items()} | {
        f"{V41}.ple.ngram_size": f"the number of {V41}.engram.multipliers for a table",
        f"{V41}.ple.heads_per_ngram": f"the number of {V41}.engram.primes for an n-gram",
    }
    translated = {f"{V41}.{key}": value for key, value in keys.items()}
    return {"general.architecture": V41, **translated}, spellings


def as_table(declared: TensorDeclaration) -> tuple[Format, TensorDeclaration] | None:
    """Return the format and the shape in values of an Engram table of bytes, or else None."""
    if declared.type_id != I8_TYPE_ID or not declared.name.endswith(f".{ENGRAM_TABLE}"):
        return None
    if declared.shape[1:] != (FP8_ROW.block_bytes,):
        raise ModelFileError(
            f"tensor {declared.name!r:.80} has the shape {list(declared.shape)}, and an "
            f"Engram table of bytes has rows of {FP8_ROW.block_bytes}"
        )
    return FP8_ROW, replace(declared, shape=(declared.shape[0], FP8_ROW.block_values))
