"""A stage's memory, summed from what each of its parts states. Imports no torch.

The planner budgets by these figures and `LocalStage` reserves by them, so the two cannot differ.
Each part's own bytes are in the `footprint.py` beside the code that allocates them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.placement import WHOLE, Capacity, Shard, StagePlacement
from finback.model.drafters.footprint import drafting_bytes, tap_bytes, tensors_read
from finback.model.footprint import activation_bytes, torch_bytes
from finback.model.kv_layout import kv_cache_bytes
from finback.ops.backend import BACKENDS, Backend
from finback.stage.kv_transfer.footprint import piece_bytes, transfer_bytes
from finback.stage.offload.footprint import CacheLayout, offloaded_layers
from finback.stage.runner.footprint import (
    BYTES_A_GRAPH,
    FEW_TOKENS,
    GRAPH_BYTES,
    GRAPH_SIZES,
    PROMPT_GRAPH_SNAPSHOTS,
    prompt_graph_sizes,
    slot_table_bytes,
)
from finback.stage.tensor_parallel.footprint import exchange_bytes
from finback.weights.checkpoint import Checkpoint, TensorInfo
from finback.weights.shards import shard_tensor


@dataclass(frozen=True, kw_only=True)
class StageFootprint:
    """The bytes that some layers take on their device. The one with the head has the drafter."""

    checkpoint: Checkpoint
    backend: Backend
    layers: range
    embedding: bool
    head: bool
    roundings: bool = True
    whole_layer_staging: bool = True
    host_embedding: bool = False  # whether a stage that offloads leaves the embedding on the host
    shard: Shard = WHOLE  # in a tensor split; no rank takes more than the first

    @classmethod
    def of(cls, checkpoint: Checkpoint, placement: StagePlacement) -> "StageFootprint":
        return cls(
            checkpoint=checkpoint,
            backend=BACKENDS[placement.backend],
            layers=placement.layers,
            embedding=placement.embedding,
            head=placement.head,
            whole_layer_staging=placement.whole_layer_staging,
            host_embedding=placement.host_embedding,
            shard=Shard(0, len(placement.devices)),
        )

    def tensors(self) -> list[TensorInfo]:
        """Every tensor that the stage reads."""
        checkpoint, embedding, shard = self.checkpoint, self.embedding, self.shard
        own = checkpoint.require(self.layers, embedding=embedding, head=self.head)
        if shard != WHOLE:
            own = [shard_tensor(checkpoint, tensor, shard) for tensor in own]
        return (
            own + tensors_read(checkpoint, embedding=embedding, shard=shard) if self.head else own
        )

    def weights(self, cold_experts: int = 0, capacity: Capacity | None = None) -> int:
        """The weights on the device, when so many routed experts are offloaded.

        It leaves out what offload saves of the CUDA graphs, and with a `capacity` the hot experts
        whose memory is counted as scratch.
        """
        if not cold_experts:
            return self._file_bytes
        on_host = self.embedding_bytes if self.host_embedding else 0
        uncaptured = sum(size > self.most_graph_tokens(cold_experts) for size in GRAPH_SIZES)
        saved = self.cache_layout(cold_experts, capacity).saved_bytes + uncaptured * BYTES_A_GRAPH
        return self._file_bytes - on_host - saved

    def most_graph_tokens(self, cold_experts: int) -> int:
        """The largest small step that gets a CUDA graph.

        With most experts cold, a larger one waits for the bus for longer than launching it takes.
        """
        experts = sum(self.checkpoint.config.expert_counts(self.layers))
        return FEW_TOKENS if 2 * cold_experts > experts else MAX_GRAPH_TOKENS

    @cached_property
    def _file_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @cached_property
    def embedding_bytes(self) -> int:
        tensors = self.checkpoint.require(range(0), embedding=self.embedding, head=False)
        return sum(tensor.nbytes for tensor in tensors)

    def cache_layout(self, cold_experts: int, capacity: Capacity | None) -> CacheLayout:
        """The expert cache of a stage that offloads so many experts, which must be some."""
        return CacheLayout(
            offloaded_layers(self.checkpoint, self.layers, cold_experts),
            self.checkpoint.config.experts_used,
            self.borrowed(capacity) if capacity else 0,
            self.whole_layer_staging,
        )

    def borrowed(self, capacity: Capacity) -> int:
        """The part of `step` that an expert cache provides, which is most of the kernels' scratch.

        torch allocates the rest: what comes from or goes to another stage, the rows of the
        embedding and of Engram, and what is made of the logits.
        """
        if capacity.chunk <= MAX_GRAPH_TOKENS:
            return 0
        alone = self.embedding and self.head
        by_torch = torch_bytes(self.checkpoint.config, capacity.chunk, alone=alone)
        return self.kernels(capacity) - self.kernels(replace(capacity, chunk=0)) - by_torch

    def kernels(self, capacity: Capacity) -> int:
        """An upper estimate of the largest step's activations and its kernels' scratch."""
        config, backend = self.checkpoint.config, self.backend
        activations = activation_bytes(
            config,
            capacity.chunk,
            backend.input_bytes,
            tranches=backend.can_offload,
            alone=backend.can_offload and self.embedding and self.head,
        )
        return backend.scratch_bytes(config, capacity, activations)

    def kv_cache(self, capacity: Capacity) -> int:
        """The KV cache with its page table."""
        config, layers = self.checkpoint.kv_cache_layers(self.layers, head=self.head)
        cache = kv_cache_bytes(config, layers, capacity, roundings=self.roundings)
        return cache + slot_table_bytes(capacity)

    def step(self, capacity: Capacity) -> int:
        """An upper estimate of what the largest step allocates when it is launched directly."""
        config, backend = self.checkpoint.config, self.backend
        taps = tap_bytes(self.checkpoint, capacity) if self.head else 0
        return self.kernels(capacity) + transfer_bytes(config, capacity, backend) + taps

    def scratch(self, capacity: Capacity) -> int:
        """An upper estimate of all that steps allocate: launched, captured and drafting."""
        graphs = GRAPH_BYTES if self.backend.captures_graphs else 0
        drafting = drafting_bytes(self.checkpoint, capacity) if self.head else 0
        return self.step(capacity) + graphs + drafting + exchange_bytes(self.backend, self.shard)

    def prompt_graphs(self, capacity: Capacity) -> int:
        """An upper estimate of what the CUDA graphs of short prompts add, for a stage with them."""
        sizes, backend = prompt_graph_sizes(capacity.chunk), self.backend
        if not (sizes and self.layers and backend.captures_graphs):
            return 0
        config, layers = self.checkpoint.kv_cache_layers(self.layers, head=self.head)
        largest = replace(capacity, chunk=sizes[-1], slots=1)
        activations = activation_bytes(config, largest.chunk, backend.input_bytes)
        taps = tap_bytes(self.checkpoint, largest) if self.head else 0
        snapshots = PROMPT_GRAPH_SNAPSHOTS * piece_bytes(config, layers, roundings=True) // 2
        scratch = backend.scratch_bytes(config, largest, activations)
        return scratch + taps + snapshots + len(sizes) * BYTES_A_GRAPH
