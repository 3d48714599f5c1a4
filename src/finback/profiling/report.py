"""A profile as plain data, as JSON and as tables. Imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

Kind = Literal["prefill", "decode"]

_ROW = "  {:<36} {:>5} {:>10} {:>10} {:>10} {:>8} {}"
_OVERLAP = (
    "Ops are timed one after another. In a real step on a GPU, small independent branches overlap."
)

# Scripts that read the JSON know these ops by other names than their methods in `Ops` have.
_JSON_NAMES = {
    "hc_pre": "read_streams",
    "hc_post": "settle",
    "linear": "project",
    "rms_norm": "normalize",
    "window_kv": "window_rows",
    "compress_kv": "compress_rows",
    "indexer_topk": "choose_rows",
    "store_window": "remember",
    "moe": "apply_experts",
}


@dataclass(frozen=True)
class Limits:
    """Of one device, as measured."""

    bytes_s: float
    flops_s: float


@dataclass(frozen=True, kw_only=True)
class OpTime:
    """All of one stage's calls of one kind, in one step."""

    op: str
    variant: str
    calls: int
    seconds: float
    bytes: int
    weight_bytes: int  # among `bytes`
    flops: int

    def share(self, limits: Limits) -> tuple[float, str]:
        """The least time that the nearer limit allows, over the time taken; and which limit."""
        memory, compute = self.bytes / limits.bytes_s, self.flops / limits.flops_s
        share = max(memory, compute) / self.seconds if self.seconds else 0.0
        return share, "compute" if compute > memory else "memory"


@dataclass(frozen=True)
class StageTimes:
    device: str
    layers: range
    ops: Sequence[OpTime]  # slowest first


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    kind: Kind
    depth: int
    streams: int
    tokens: int
    step_s: float  # of the real step, from its launch to its result
    stages: Sequence[StageTimes]

    @property
    def ops_s(self) -> float:
        return sum(op.seconds for stage in self.stages for op in stage.ops)


@dataclass(frozen=True)
class Profile:
    limits: Mapping[str, Limits]  # by device
    steps: Sequence[StepTimes]
    left_out: Sequence[str]  # work of the real step that no op's time includes

    def as_json(self) -> dict[str, object]:
        return {
            "limits": {device: asdict(limits) for device, limits in self.limits.items()},
            "left_out": list(self.left_out),
            "steps": [
                vars(step) | {"ops_s": step.ops_s, "stages": list(map(self._stage, step.stages))}
                for step in self.steps
            ],
        }

    def as_text(self) -> str:
        lines = [
            f"Limits of {device}: moves {limits.bytes_s / 1e9:,.0f} GB/s, "
            f"multiplies matrices at {limits.flops_s / 1e12:,.2f} TFLOP/s."
            for device, limits in self.limits.items()
        ]
        lines += [_OVERLAP, f"Only the real step includes {'; '.join(self.left_out)}."]
        lines += [line for step in self.steps for line in self._table(step)]
        return "".join(line.rstrip() + "\n" for line in lines)

    def _stage(self, stage: StageTimes) -> dict[str, object]:
        shares = [(op, *op.share(self.limits[stage.device])) for op in stage.ops]
        return {
            "device": stage.device,
            "layers": list(stage.layers),
            "ops": [
                asdict(op)
                | {
                    "op": _JSON_NAMES.get(op.op, op.op),
                    "method": op.op,
                    "share": share,
                    "bound": bound,
                }
                for op, share, bound in shares
            ],
        }

    def _table(self, step: StepTimes) -> Iterator[str]:
        count, unit = (step.tokens, "token") if step.kind == "prefill" else (step.streams, "stream")
        yield ""
        yield (
            f"{step.kind.capitalize()} of {count:,} {unit}{'s' * (count > 1)} at depth "
            f"{step.depth:,}: the real step takes {step.step_s * 1e3:,.2f} ms, "
            f"and its ops sum to {step.ops_s * 1e3:,.2f} ms"
        )
        for stage in step.stages:
            title = f"op on {stage.device}"
            if len(step.stages) > 1 and stage.layers:
                title += f", layers {stage.layers[0]}:{stage.layers[-1]}"
            yield _ROW.format(title, "calls", "ms", "MB", "GFLOP", "of limit", "")
            for op in stage.ops:
                share, bound = op.share(self.limits[stage.device])
                sizes = (
                    f"{op.seconds * 1e3:,.3f}",
                    f"{op.bytes / 1e6:,.2f}",
                    f"{op.flops / 1e9:,.2f}",
                )
                yield _ROW.format(f"{op.op} {op.variant}", op.calls, *sizes, f"{share:.0%}", bound)
