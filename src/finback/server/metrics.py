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

from finback.server.http.access_log import Record
from finback.server.http.admission import Admission
from finback.server.http.connections import Connections
from finback.server.http.uploads import Uploads
from finback.server.status import ExpertWatch

_WAITS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_GAPS_S = (0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1)


class Metrics:
    """One server's Prometheus registry: request counts, latencies and the engine's statistics.

    Only `routes` become labels, so that clients cannot make series without end.
    """

    def __init__(self, connections: Connections, uploads: Uploads, routes: Collection[str]) -> None:
        self._routes = routes
        self._registry = registry = CollectorRegistry()
        registry.register(_Clients(connections, uploads))
        self._requests = Counter(
            "finback_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"finback_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self._duration = histogram("request", "From arrival to the end.", _WAITS_S)
        self._first_token = histogram("first_token", "From arrival to the first token.", _WAITS_S)
        self._token_gap = histogram("token_gap", "A request's mean time a token.", _TOKEN_GAPS_S)

    def watch(self, admission: Admission, experts: ExpertWatch) -> None:
        """Add the series of a model that has loaded."""
        self._registry.register(_Readings(admission, experts))

    def count(self, record: Record) -> None:
        route = record.path if record.path in self._routes else "other"
        self._requests.labels(route, record.status).inc()
        if record.prompt_tokens:
            self._duration.observe(record.seconds)
        if record.first_token_s is not None:
            self._first_token.observe(record.first_token_s)
        if record.decode_tok_s is not None:
            self._token_gap.observe(1 / record.decode_tok_s)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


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


class _Readings(Collector):
    """A collector of the values that are kept elsewhere, which it reads at each scrape."""

    def __init__(self, admission: Admission, experts: ExpertWatch) -> None:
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
            ("preemptions", "Sequences preempted for lack of pages.", stats.preemptions),
            ("expert_hits", "Experts that a decode step found on the device.", experts.hits),
            ("expert_misses", "Experts that a decode step had to fetch.", experts.misses),
        )
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"finback_{name}", meaning, value)
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"finback_{name}", meaning, value)
