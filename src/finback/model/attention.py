"""One attention sub-layer: a window of recent rows, and compressed rows of all before.

A row is both key and value, for all heads. Layers of ratio 0 have only the window, those of
ratio 128 attend to every compressed row, and those of ratio 4 let an indexer choose.
"""

from functools import partial

from torch import Tensor

from finback.model.kv_cache import LayerCache
from finback.model.rope import CosSin
from finback.model.weights import Attention, Stack
from finback.ops.interface import Ops
from finback.ops.operands import Recent, Step


def attention(
    ops: Ops, x: Tensor, weights: Attention, state: LayerCache, cos_sin: CosSin, step: Step
) -> Tensor:
    """Input [T, D] -> f32 [T, D]."""

    def latents() -> tuple[Tensor, Tensor, Tensor | None]:
        parts = _project_stack(ops, x, weights.latents)
        latent, indexer = ops.rms_norm(parts["q"], weights.q_norm), weights.indexer
        probes = ops.linear(latent, indexer.queries, as_input=True) if indexer else None
        return latent, parts["kv"], probes

    def compress() -> tuple[list[Recent], Tensor | None]:
        parts, tails = _project_stack(ops, x, weights.pooling), []
        if weights.compressor and state.rows:
            values = Recent(parts["values"], state.rows.values)
            gates = Recent(parts["gates"], state.rows.gates)
            ops.compress_kv(
                values, gates, weights.compressor, cos_sin.group, state.rows.paged, step
            )
            tails += [values, gates]
        if weights.indexer and state.keys:
            values = Recent(parts["key_values"], state.keys.values)
            gates = Recent(parts["key_gates"], state.keys.gates)
            ops.compress_keys(
                values, gates, weights.indexer.compressor, cos_sin.group, state.keys.paged, step
            )
            tails += [values, gates]
        return tails, parts.get("head_weights")

    (latent, kv, probes), (tails, head_weights) = ops.fork_join(latents, compress)

    def ask() -> Tensor:
        return ops.linear(latent, weights.q_b, as_input=True)

    def own_rows() -> Recent:
        return Recent(ops.window_kv(kv, weights.kv_norm, cos_sin.token), state.window)

    # The longer chain of kernels goes first: only its launches overlap those before.
    if state.keys and probes is not None and head_weights is not None:
        choose = partial(
            ops.indexer_topk, probes, head_weights, cos_sin.token, state.keys.paged, step
        )
        chosen, beside = ops.fork_join(choose, lambda: (own_rows(), ask()))
        window, queries = beside
    else:
        chosen = None
        queries, window = ops.fork_join(ask, own_rows)
    rows = state.rows.paged if state.rows else None
    heads = ops.attend(
        queries, weights.sinks, cos_sin.token, window, rows, chosen, step, causal=weights.causal
    )
    del queries  # a long step's largest tensor

    def output() -> Tensor:
        return ops.linear(ops.linear(heads, weights.output_a, as_input=True), weights.output_b)

    if not weights.causal:
        return output()
    if step.watch:
        step.watch([window, *tails])
    return ops.fork_join(output, lambda: ops.store_window([window, *tails], step))[0]


def _project_stack(ops: Ops, x: Tensor, stack: Stack) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for matrix, sizes in stack.joined:
        columns = ops.linear(x, matrix).split_with_sizes(list(sizes.values()), dim=1)
        parts.update(zip(sizes, columns, strict=True))
    return parts
