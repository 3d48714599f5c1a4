"""Engram: before some layers, a token looks up embeddings of the n-grams that end with it.

The rows depend on token ids alone, so a step asks for all of them as it starts, and their reads
overlap the layers before. The last few ids are part of the layer's KV cache, in a ring addressed by
position. So a rejected draft never reaches a later hash, and a snapshot resumes the n-grams too.
"""

from dataclasses import replace

from finback.model.kv_cache import LayerCache, show_to_snapshots
from finback.model.mhc import Mhc
from finback.model.weights import EngramWeights, PendingRows
from finback.ops.interface import V41Ops
from finback.ops.operands import Recent, Step


def request_rows(ops: V41Ops, weights: EngramWeights, cache: LayerCache, step: Step) -> PendingRows:
    """Hash the step's n-grams, start reading their rows, and remember the step's tokens."""
    assert cache.tokens is not None
    tokens = Recent(step.tokens.float()[:, None], cache.tokens)
    rows = ops.engram_rows(tokens, weights.ngram_hash, step)
    show_to_snapshots([tokens], step)
    ops.store_window([tokens], step)
    return weights.table.request(ops, rows.flatten(), pauses=step.interleaving is not None)


def add_engram(ops: V41Ops, mhc: Mhc, weights: EngramWeights, rows: PendingRows) -> None:
    """Project a token's rows to a key for each mHC copy and a value, and add the gated value."""
    hidden = mhc.settle()
    kv = ops.linear(ops.as_input(rows().view(len(hidden), -1)), weights.wkv)
    mhc.residual = replace(mhc.residual, hidden=ops.engram_gate(hidden, kv, weights.gate))
