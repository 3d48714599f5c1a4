"""Puts a drafter's weights on a device."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from finback.core.config import V41
from finback.model.drafters.dspark import Dspark
from finback.model.drafters.interface import Drafter
from finback.model.drafters.mtp import Mtp
from finback.model.forward import Transformer
from finback.model.kv_cache import KVCache
from finback.model.loader import WeightLoader
from finback.model.ranks import ALONE, Ranks
from finback.model.rope import Rope
from finback.model.v41.forward import V41Transformer
from finback.model.weights import Head
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.weights.drafters.schema import Design, DrafterWeights
from finback.weights.schema import layer_prefix
from finback.weights.tensors import TensorInfo


def load_drafter(
    weights: DrafterWeights,
    ops: Ops,
    read: Callable[[TensorInfo], Tensor],
    kv_cache: KVCache,
    *,
    embedding: Matrix,
    output: Matrix,
    ranks: Ranks = ALONE,
) -> Drafter:
    """Load a drafter onto the device of the main model's `embedding` and packed `output`.

    It borrows those two. `kv_cache` must include the drafter's layers. `ops` must be for the
    drafter's configuration, whose experts may differ from the main model's.
    """
    config, design, device = weights.checkpoint.config, weights.design, output.data.device
    loader = _Loader(weights.checkpoint, ops, read, ranks.shard)
    layers = []
    for index in design.layers:
        layer = loader.layer(index)
        attention = replace(layer.attention, causal=design.kind == "mtp")
        layers.append((replace(layer, attention=attention), kv_cache.layers[index]))
    build: Callable[..., Transformer] = (
        V41Transformer if config.architecture == V41 else Transformer
    )
    body = build(
        ops=ops,
        rope=Rope(config, device, design.layers),
        embedding=embedding,
        layers=layers,
        head=loader.head_onto(output),
        kv_cache=kv_cache,
        ranks=ranks,
    )
    return loader.mtp(body, design) if design.kind == "mtp" else loader.dspark(body, design)


class _Loader(WeightLoader):
    """A `WeightLoader` that also knows the tensors that only drafters have."""

    def head_onto(self, output: Matrix) -> Head:
        return Head(self._head_norm(), output)

    def mtp(self, body: Transformer, design: Design) -> Mtp:
        return Mtp(
            body=body,
            enorm=self._vector("enorm"),
            hnorm=self._vector("hnorm"),
            e_proj=self._matrix("e_proj"),
            h_proj=self._matrix("h_proj"),
            wkv=self._window_projections(design)[0],
        )

    def dspark(self, body: Transformer, design: Design) -> Dspark:
        main_norm = self._vector("main_norm")
        widest = max(len(design.taps) * self._config.hidden_size, design.markov_rank)
        return Dspark(
            config=self._config,
            body=body,
            taps=design.taps,
            block_size=design.block_size,
            noise_token=design.noise_token,
            main_proj=self._matrix("main_proj"),
            main_norm=main_norm,
            wkv=self._window_projections(design),
            markov_w1=self._stored("markov_w1.weight"),
            markov_w2=self._matrix("markov_w2"),
            unit_gain=torch.ones(widest, dtype=torch.float32, device=main_norm.device),
        )

    def _window_projections(self, design: Design) -> list[Matrix]:
        """Load each block's wkv again, since `observe` has no use for the wq_a fused with it."""
        return [self._matrix(layer_prefix(index) + "attn_kv") for index in design.layers]
