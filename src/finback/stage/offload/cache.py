"""The expert cache of a stage that offloads: its expert slots, and the steps' use of them.

Each layer has a fixed number of hot slots on the GPU. One buffer holds them all, and large steps
borrow their staging and scratch from it: `footprint` has the layout, and `loans` the rules.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from finback.core.errors import DeviceError, EngineError
from finback.core.placement import ExpertReport, StagePlacement
from finback.core.progress import Progress
from finback.model.weights import RoutedExperts
from finback.ops.interface import Ops
from finback.ops.operands import Matrix
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.experts import most_int8_tokens
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.residency import NO_ANCHORS
from finback.stage.offload.assisted import Assistant
from finback.stage.offload.footprint import CacheLayout
from finback.stage.offload.host import HostExperts, most_used_first
from finback.stage.offload.layer import CachedExperts, fetches_all, is_small
from finback.stage.offload.loans import Loans
from finback.stage.offload.opener import LayerOpener
from finback.stage.offload.prefetch import min_accuracy
from finback.stage.offload.profile import faded, read_profile, update_profile
from finback.stage.offload.rebalance import Rebalancer
from finback.weights.checkpoint import Checkpoint
from finback.weights.formats import F32
from finback.weights.identity import layer_identity


class ExpertCache:
    """A stage's offloaded experts: the hot ones on the GPU, in front of RAM and the disk.

    It covers the layers that have cold experts. Its methods expect the stage's lane to be current.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: StagePlacement,
        layout: CacheLayout,
        scratch_for: Callable[[int], int],
        profile: Path | None,
    ) -> None:
        """Make an empty cache. `scratch_for` gives the bytes that so many tokens' step borrows."""
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._layout = layout
        self._scratch_for = scratch_for
        self._device = torch.device(placement.device)
        self._placement = placement
        self._hot_counts = {layer.number: layer.hot for layer in layout.layers}
        self._tensors = {layer: checkpoint.routed_experts(layer) for layer in self._hot_counts}
        if any(tensor.format == F32 for each in self._tensors.values() for tensor in each):
            raise DeviceError("Experts stored as F32 cannot be cold. Use a quantised file.")
        self._profile = profile
        self._identities = {
            layer: layer_identity(checkpoint, layer)
            for layer in (self._hot_counts if profile else ())
        }
        self._host = HostExperts(checkpoint, placement, layout)
        self._rebalancer: Rebalancer | None = None
        self._lookups: Tensor | None = None
        self._loans: Loans | None = None
        self._launch: Launcher | None = None
        self._uses: dict[int, list[int]] = {}  # as the profile had them
        self._assistant: Assistant | None = None
        self._failure: str | None = None  # of a step, while it was being launched
        self.layers: dict[int, CachedExperts] = {}
        self.embedding: Matrix | None = None  # if it stays on the host

    def attach(self, ops: Ops, chunk: int, progress: Progress) -> dict[int, RoutedExperts]:
        """Allocate the cache for a stage that runs on `ops`. Returns each layer's experts."""
        assert isinstance(ops, TritonOps), "no other backend can offload"
        self._load(ops.launch, progress)
        host, placement = self._host, self._placement
        if placement.cpu_assists:
            max_tokens, exact = min(most_int8_tokens(self._config), chunk), placement.exact_assist
            assistant = Assistant(
                self._config, ops, host.pinned, host.launcher, max_tokens, exact=exact
            )
            for cached in self.layers.values():
                assistant.adopt(cached)
            self._assistant = assistant if assistant.has_layers else None
        host.respond(self._assistant.service if self._assistant else None, progress)
        return dict(self.layers)

    def _load(self, launch: Launcher, progress: Progress) -> None:
        stored = read_profile(self._profile) if self._profile else {}
        # The buffer comes before the slow pinning, so that a lack of GPU memory shows at once.
        memory = torch.empty(self._layout.nbytes, dtype=torch.uint8, device=self._device)
        self._lookups = torch.zeros(len(self._tensors), 4, dtype=torch.int64, device=self._device)
        self._loans, self._launch = Loans(self._layout, memory), launch
        launch.lender = self._loans.scratch
        if self._placement.host_embedding:
            self.embedding = self._host.pin_embedding()
        for layer in self._layout.layers:
            uses = faded(stored.get(self._identities.get(layer.number, ""), []))
            self._uses[layer.number] = uses if len(uses) == layer.experts else [0] * layer.experts
        sources = self._host.open(self._uses, progress)
        opener = LayerOpener(
            checkpoint=self._checkpoint,
            layout=self._layout,
            launch=launch,
            memory=memory,
            host=self._host,
            loans=self._loans,
            lookups=self._lookups,
        )
        for row, number in enumerate(layer.number for layer in self._layout.layers):
            self.layers[number] = opener.open(row, sources[number], self._uses[number])
        for number, cached in self.layers.items():
            cached.next_layer = self.layers.get(number + 1)
        self._enable_prefetch(memory)

    def fill(self, progress: Progress) -> None:
        """Load the most used experts into the hot slots, once warm-up has stopped borrowing them.

        Until then only padding may run.
        """
        assert self._loans is not None
        self._loans.take_back()
        assert not self._loans.outstanding, "warm-up has kept some of its scratch"
        self._loans.vacant.fill_(-1)
        if self._assistant:
            self._assistant.calibrate()
        for done, (number, cached) in enumerate(self.layers.items(), 1):
            uses, residency = self._uses[number], cached.residency
            ranked = most_used_first(uses)
            slot_of = dict(zip(ranked, reversed(self._layout.hot_slots[number]), strict=False))
            slots = [slot_of.get(n, -1) for n in range(len(uses))]
            residency.hot_slot.copy_(self._integers(slots))
            moves = self._integers([len(slot_of), *itertools.chain(*slot_of.items())])
            work = (cached.launch, residency, cached.in_slots, moves, range(len(slot_of)))
            cached.source.fetch_between_steps(*work)
            progress("Loading hot experts", done, len(self.layers))
        anchoring = [each for each in self.layers.values() if each.residency.anchors != NO_ANCHORS]
        self._rebalancer = Rebalancer(anchoring) if anchoring else None

    def check(self) -> None:
        """Raise if a step that has been waited for, or any before it, lacked an expert."""
        self._host.check()

    @contextmanager
    def step(self, num_tokens: int) -> Iterator[None]:
        """Enclose the launch of a step. It may be dropped at a pause, but must not fail.

        After a failure the tables may name experts that were never fetched, so no step follows.
        """
        self.check()
        if self._failure:
            raise EngineError(f"An earlier step failed ({self._failure}). Load the model again.")
        try:
            with self._lending(num_tokens):
                yield
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                self._failure = repr(error)
            self._drain()
            raise

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keep the steps inside out of the hit rate, the profile and the experts' heat."""
        states = [cached.residency for cached in self.layers.values()]
        counts = [
            each for s in states for each in (s.heat, s.recent, s.uses, s.lookups, s.accuracy)
        ]
        before = [each.clone() for each in counts]
        yield
        for each, values in zip(counts, before, strict=True):
            each.copy_(values)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        """An uninitialised f32 tensor, in the step's borrowed scratch if that has room."""
        assert self._launch is not None
        return self._launch.empty(*shape)

    def report(self) -> ExpertReport:
        """The hits and misses of the small steps so far. This waits for the device."""
        hits, misses, on_cpu, from_disk = (
            [0] * 4 if self._lookups is None else self._lookups.sum(0).tolist()
        )
        return ExpertReport(hits=hits, misses=misses, on_cpu=on_cpu, from_disk=from_disk)

    def save_profile(self) -> None:
        """Write each expert's uses to the profile, if the stage has one."""
        if self._profile:
            uses = {layer: cached.residency.uses.tolist() for layer, cached in self.layers.items()}
            update_profile(self._profile, {self._identities[n]: uses[n] for n in uses})

    def close(self) -> None:
        """Release the GPU and host memory. The lane must have been drained."""
        self._drain()
        if self._launch:
            self._launch.lender = None
        self.layers, self._assistant = {}, None
        self._lookups = self._loans = self._launch = self._rebalancer = self.embedding = None
        self._host.close()

    def _lending(self, num_tokens: int) -> AbstractContextManager[None]:
        """Swap the anchors that are due, take an idle loan back, and lend what a step needs."""
        assert self._loans is not None
        if self._rebalancer and not self._loans.borrowers:
            self._rebalancer.before_step(num_tokens)
        self._loans.take_back()
        if is_small(num_tokens):
            return nullcontext()
        staging = self._layout.large_area(1, fetches_all=fetches_all(num_tokens))
        return self._loans.lending(staging.stop, self._scratch_for(num_tokens))

    def _drain(self) -> None:
        for cached in self.layers.values():
            with suppress(RuntimeError):  # after a fault on the GPU nothing is running
                cached.drain()

    def _enable_prefetch(self, memory: Tensor) -> None:
        """Turn on prefetch for the pinned layers that route by score and are at least half cold.

        Where few experts are cold, predicting would mostly delay layers that miss none.
        """
        config = self._config
        eligible = [
            layer
            for layer in self.layers
            if config.layer(layer).routing == "top_k"
            and 2 * self._hot_counts[layer] <= config.layer(layer).experts
            and self._host.tiers[layer].pinned
        ]
        if eligible:
            first = eligible[0]
            needed = min_accuracy(self._checkpoint, first, self.layers[first], memory)
            for layer in eligible:
                self.layers[layer].min_accuracy = needed

    def _integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
