"""The log, `/metrics`, `/status` and `/health`."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from finback.cli.log_format import JsonFormatter, TextFormatter
from finback.core.placement import ExpertReport, StagePlacement
from finback.server.http.timings import Timings
from finback.server.keys import Keys
from finback.stage.interface import StageHealth
from support.scripted import Pause
from support.serving import scripted_server
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
HI = [{"role": "user", "content": "Hi"}]


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([sample.name.removeprefix("finback_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_each_request_logs_one_line_with_none_of_its_text(caplog):
    caplog.set_level(logging.INFO, "finback")
    with scripted_server() as server:
        server.says("confidential")
        prompt_tokens, _ = server.chat("private", stream=True)["usage"]
        server.http.get("/health")
        server.http.post("/v1/completions?q=private", json={"prompt": "a", "top_k": "private"})
        server.http.get("/new%0Aline%1B[2J")
    seconds = r"in \d+\.\d+ s"
    assert re.fullmatch(
        rf"GET /new%0Aline%1B%5B2J 404 {seconds}\n"
        rf"POST /v1/chat/completions 200 {seconds}, {prompt_tokens} tokens in \(0 cached\), "
        r"13 out, first after \d+\.\d+ s, then \d+\.\d tokens/s\n"
        rf"POST /v1/completions 400 {seconds}",
        "\n".join(sorted(caplog.messages)),
    )


def test_metrics_follow_a_request():
    with scripted_server(slots=2) as server, ThreadPoolExecutor(1) as pool:
        with Pause() as pause:
            server.says("abc", pause, "d")
            answer = pool.submit(server.chat)
            pause.wait()
            during = scrape(server)
        prompt_tokens, completion_tokens = answer.result()["usage"]
        server.http.get("/anything")
        eventually(lambda: not any(map(scrape(server).get, ["used_slots", "open_requests"])))
        after = scrape(server)
    assert [during[name] for name in ("healthy", "open_requests", "used_slots")] == [1, 1, 1]
    assert after["requests_total /v1/chat/completions 200"] == 1
    assert after["requests_total other 404"] == 1
    assert after["prefilled_tokens_total"] == prompt_tokens
    assert after["sampled_tokens_total"] == completion_tokens
    for histogram in ("request", "first_token", "token_gap"):
        assert after[f"{histogram}_seconds_count"] == 1


def test_status_does_not_wait_for_the_expert_report():
    held = {"layers": range(3), "embedding": True, "head": True, "bytes": 1, "budget": 2}
    hybrid = StagePlacement(
        device="cpu", backend="reference", hot_experts=5, cold_experts=7, **held
    )
    with scripted_server() as server:

        def experts():
            return server.http.get("/status").json()["experts"]

        with Pause() as pause:
            report = ExpertReport(hits=9, misses=3, on_cpu=2, from_disk=1)
            server.stage.expert_report = lambda: pause.hold() or report
            server.model.placement = replace(server.model.placement, stages=(hybrid,))
            counts = dict.fromkeys(["hits", "misses", "on_cpu", "from_disk"], 0)
            assert experts() == {"hot": 5, "cold": 7, **counts, "hit_rate": None}
            pause.wait()
        assert eventually(lambda: experts()["hit_rate"]) == 0.75
        assert experts() == {**asdict(report), "hot": 5, "cold": 7, "hit_rate": 0.75}
        kinds, metrics = ("", "_on_cpu", "_from_disk"), scrape(server)
        assert [metrics[f"expert_misses{kind}_total"] for kind in kinds] == [3, 2, 1]


def test_the_cause_of_a_failure_needs_the_key():
    with scripted_server(api_key="sesame") as server:
        server.http.headers["x-api-key"] = "sesame"
        server.says(RuntimeError("the device fell off"))
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 500
        health, status = server.http.get("/health"), server.http.get("/status").json()
        assert (health.status_code, status["health"]) == (503, "failed")
        assert "fell off" in status["cause"]
        assert "fell off" not in health.text
        assert scrape(server)["healthy"] == 0


def test_metrics_and_status_show_the_cache():
    with scripted_server(cache=True) as server:
        for _ in range(2):
            server.http.post("/v1/completions", json={"prompt": [20] * 300})
        eventually(lambda: scrape(server)["used_slots"] == 0)
        metrics, status = scrape(server), server.http.get("/status").json()["engine"]
    assert metrics["cached_tokens_total"] == status["cached_tokens"] == 256
    assert metrics["prefilled_tokens_total"] == 600 - 256
    assert metrics["cached_pages"] == status["cached_pages"] == 2
    assert metrics["cache_host_bytes"] == status["cache_host_bytes"] > 0
    assert metrics["cache_disk_bytes"] == 0


def logged(caplog, response):
    """The log's record of a response, found by the id that the client got."""
    wanted = response.headers["x-request-id"]

    def records():
        return [each for each in caplog.records if wanted in JsonFormatter().format(each)]

    (record,) = eventually(records)
    return record


@pytest.mark.parametrize(
    ("offered", "kept"),
    [("trace-1:a/b", True), ("", False), ("a key=b", False), ("a" * 129, False)],
)
def test_a_request_has_an_id_which_may_be_the_clients(server, caplog, offered, kept):
    caplog.set_level(logging.INFO, "finback")
    body = {"prompt": "a", "stream": True}
    response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": offered})
    given = response.headers["x-request-id"]
    assert re.fullmatch(offered if kept else "req_[0-9a-f]{24}", given)
    assert response.headers["request-id"] == given
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\dT[\d:]{{8}}\.\d{{3}}Z POST /v1/completions 200 .* request_id={given}",
        TextFormatter().format(logged(caplog, response)),
    )


@pytest.mark.parametrize(
    ("body", "headers", "reason", "detail"),
    [
        ({"logit_bias": {"private": "x"}}, {}, "invalid_request", "in the field logit_bias"),
        ({"messages": [{"role": "private"}]}, {}, "invalid_request", "."),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"$ref": "private"}},
                }
            },
            {},
            "invalid_request",
            r"refused by finback\.",
        ),
        (
            {"messages": [{"role": "user", "content": "private " * 1000}]},
            {},
            "context_length_exceeded",
            "4096 tokens",
        ),
        ({}, {"host": "private.example"}, "forbidden", "_check_host"),
    ],
)
def test_a_refusal_logs_its_reason_and_no_text(server, caplog, body, headers, reason, detail):
    caplog.set_level(logging.INFO, "finback")
    response = server.http.post(
        "/v1/chat/completions", json={"messages": HI, **body}, headers=headers
    )
    record = logged(caplog, response)
    text, document = TextFormatter().format(record), JsonFormatter().format(record)
    assert json.loads(document)["reason"] == reason
    assert re.search(f'reason={reason} detail=".*{detail}', text)
    assert "private" not in text + document


def test_a_stream_that_fails_after_its_200_logs_why(caplog):
    caplog.set_level(logging.INFO, "finback")
    with scripted_server() as server:
        server.says("abc", RuntimeError("the device fell off"))
        response = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        fields = logged(caplog, response).fields
        assert (fields["status"], fields["reason"]) == (200, "engine_error")
        assert "fell off" in fields["detail"]
        assert scrape(server)["failures_total engine_error"] == 1


def test_timings_have_llama_cpps_names():
    sizes = {"prompt_tokens": 300, "cached_tokens": 256, "submitted_at": 10}
    generation = SimpleNamespace(**sizes, sampled_at=[12, 12.25, 12.5])
    assert Timings.of([generation]).document() == {
        "cache_n": 256,
        "prompt_n": 44,
        "prompt_ms": 2000,
        "prompt_per_token_ms": 45.455,
        "prompt_per_second": 22,
        "predicted_n": 3,
        "predicted_ms": 500,
        "predicted_per_token_ms": 250,
        "predicted_per_second": 4,
    }
    assert set(Timings.of([]).document().values()) == {0}


@pytest.fixture(scope="module")
def shared():
    """A server with an alias, two clients who have used it, and a worker that is lost."""
    settings = {"keys": Keys(read_file=lambda: "ann a\nbob b"), "alias": "house"}
    with scripted_server(settings=settings, cache=True) as server:
        server.says("ok")
        for key in "xaba":
            server.http.headers["x-api-key"] = key
            server.http.post("/v1/completions", json={"prompt": [20] * 300})
        held = {"layers": range(1), "embedding": False, "head": False, "backend": "reference"}
        stages = tuple(
            StagePlacement(node=node, device=device, bytes=8, budget=9, **held)
            for node, device in (("local", "cpu"), ("halo", "cpu"), ("halo", "cuda:0"))
        )
        server.model.placement = replace(server.model.placement, stages=stages)
        health = ((True, 1), (False, 2), (False, 4))
        server.stage.reported_health = tuple(StageHealth(*each) for each in health)
        eventually(lambda: scrape(server).get("key_requests_total ann") == 2)
        yield server


def test_usage_is_counted_by_name(shared):
    metrics = scrape(shared)
    kinds = ("prompt", "cached", "completion")
    assert [metrics[f"key_tokens_total ann {kind}"] for kind in kinds] == [600, 256, 6]
    assert [metrics[f"key_tokens_total bob {kind}"] for kind in kinds] == [300, 256, 3]
    assert metrics["failures_total invalid_api_key"] == 1


def test_the_alias_is_the_models_name(shared):
    assert [model["id"] for model in shared.http.get("/v1/models").json()["data"]] == ["house"]
    assert shared.http.get("/status").json()["model"] == "house"
    assert shared.http.post("/v1/completions", json={"prompt": "a"}).json()["model"] == "house"


def test_stages_and_workers_show_their_liveness_and_memory(shared):
    stages, metrics = shared.http.get("/status").json()["placement"]["stages"], scrape(shared)
    assert [(each["alive"], each["peak_bytes"]) for each in stages] == [
        (True, 1),
        (False, 2),
        (False, 4),
    ]
    series = ("alive", "peak_bytes", "planned_bytes", "budget_bytes")
    assert [metrics[f"stage_{name} cpu local 0"] for name in series] == [1, 1, 8, 9]
    assert [metrics[f"stage_{name} cuda:0 halo 2"] for name in series] == [0, 4, 8, 9]
    workers = {name: value for name, value in metrics.items() if name.startswith("worker_")}
    assert workers == {"worker_alive halo": 0, "worker_peak_bytes halo": 6}


def test_every_query_of_the_dashboard_reads_series_and_labels_that_exist(shared):
    labels, kinds = {}, {}
    for family in text_string_to_metric_families(shared.http.get("/metrics").text):
        for sample in family.samples:
            labels[sample.name] = {*sample.labels, "instance"}  # Prometheus adds the last
            kinds[sample.name] = family.type
    dashboard = json.loads((ROOT / "deploy/grafana/finback.json").read_text("utf-8"))
    _, instances = dashboard["templating"]["list"]
    assert re.fullmatch(r"label_values\((\w+), instance\)", instances["query"])[1] in labels

    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        query = target["expr"]
        selectors = re.findall(r"(rate\()?(\w+)\{(.*?)\}", query)
        assert len(selectors) == query.count("finback_") > 0
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        shown = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        for rate, name, matchers in selectors:
            assert {*re.findall(r"(\w+)[=!]", matchers), *grouped, *shown} <= labels[name], query
            assert bool(rate) == (kinds[name] != "gauge"), query
        assert "sum" not in query or shown <= grouped, query


def test_the_docs_list_every_series(shared):
    page = (ROOT / "docs/monitoring.md").read_text("utf-8")
    families = text_string_to_metric_families(shared.http.get("/metrics").text)
    names = [each.name.removeprefix("finback_") for each in families]
    missing = [name for name in names if not re.search(rf"`{name}(_total)?[`{{]", page)]
    assert [name for name in missing if not name.endswith("_created")] == []
