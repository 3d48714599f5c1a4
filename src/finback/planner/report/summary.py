"""A plan as a table for people, and as JSON for programs."""

import textwrap
from dataclasses import asdict, dataclass

from finback.core.batch import PAGE_TOKENS
from finback.core.placement import Placement, StagePlacement
from finback.core.units import format_bytes
from finback.planner.report.estimate import Estimate, format_speed
from finback.planner.report.stage_time import Resource
from finback.planner.report.upgrades import Upgrade

BAR_CELLS = 20
TEXT_WIDTH = 100

_RESOURCES: dict[Resource, str] = {
    "gpu": "the GPU",
    "bus": "the bus",
    "page_cache": "the copying of experts that are not pinned",
    "disk": "the disk",
    "cpu": "the CPU",
    "network": "the network",
    "exchange": "the exchange between the GPUs of a tensor split",
}


@dataclass(frozen=True)
class Split:
    """One way to divide a model between the same GPUs."""

    ranks: int  # its `--tensor-parallel`
    placement: Placement
    estimate: Estimate


@dataclass(frozen=True)
class Report:
    """A placement and its estimated speed, as `finback plan` prints them and a load logs them."""

    placement: Placement
    estimate: Estimate | None
    upgrades: tuple[Upgrade, ...] = ()  # the best first
    splits: tuple[Split, ...] = ()  # with this plan's own, if there is a choice
    replicas: tuple[tuple[str, ...], ...] = ()  # each one's devices, if the model fits twice

    def as_json(self) -> dict[str, object]:
        placement = self.placement
        return {
            "mode": placement.mode,
            "reason": placement.reason,
            "stages": [_stage_json(stage) for stage in placement.stages],
            "capacity": asdict(placement.capacity),
            "cache_bytes": placement.cache_bytes,
            **_speeds_json(self.estimate),
            "upgrades": [{"change": u.change, **_speeds_json(u.estimate)} for u in self.upgrades],
            "splits": [_split_json(split) for split in self.splits],
            "replicas": [list(devices) for devices in self.replicas],
        }

    def as_text(self) -> str:
        placement, capacity = self.placement, self.placement.capacity
        reason = f"{placement.mode.capitalize()}. {placement.reason}"
        sizes = f"Context {capacity.ctx}, chunk {capacity.chunk}, streams {capacity.slots}."
        lines = [*_wrapped(reason), "", *self._table(), "", sizes]
        notes = self._prompt_graphs(), self._cache(), self._estimate(), self._advice()
        for note in (*notes, self._replicas()):
            lines += _wrapped(note)
        return "\n".join([*lines, *self._splits()])

    def _splits(self) -> list[str]:
        if not self.splits:
            return []
        rows = [("--tensor-parallel", "GPUs", "decode", "prefill", "prefill is bound by")]
        for split in self.splits:
            name = str(split.ranks) if split.ranks > 1 else "1, by layers only"
            gpus = {(s.node, device) for s in split.placement.stages for device in s.devices}
            bound = _RESOURCES[split.estimate.prefill.bottleneck]
            rows.append((name, str(len(gpus)), *_speeds(split.estimate), bound))
        heading = "Each kind of split, in estimated tokens/s. A tensor split's are a projection."
        return ["", heading, *("{:<17} {:>7} {:>7} {:>8}  {}".format(*row) for row in rows)]

    def _prompt_graphs(self) -> str:
        labels = dict.fromkeys(each.label for each in self.placement.stages if each.prompt_graphs)
        return f"Short prompts replay CUDA graphs on {', '.join(labels)}." if labels else ""

    def _replicas(self) -> str:
        if not self.replicas:
            return ""
        *others, last = (f"on {','.join(devices)}" for devices in self.replicas)
        times = "twice" if len(self.replicas) == 2 else f"{len(self.replicas)} times"
        return (
            f"The model fits {times}: {', '.join(others)} and {last}. For many users, serve a "
            "replica on each with --devices, behind the router in docs/deploy.md."
        )

    def _cache(self) -> str:
        tokens = self.placement.capacity.pages * PAGE_TOKENS
        if (size := self.placement.cache_bytes) is None:
            return f"KV cache: a pool of {tokens:,} tokens."
        return f"Prefix cache: a pool of {tokens:,} tokens, and {format_bytes(size)} of host RAM."

    def _table(self) -> list[str]:
        rows = [("device", "layers", "hot experts", "cold experts", "on disk", "memory")]
        seen = set()
        width = max(8, *(len(stage.label) for stage in self.placement.stages))
        for stage in self.placement.stages:
            layers = "output"
            if stage.layers:
                layers = f"{stage.layers[0]}-{stage.layers[-1]}"
                if stage.head:
                    layers += " and output"
            memory = "shared, as above" if stage.label in seen else self._bar(stage)
            seen.add(stage.label)
            hot, cold = f"{stage.hot_experts:,}", f"{stage.cold_experts:,}"
            rows.append((stage.label, layers, hot, cold, f"{stage.disk_experts:,}", memory))
        disk = " {4:>8}" if any(stage.disk_experts for stage in self.placement.stages) else ""
        form = "{0:<{w}} {1:<17} {2:>11} {3:>13}" + disk + "  {5}"
        return [form.format(*row, w=width) for row in rows]

    def _bar(self, stage: StagePlacement) -> str:
        used = sum(each.bytes for each in self.placement.stages if each.label == stage.label)
        filled = "#" * round(BAR_CELLS * used / stage.budget)
        return f"[{filled:.<{BAR_CELLS}}] {format_bytes(used)} of {format_bytes(stage.budget)}"

    def _estimate(self) -> str:
        if (estimate := self.estimate) is None:
            return ""
        decode, prefill = _speeds(estimate)
        return (
            f"Estimate, not a measurement: one stream decodes about {decode} tokens/s and "
            f"prefills about {prefill}, assuming {', '.join(estimate.assumptions)}."
        )

    def _advice(self) -> str:
        if (estimate := self.estimate) is None:
            return ""
        decode, prefill = (_RESOURCES[s.bottleneck] for s in (estimate.decode, estimate.prefill))
        text = f"The bottleneck is {decode}"
        text += "." if decode == prefill else f" in decode, and {prefill} in prefill."
        if self.upgrades:
            changes = (f"{u.change} ({' and '.join(_speeds(u.estimate))})" for u in self.upgrades)
            text += f" What would help most is {', then '.join(changes)}."
        return text


def _speeds(estimate: Estimate) -> tuple[str, str]:
    return format_speed(estimate.decode.rate), format_speed(estimate.prefill.rate)


def _speeds_json(estimate: Estimate | None) -> dict[str, object]:
    return {
        "estimated_decode_tok_s": estimate and estimate.decode.rate,
        "estimated_prefill_tok_s": estimate and estimate.prefill.rate,
        "decode_bottleneck": estimate and estimate.decode.bottleneck,
        "prefill_bottleneck": estimate and estimate.prefill.bottleneck,
    }


def _split_json(split: Split) -> dict[str, object]:
    stages = [_stage_json(stage) for stage in split.placement.stages]
    return {"tensor_parallel": split.ranks, "stages": stages, **_speeds_json(split.estimate)}


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, TEXT_WIDTH, break_on_hyphens=False)


def _stage_json(stage: StagePlacement) -> dict[str, object]:
    return {
        "node": stage.node,
        "device": stage.device,
        "devices": list(stage.devices),
        "layers": [stage.layers[0], stage.layers[-1]] if stage.layers else [],
        "output": stage.head,
        "backend": stage.backend,
        "hot_experts": stage.hot_experts,
        "cold_experts": stage.cold_experts,
        "disk_experts": stage.disk_experts,
        "cpu_assists": stage.cpu_assists,
        "prompt_graphs": stage.prompt_graphs,
        "bytes": stage.bytes,
        "budget": stage.budget,
        "pinned_bytes": stage.pinned_bytes,
    }
