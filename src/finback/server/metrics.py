"""What `/metrics` shows to Prometheus. Each server has a registry of its own."""

from collections.abc import Collection, Iterator

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.routing import compile_path

from finback.api import Model
from finback.core.placement import LOCAL
from finback.server.http.access_log import Record
from finback.server.http.admission import Admission
from finback.server.http.connections import Connections
from finback.server.http.uploads import Uploads
from finback.server.status import ExpertPoller, stages_with_health

_WAITS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_GAPS_S = (0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1)


class Metrics:
    """One server's Prometheus registry: request counts, latencies and the engine's statistics.

    Only `routes` become labels, so that clients cannot make series without end.
    """

    def __init__(self, connections: Connections, uploads: Uploads, routes: Collection[str]) -> None:
        self._routes = {route: compile_path(route)[0] for route in routes}
        self._registry = registry = CollectorRegistry()
        registry.register(_Clients(connections, uploads))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"finback_{name}", meaning, labels, registry=registry)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._failures = counter("failures", "Requests that failed, streams too.", "reason")
        self._key_requests = counter("key_requests", "A key's requests that generated.", "key")
        self._key_tokens = counter("key_tokens", "The tokens of a key's requests.", "key", "kind")

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"finback_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self._duration = histogram("request", "From arrival to the end.", _WAITS_S)
        self._first_token = histogram("first_token", "From arrival to the first token.", _WAITS_S)
        self._token_gap = histogram("token_gap", "A request's mean time a token.", _TOKEN_GAPS_S)

    def add_model(self, admission: Admission, experts: ExpertPoller) -> None:
        """Add the series of a model that has loaded."""
        self._registry.register(_Readings(admission, experts))
        self._registry.register(_Stages(admission.model))

    def count(self, record: Record) -> None:
        self._requests.labels(self._route_of(record.path), record.status).inc()
        if record.reason:
            self._failures.labels(record.reason).inc()
        if record.key and record.prompt_tokens:
            self._key_requests.labels(record.key).inc()
            self._key_tokens.labels(record.key, "prompt").inc(record.prompt_tokens)
            self._key_tokens.labels(record.key, "cached").inc(record.cached_tokens)
            self._key_tokens.labels(record.key, "completion").inc(record.completion_tokens)
        if record.prompt_tokens:
            self._duration.observe(record.seconds)
        if record.first_token_s is not None:
            self._first_token.observe(record.first_token_s)
        if record.decode_tok_s is not None:
            self._token_gap.observe(1 / record.decode_tok_s)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def _route_of(self, path: str) -> str:
        if path in self._routes:
            return path
        return next((route for route, form in self._routes.items() if form.match(path)), "other")


class _Clients(Collector):
    """A collector of what clients hold, and of the connections that were dropped."""

    def __init__(self, connections: Connections, uploads: Uploads) -> None:
        self._connections = connections
        self._uploads = uploads

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("finback_connections", "Open connections.", len(self._connections))
        yield GaugeMetricFamily("finback_upload_bytes", "Request bodies held.", self._uploads.bytes)
        dropped = CounterMetricFamily(
            "finback_dropped_connections", "Connections that the server dropped.", labels=["cause"]
        )
        for cause, count in self._connections.dropped.items():
            dropped.add_metric([cause], count)
        yield dropped


class _Stages(Collector):
    """A collector of the liveness and memory of each stage, and of each worker."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, labels: tuple[str, ...]) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"finback_{name}", meaning, labels=labels)

        place = ("stage", "node", "device")
        alive = gauge("stage_alive", "1 while the stage can take steps.", place)
        peak = gauge("stage_peak_bytes", "The most its process has held on its device.", place)
        planned = gauge("stage_planned_bytes", "The peak that was planned for the stage.", place)
        budget = gauge("stage_budget_bytes", "What the plan may use of its device.", place)
        living: dict[str, bool] = {}
        peaks: dict[str, dict[str, int]] = {}  # by device, since stages on one report the same
        for number, (stage, health) in enumerate(stages_with_health(self._model)):
            labels = [str(number), stage.node, stage.device]
            alive.add_metric(labels, health.alive)
            peak.add_metric(labels, health.peak_bytes)
            planned.add_metric(labels, stage.bytes)
            budget.add_metric(labels, stage.budget)
            if stage.node != LOCAL:
                living[stage.node] = living.get(stage.node, True) and health.alive
                peaks.setdefault(stage.node, {})[stage.device] = health.peak_bytes
        yield from (alive, peak, planned, budget)

        worker_alive = gauge("worker_alive", "1 while all of its stages are alive.", ("node",))
        worker_peak = gauge("worker_peak_bytes", "The sum of its devices' peaks.", ("node",))
        for node, is_alive in living.items():
            worker_alive.add_metric([node], is_alive)
            worker_peak.add_metric([node], sum(peaks[node].values()))
        yield from (worker_alive, worker_peak)


class _Readings(Collector):
    """A collector of the values that are kept elsewhere, which it reads at each scrape."""

    def __init__(self, admission: Admission, experts: ExpertPoller) -> None:
        self._admission = admission
        self._experts = experts

    def collect(self) -> Iterator[Metric]:
        admission = self._admission
        stats, experts = admission.model.stats(), self._experts.latest()
        gauges = (
            ("healthy", "1 while a request could be served.", admission.unavailable is None),
            ("open_requests", "Requests admitted and not ended.", admission.open_requests),
            ("running_sequences", "Sequences in prefill or decode.", stats.used_slots),
            ("waiting_sequences", "Sequences waiting for a slot or for pages.", stats.waiting),
            ("slots", "Sequences that can run at once.", stats.slots),
            ("used_slots", "Slots in use.", stats.used_slots),
            ("pages", "Pages of KV cache in the pool.", stats.pages),
            ("used_pages", "Pages in use.", stats.used_pages),
            ("cached_pages", "Pages that only the prefix cache holds.", stats.cached_pages),
            ("cache_host_bytes", "The prefix cache in host memory.", stats.cache_host_bytes),
            ("cache_disk_bytes", "The prefix cache on disk.", stats.cache_disk_bytes),
            ("hot_experts", "Routed experts on a device.", experts.hot),
            ("cold_experts", "Routed experts in host memory.", experts.cold),
        )
        counters = (
            ("prefilled_tokens", "Prompt tokens prefilled.", stats.prefilled_tokens),
            ("cached_tokens", "Prompt tokens taken from the cache.", stats.cached_tokens),
            ("sampled_tokens", "Tokens generated.", stats.sampled_tokens),
            ("drafted_tokens", "Drafts that steps verified.", stats.drafted_tokens),
            ("accepted_tokens", "Drafts that were accepted.", stats.accepted_tokens),
            ("proposals", "Runs of the model drafter.", stats.proposals),
            ("preemptions", "Sequences preempted for lack of pages.", stats.preemptions),
            ("decode_steps", "Decode steps launched.", stats.decode_steps),
            ("steps_ahead", "Decode steps launched ahead of a result.", stats.steps_ahead),
            ("steps_beside_prompts", "Decode steps during a prefill.", stats.steps_beside_prompts),
            ("expert_hits", "Experts that a decode step found on the device.", experts.hits),
            ("expert_misses", "Experts that a decode step had to fetch.", experts.misses),
            ("expert_misses_on_cpu", "Misses that the CPU computed.", experts.on_cpu),
            ("expert_misses_from_disk", "Misses that RAM did not hold.", experts.from_disk),
        )
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"finback_{name}", meaning, value)
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"finback_{name}", meaning, value)
