"""`GET /status`: the server's health, load and placement, read without waiting for the engine."""

import asyncio
import time
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

from finback.api import Model
from finback.core.errors import FinbackError
from finback.core.placement import ExpertReport, StagePlacement
from finback.engine.engine import Stats
from finback.server.http.admission import Admission
from finback.server.startup import LoadProgress

if TYPE_CHECKING:
    from finback.stage.interface import StageHealth

_EXPERTS_EVERY_S = 5


class ExpertPoller:
    """The latest hits and misses of expert offload, refreshed in the background.

    Taking a report waits for the device, so readers get the last one while a thread takes the next.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._report = ExpertReport()
        self._due = 0.0
        self._refreshing: asyncio.Future[None] | None = None

    def latest(self) -> ExpertReport:
        """Return the last report, and start a refresh if one is due. Needs the event loop."""
        stages = self._model.placement.stages
        wanted = self._model.failure is None and any(stage.hybrid for stage in stages)
        if (
            wanted
            and time.monotonic() >= self._due
            and (not self._refreshing or self._refreshing.done())
        ):
            self._due = time.monotonic() + _EXPERTS_EVERY_S
            self._refreshing = asyncio.get_running_loop().run_in_executor(None, self._refresh)
        return replace(
            self._report,
            hot=sum(stage.hot_experts for stage in stages),
            cold=sum(stage.cold_experts for stage in stages),
        )

    def _refresh(self) -> None:
        with suppress(FinbackError):  # a worker has just gone, which the health shows
            self._report = self._model.expert_report()


def status(admission: Admission, experts: ExpertReport) -> dict[str, Any]:
    model = admission.model
    placement = model.placement
    return {
        "model": admission.name,
        "ctx": model.ctx,
        "vocab": len(model.vocabulary.tokens),
        "health": _health(admission),
        "cause": admission.unavailable,
        "loading": None,
        "clock_s": time.monotonic(),  # for rates, from the totals of two readings
        "open_requests": admission.open_requests,
        "engine": asdict(model.stats()),
        "experts": {**asdict(experts), "hit_rate": experts.hit_rate},
        "placement": {
            "mode": placement.mode if placement.stages else None,
            "reason": placement.reason,
            "stages": [_stage(stage, health) for stage, health in stages_with_health(model)],
        },
    }


def loading_status(loading: LoadProgress) -> dict[str, Any]:
    """Return the status before there is a model. It has the same keys, with empty values."""
    experts = ExpertReport()
    return {
        "model": "",
        "ctx": 0,
        "vocab": 0,
        "health": "loading",
        "cause": loading.cause,
        "loading": asdict(loading),
        "clock_s": time.monotonic(),
        "open_requests": 0,
        "engine": {field.name: 0 for field in fields(Stats)},
        "experts": {**asdict(experts), "hit_rate": experts.hit_rate},
        "placement": {"mode": None, "reason": "", "stages": []},
    }


def _health(admission: Admission) -> str:
    if admission.model.fatal:
        return "failed"
    if admission.draining:
        return "draining"
    return "ok" if admission.model.failure is None else "unavailable"


def stages_with_health(model: Model) -> list[tuple[StagePlacement, "StageHealth"]]:
    # Not strict, since a new plan may take effect between the two readings.
    return list(zip(model.placement.stages, model.stage_health(), strict=False))


def _stage(stage: StagePlacement, health: "StageHealth") -> dict[str, Any]:
    layers = {"start": stage.layers.start, "stop": stage.layers.stop}
    return {**asdict(stage), **asdict(health), "layers": layers}
