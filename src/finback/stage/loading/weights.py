"""Puts a stage's weights and KV cache on its device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from finback.core.placement import Capacity, StagePlacement
from finback.core.progress import Progress
from finback.model.drafters.footprint import proposed_drafts, tensors_read
from finback.model.drafters.weights import load_drafter
from finback.model.forward import Transformer
from finback.model.kv_cache import KVCache
from finback.model.loader import WeightLoader
from finback.model.ranks import ALONE, Ranks
from finback.model.rope import Rope
from finback.model.v41.forward import transformer_for
from finback.model.weights import EngramRows, RoutedExperts
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.stage.loading.reader import open_reader
from finback.stage.runner.proposer import Proposer
from finback.weights.checkpoint import Checkpoint, TensorInfo
from finback.weights.shards import shard_tensor


def load_transformer(
    checkpoint: Checkpoint,
    placement: StagePlacement,
    capacity: Capacity,
    ops: Ops,
    progress: Progress,
    *,
    roundings: bool = True,
    cached: Mapping[int, RoutedExperts] | None = None,
    embedding: Matrix | None = None,
    tables: Mapping[int, EngramRows] | None = None,
    ranks: Ranks = ALONE,
) -> Transformer:
    """Load a stage's part of the model, and allocate its KV cache.

    `cached` has the routed experts of the layers that use expert offload, which are not loaded.
    Nor are the embedding and the Engram `tables`, if they are given.
    """
    cached, tables = cached or {}, tables or {}
    config, device = checkpoint.config, torch.device(placement.device)
    needed = checkpoint.require(
        placement.layers, embedding=placement.embedding and not embedding, head=placement.head
    )
    offloaded = [tensor for layer in cached for tensor in checkpoint.routed_experts(layer)]
    shards = (shard_tensor(checkpoint, t, ranks.shard) for t in needed if t not in offloaded)
    total = sum(tensor.nbytes for tensor in shards)
    with _reporting_reader(device, "Loading weights", total, progress) as read:
        loader = WeightLoader(checkpoint, ops, read, ranks.shard)
        if placement.embedding and not embedding:
            embedding = loader.embedding()
        layers = [loader.layer(n, cached.get(n), tables.get(n)) for n in placement.layers]
        head = loader.head() if placement.head else None
    kv_config, kv_layers = checkpoint.kv_cache_layers(placement.layers, head=placement.head)
    kv_cache = KVCache(kv_config, kv_layers, capacity, device, roundings=roundings)
    build = transformer_for(config, placement.layers, roundings=roundings)
    return build(
        ops=ops,
        rope=Rope(config, device),
        embedding=embedding,
        layers=[(layer, kv_cache.layers[layer.index]) for layer in layers],
        head=head,
        kv_cache=kv_cache,
        ranks=ranks,
    )


def load_proposer(
    checkpoint: Checkpoint, model: Transformer, capacity: Capacity, ops: Ops, progress: Progress
) -> Proposer:
    """Load the drafter beside a `model` that has the head. `ops` are the drafter's own."""
    weights, head = checkpoint.drafter, model.head
    assert weights is not None
    assert head is not None
    if not set(weights.design.taps) <= {layer.index for layer, _ in model.layers}:
        raise ValueError(f"the stage with the head lacks some of the taps {weights.design.taps}")
    device = head.output.data.device
    tensors = tensors_read(
        checkpoint, embedding=model.embedding is not None, shard=model.ranks.shard
    )
    total = sum(tensor.nbytes for tensor in tensors)
    with _reporting_reader(device, "Loading the drafter", total, progress) as read:
        embedding = model.embedding or WeightLoader(checkpoint, ops, read).embedding()
        drafter = load_drafter(
            weights,
            ops,
            read,
            model.kv_cache,
            embedding=embedding,
            output=head.output,
            ranks=model.ranks,
        )
    return Proposer(drafter, proposed_drafts(weights.design), checkpoint.config, capacity, device)


@contextmanager
def _reporting_reader(
    device: torch.device, task: str, total: int, progress: Progress
) -> Iterator[Callable[[TensorInfo], Tensor]]:
    """A reader of tensors that reports each one's bytes to `progress`."""
    done = 0
    with open_reader(device) as read:

        def read_and_report(tensor: TensorInfo) -> Tensor:
            nonlocal done
            data = read(tensor)
            done += tensor.nbytes
            progress(task, done, total)
            return data

        yield read_and_report
