"""A stage's memory, summed from what each of its parts states. Imports no torch.

The planner budgets by these figures and `LocalStage` reserves by them, so the two cannot differ.
Each part's own bytes are in the `footprint.py` beside the code that allocates them.
"""

from dataclasses import dataclass, replace

from finback.core.placement import Capacity
from finback.model.drafters.footprint import drafting_bytes, tap_bytes, tensors_read
from finback.model.footprint import activation_bytes
from finback.model.kv_layout import kv_cache_bytes
from finback.ops.backend import Backend
from finback.stage.kv_transfer.footprint import piece_bytes, transfer_bytes
from finback.stage.offload.footprint import saved_bytes
from finback.stage.runner.footprint import (
    BYTES_A_GRAPH,
    GRAPH_BYTES,
    PROMPT_GRAPH_SNAPSHOTS,
    prompt_graph_sizes,
    table_bytes,
)
from finback.weights.checkpoint import Checkpoint, TensorInfo


@dataclass(frozen=True, kw_only=True)
class StageFootprint:
    """The bytes that some layers take on their device. The one with the head has the drafter."""

    checkpoint: Checkpoint
    backend: Backend
    layers: range
    embedding: bool
    head: bool
    roundings: bool = True

    def tensors(self) -> list[TensorInfo]:
        """Every tensor that the stage reads."""
        own = self.checkpoint.require(self.layers, embedding=self.embedding, head=self.head)
        return own + tensors_read(self.checkpoint, embedding=self.embedding) if self.head else own

    def weights(self, cold_experts: int = 0) -> int:
        """The weights on the device, when so many routed experts are offloaded."""
        whole = sum(tensor.nbytes for tensor in self.tensors())
        return whole - saved_bytes(self.checkpoint, self.layers, cold_experts)

    def kv_cache(self, capacity: Capacity) -> int:
        """The KV cache with its page table."""
        config, layers = self.checkpoint.kv_cache_layers(self.layers, head=self.head)
        cache = kv_cache_bytes(config, layers, capacity, roundings=self.roundings)
        return cache + table_bytes(capacity)

    def step(self, capacity: Capacity) -> int:
        """An upper estimate of what the largest step allocates when it is launched directly."""
        config, backend = self.checkpoint.config, self.backend
        activations = activation_bytes(config, capacity.chunk, backend.input_bytes)
        taps = tap_bytes(self.checkpoint, capacity) if self.head else 0
        scratch = backend.scratch_bytes(config, capacity, activations)
        return scratch + transfer_bytes(config, capacity, backend) + taps

    def scratch(self, capacity: Capacity) -> int:
        """An upper estimate of all that steps allocate: launched, captured and drafting."""
        graphs = GRAPH_BYTES if self.backend.captures_graphs else 0
        drafting = drafting_bytes(self.checkpoint, capacity) if self.head else 0
        return self.step(capacity) + graphs + drafting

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
