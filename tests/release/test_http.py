"""The routes of a real `finback serve`, the keys of their replies, and the metrics."""

import json
import re
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from release.pins import assert_kept, key_paths

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "get_weather", "description": "Find out what the weather is like somewhere"}
SUM = [{"role": "user", "content": "What is 2 plus 2?"}]
WEATHER = [{"role": "user", "content": "What's the weather in Oslo?"}]
THINKING = {"thinking": {"type": "adaptive"}}
USAGE = {"stream_options": {"include_usage": True}}

# The demo model thinks, and then answers the first of each pair and calls the tool for the second.
GENERATING = {
    "/v1/chat/completions": [
        {"messages": SUM, "logprobs": True, "top_logprobs": 1},
        {
            "messages": WEATHER,
            "tools": [{"type": "function", "function": TOOL | {"parameters": CITY}}],
        },
    ],
    "/v1/responses": [
        {"input": SUM, "top_logprobs": 1},
        {"input": WEATHER, "tools": [TOOL | {"type": "function", "parameters": CITY}]},
    ],
    "/v1/messages": [
        {"messages": SUM, **THINKING},
        {"messages": WEATHER, "tools": [TOOL | {"input_schema": CITY}], **THINKING},
    ],
    "/v1/completions": [{"prompt": "The sky", "max_tokens": 2, "ignore_eos": True, "logprobs": 1}],
}
POSTED = {
    "/v1/messages/count_tokens": {"messages": SUM},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [9]},
}
FETCHED = ["/health", "/status", "/v1/models", "/v1/models/any/name", "/tokenizer_info"]


@pytest.fixture(scope="module")
def http():
    flags = ["--port", "0", "--devices", "cpu", "--ctx", "1024", "--api-key", "key"]
    line = [sys.executable, "-m", "finback", "serve", "demo", *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (http://127\.0\.0\.1:\d+)\n", log)):
                log += (text := process.stderr.readline())
                assert text, f"The server ended:\n{log}"
            options = {"headers": {"x-api-key": "key"}, "timeout": 120, "trust_env": False}
            with httpx.Client(base_url=found[1], **options) as client:
                yield client
        finally:
            process.kill()


def described(response):
    start = f"{response.request.method} {response.request.url.path} {response.status_code}"
    kind = response.headers["content-type"].partition(";")[0]
    yield f"{start} {kind}"
    if kind == "application/json":
        yield from key_paths(without_tokens(response.json()), f"{start} body")
    elif kind == "text/event-stream":
        for event, data in re.findall(r"^(?:event: (.*)\n)?data: (.*)\n", response.text, re.M):
            if event:
                yield f"{start} event {event}"
            if data == "[DONE]":
                yield f"{start} data {data}"
            else:
                yield from key_paths(without_tokens(json.loads(data)), f"{start} data")


def without_tokens(reply):
    """The keys of a completion's `top_logprobs` are whatever the model found likely."""
    if reply.get("object") == "text_completion":
        for logprobs in filter(None, (choice["logprobs"] for choice in reply["choices"])):
            logprobs["top_logprobs"] = [
                {"TOKEN": max(t.values())} for t in logprobs["top_logprobs"]
            ]
    return reply


@pytest.mark.parametrize("route", GENERATING)
def test_the_generating_routes(http, route):
    facts = []
    for body in GENERATING[route]:
        for delivery in ({}, {"stream": True, **(USAGE if "completions" in route else {})}):
            request = {"model": "any", "temperature": 0, "max_tokens": 80, **body, **delivery}
            facts += described(http.post(route, json=request))
    assert_kept("http" + route.removeprefix("/v1").replace("/", "-"), facts)


def test_the_other_routes_and_the_errors(http):
    responses = [http.get(route) for route in [*FETCHED, "/", "/metrics", "/absent"]]
    responses += [http.post(route, json=body) for route, body in POSTED.items()]
    responses += [http.post(route, content="{") for route in GENERATING]
    for route in ("/health", "/status", "/metrics"):
        responses.append(http.get(route, headers={"x-api-key": "wrong"}))
    responses.append(http.get("/v1/messages"))
    assert_kept("http-others", [fact for each in responses for fact in described(each)])


def test_the_metrics(http):
    http.post("/tokenize", json=POSTED["/tokenize"])
    http.get("/health")  # by its answer, the request before it has been counted
    facts = []
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            start = f"{family.type} {sample.name}"
            facts += [start, *(f"{start} has the label {label}" for label in sample.labels)]
            if "le" in sample.labels:
                facts.append(f"{start} le={float(sample.labels['le'])}")
    assert_kept("metrics", facts)
