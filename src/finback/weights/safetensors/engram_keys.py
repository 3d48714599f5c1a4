"""The hash constants of Engram, which a GGUF holds and a `config.json` only implies."""

import itertools
from collections.abc import Mapping, Sequence

from finback.core.config import V41
from finback.weights.engram import multipliers, primes_from, token_classes
from finback.weights.gguf.header import Value
from finback.weights.gguf.keys import Keys
from finback.weights.gguf.v41_metadata import MAX_HEADS, MAX_NGRAM, MAX_ROWS

MAX_TABLES = 16

# What `config.json` calls each key. No GGUF has the last two.
ENGRAM_NAMES: Mapping[str, str] = {
    "ple.layers": "engram_layer_ids",
    "ple.ngram_size": "engram_max_ngram_size",
    "ple.heads_per_ngram": "engram_n_heads",
    "embedding_length_per_layer_input": "engram_head_dim",
    "engram.pad_token_id": "engram_pad_token_id",
    "engram.buckets": "engram_vocab_size",
    "engram.classes": "engram_compressed_vocab_size",
}


def derived_keys(keys: Keys, tokens: Sequence[str]) -> dict[str, Value]:
    """Derive the constants as DeepSeek's code does, under their keys in a GGUF."""
    layers = keys.array("ple.layers", int)
    if len(layers) > MAX_TABLES or min(layers, default=0) < 0:
        raise keys.refusal("ple.layers", f"at most {MAX_TABLES} of the model's layers")
    ngram = keys.integer("ple.ngram_size", least=2, most=MAX_NGRAM)
    columns = (ngram - 1) * keys.integer("ple.heads_per_ngram", most=MAX_HEADS)
    primes = primes_from(keys.integer("engram.buckets", least=2, most=MAX_ROWS // columns))
    token_map = token_classes(tokens)
    classes = max(token_map) + 1
    if keys["engram.classes"] != classes:  # every hash would read a valid but wrong row
        raise keys.refusal("engram.classes", f"the {classes:,} classes that tokenizer.json gives")
    factors = (each for layer in layers for each in multipliers(layer, classes, ngram))
    return {
        f"{V41}.engram.token_map": tuple(token_map),
        f"{V41}.ple.layer_multipliers": tuple(factors),
        f"{V41}.ple.head_vocab_sizes": tuple(itertools.islice(primes, columns * len(layers))),
    }
