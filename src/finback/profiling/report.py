"""A profile as plain data, as JSON and as tables. Imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

Kind = Literal["prefill", "decode"]

_TABLE_LINE = "  {:<36} {:>5} {:>10} {:>10} {:>10} {:>8} {}"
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
    """One device's measured memory bandwidth and GEMM rate."""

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
    weight_bytes: int  # the part of `bytes` that is weights
    flops: int

    def share(self, limits: Limits) -> tuple[float, str]:
        """The fraction of the device's nearer limit that the op reached, and that limit's name."""
        memory, compute = self.bytes / limits.bytes_s, self.flops / limits.flops_s
        share = max(memory, compute) / self.seconds if self.seconds else 0.0
        return share, "compute" if compute > memory else "memory"


@dataclass(frozen=True)
class StageTimes:
    """The times of one stage's ops in one step."""

    device: str
    layers: range
    ops: Sequence[OpTime]  # slowest first


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    """The time of one prefill or decode step, whole and op by op."""

    kind: Kind
    depth: int
    num_seqs: int
    tokens: int
    step_s: float  # of the real step, from its launch to its result
    stages: Sequence[StageTimes]

    @property
    def ops_s(self) -> float:
        return sum(op.seconds for stage in self.stages for op in stage.ops)


@dataclass(frozen=True)
class TimingReport:
    """All that `finback bench --profile` reports."""

    limits: Mapping[str, Limits]  # by device
    steps: Sequence[StepTimes]
    left_out: Sequence[str]  # work of the real step that no op's time includes

    def as_json(self) -> dict[str, object]:
        return {
            "limits": {device: asdict(limits) for device, limits in self.limits.items()},
            "left_out": list(self.left_out),
            "steps": [self._step(step) for step in self.steps],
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

    def _step(self, step: StepTimes) -> dict[str, object]:
        return {
            "kind": step.kind,
            "depth": step.depth,
            "streams": step.num_seqs,
            "tokens": step.tokens,
            "step_s": step.step_s,
            "stages": [self._stage(stage) for stage in step.stages],
            "ops_s": step.ops_s,
        }

    def _stage(self, stage: StageTimes) -> dict[str, object]:
        limits = self.limits[stage.device]
        ops = [_op_json(op, limits) for op in stage.ops]
        return {"device": stage.device, "layers": list(stage.layers), "ops": ops}

    def _table(self, step: StepTimes) -> Iterator[str]:
        if step.kind == "prefill":
            count, unit = step.tokens, "token"
        else:
            count, unit = step.num_seqs, "stream"
        if count > 1:
            unit += "s"
        yield ""
        yield (
            f"{step.kind.capitalize()} of {count:,} {unit} at depth "
            f"{step.depth:,}: the real step takes {step.step_s * 1e3:,.2f} ms, "
            f"and its ops sum to {step.ops_s * 1e3:,.2f} ms"
        )
        for stage in step.stages:
            title = f"op on {stage.device}"
            if len(step.stages) > 1 and stage.layers:
                title += f", layers {stage.layers[0]}:{stage.layers[-1]}"
            yield _TABLE_LINE.format(title, "calls", "ms", "MB", "GFLOP", "of limit", "")
            for op in stage.ops:
                share, bound = op.share(self.limits[stage.device])
                yield _TABLE_LINE.format(
                    f"{op.op} {op.variant}",
                    op.calls,
                    f"{op.seconds * 1e3:,.3f}",
                    f"{op.bytes / 1e6:,.2f}",
                    f"{op.flops / 1e9:,.2f}",
                    f"{share:.0%}",
                    bound,
                )


def _op_json(op: OpTime, limits: Limits) -> dict[str, object]:
    share, bound = op.share(limits)
    name = _JSON_NAMES.get(op.op, op.op)
    return asdict(op) | {"op": name, "method": op.op, "share": share, "bound": bound}
