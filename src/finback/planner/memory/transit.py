"""The host memory of hidden states in transit: on their way between the nodes of a cluster.

The engine has at most `Capacity.prompt_steps` chunks in flight, and each is in one place at a time.
They gather in front of the slowest lane or link, which may be anywhere, so every node has room for
them all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finback.core.batch import MAX_DRAFTS
from finback.core.config import Config
from finback.core.placement import Capacity, LayerRange
from finback.hardware.devices import Hardware
from finback.model.cuts import exact_words, token_shape
from finback.planner.memory.budgets import DeviceBudget, host_left
from finback.planner.options import Options
from finback.stage.pipeline.footprint import pinned_bytes

MODEST_SHARE = 1 / 2  # of the host's RAM, above which the default chunk shrinks


@dataclass(frozen=True, kw_only=True)
class Transit:
    """What one node holds of the hidden states between nodes."""

    token_bytes: int  # at the widest cut, since a coordinator passes on other nodes' too
    narrow_bytes: int  # of a token's 16-bit copy, if the node may make or be sent one
    coordinator: bool
    sends_from_gpu: bool
    room: int  # the host's budget, less what the node's processes take

    @classmethod
    def of(
        cls,
        config: Config,
        layer_range: LayerRange,
        options: Options,
        hardware: Hardware,
        devices: Sequence[DeviceBudget],
    ) -> "Transit":
        drives_gpus = any(device.gpu for device in devices)
        processes = 1 + sum(len(device.followers) for device in devices)
        cuts, roundings = range(1, config.layers + 1), options.roundings
        words = max(math.prod(token_shape(config, cut, roundings=roundings)) for cut in cuts)
        exact = max(exact_words(config, cut, roundings=roundings) for cut in cuts)
        coordinator = layer_range.start == 0
        # A worker keeps its plan for the next coordinator, whose links may be narrow.
        narrows = options.dist_activation_bits == 16 or not coordinator
        return cls(
            token_bytes=4 * words,
            narrow_bytes=2 * (words + exact) if narrows else 0,
            coordinator=coordinator,
            sends_from_gpu=drives_gpus and (coordinator or not layer_range.head),
            room=host_left(hardware, options, drives_gpus=drives_gpus, processes=processes),
        )

    def bytes(self, capacity: Capacity) -> int:
        """Return the most host memory that they take, which outside a cluster is none."""
        if not (steps := capacity.prompt_steps):
            return 0
        # A worker's one link converts one step that comes and one that goes.
        converting = steps if self.coordinator else 2
        decoding = 2 * min(capacity.slots * (1 + MAX_DRAFTS), steps * capacity.chunk)
        whole = (steps * capacity.chunk + decoding) * self.token_bytes
        narrow = (converting * capacity.chunk + decoding) * self.narrow_bytes
        pinned = pinned_bytes(capacity.chunk * self.token_bytes) if self.sends_from_gpu else 0
        return whole + narrow + pinned

    def is_modest(self, capacity: Capacity) -> bool:
        """Return whether they leave enough of the host's RAM for experts and the prefix cache."""
        return self.bytes(capacity) <= MODEST_SHARE * self.room
