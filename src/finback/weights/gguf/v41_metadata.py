"""The keys that only V4.1 has, as llama.cpp spells them: which layers share KV, and Engram."""

import itertools
from typing import TypeVar

from finback.core.config import Engram, EngramTable, Sharing
from finback.weights.gguf.keys import Keys

MAX_ROWS = 2**31 - 1  # of one table, since row numbers are i32
MAX_NGRAM, MAX_HEADS = 16, 256
_MAX_BLOCKS = 1 << 16
_CANDIDATES = "attention.indexer.candidate_source_layer"

_Item = TypeVar("_Item")


def read_sharing(keys: Keys, ratios: tuple[int, ...]) -> Sharing:
    """Read which layers make compressed KV and choose among it, so that each layer has a source."""
    compressing = [layer for layer, ratio in enumerate(ratios) if ratio]
    kv_sources = _layers(keys, "attention.kv_source_layers", compressing)
    starts = {layer for layer in compressing if not layer or ratios[layer - 1] != ratios[layer]}
    if not starts <= set(kv_sources):
        needed = f"the layers where the compression ratio changes, {sorted(starts)}, among them"
        raise keys.refusal("attention.kv_source_layers", needed)
    index_sources = _layers(keys, "attention.indexer.source_layers", compressing)
    if not set(kv_sources) <= set(index_sources):
        needed = f"the layers that make compressed KV, {list(kv_sources)}, among them"
        raise keys.refusal("attention.indexer.source_layers", needed)
    if not kv_sources or keys[_CANDIDATES] != kv_sources[-1]:
        raise keys.refusal(_CANDIDATES, "the last of the layers that make compressed KV")
    keys.allow_only("attention.indexer.candidate_block_size", Sharing.block_entries)
    top_k = keys.integer("attention.indexer.top_k")
    # The newest block may hold a single entry, and the candidates must still hold a whole top k.
    least = 1 + -(-(top_k - 1) // Sharing.block_entries)
    blocks = keys.integer("attention.indexer.candidate_top_k_blocks", least=least, most=_MAX_BLOCKS)
    return Sharing(kv_sources=kv_sources, index_sources=index_sources, candidate_blocks=blocks)


def read_engram(keys: Keys, layers: int, vocab: int) -> Engram:
    """Read Engram's hash constants, and refuse any with which a hash could overflow."""
    numbers = _layers(keys, "ple.layers", list(range(layers)))
    ngram = keys.integer("ple.ngram_size", least=2, most=MAX_NGRAM)
    columns = (ngram - 1) * keys.integer("ple.heads_per_ngram", most=MAX_HEADS)
    token_map = keys.array("engram.token_map", int)
    if len(token_map) != vocab or not 0 <= min(token_map) <= max(token_map) < vocab:
        raise keys.refusal("engram.token_map", f"a class for each of the {vocab:,} tokens")

    multipliers = keys.array("ple.layer_multipliers", int)
    most = (2**63 - 1) // max(*token_map, 1)
    if len(multipliers) != ngram * len(numbers) or not all(0 < n <= most for n in multipliers):
        needed = f"{ngram} numbers from 1 to {most:,} for each table"
        raise keys.refusal("ple.layer_multipliers", needed)
    primes = keys.array("ple.head_vocab_sizes", int)
    by_table = _split(primes, columns)
    if len(primes) != columns * len(numbers) or not all(
        min(table) > 0 and sum(table) <= MAX_ROWS for table in by_table
    ):
        needed = f"{columns} sizes for each table, of {MAX_ROWS:,} rows at most in all"
        raise keys.refusal("ple.head_vocab_sizes", needed)
    offsets = tuple(itertools.accumulate(primes, initial=0))[:-1]
    if "ple.head_offsets" in keys and keys["ple.head_offsets"] != offsets:
        raise keys.refusal("ple.head_offsets", "each column to follow the one before it")
    return Engram(
        tables=tuple(map(EngramTable, numbers, _split(multipliers, ngram), by_table)),
        row_values=keys.integer("embedding_length_per_layer_input"),
        token_map=token_map,
        pad_class=token_map[keys.integer("engram.pad_token_id", least=0, most=vocab - 1)],
    )


def _layers(keys: Keys, key: str, allowed: list[int]) -> tuple[int, ...]:
    layers = keys.array(key, int)
    if list(layers) != sorted(set(layers) & set(allowed)):
        raise keys.refusal(key, f"layers in rising order, out of {allowed!r:.60}")
    return layers


def _split(items: tuple[_Item, ...], size: int) -> list[tuple[_Item, ...]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
