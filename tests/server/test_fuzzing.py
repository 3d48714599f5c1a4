"""No request gets a 500. Hypothesis damages requests that use every feature of a route.

Starting from valid requests reaches the code behind the validation, which few random ones would.
"""

import copy
import json
import random
import re
from functools import cache
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from finback.core.sampling import Token
from finback.stage.interface import StepFuture
from support.dsml import WEATHER
from support.routes import GET_ROUTES, POST_ROUTES
from support.serving import scripted_server
from support.vocabularies import MARKERS, small_vocabulary

VOCAB = len(small_vocabulary().tokens)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "string", "pattern": "^a+$"}},
    "$defs": {"a": {"anyOf": [{"enum": [1, "a"]}, {"type": "array", "maxItems": 2}]}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SAMPLING = {
    "stream": False,
    "max_tokens": 24,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "stop": ["zz"],
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {"9": 1},
}
CHAT = {
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "s"}]},
        {"role": "user", "content": "u", "name": "n"},
        {
            "role": "assistant",
            "content": "a",
            "reasoning_content": "r",
            "prefix": False,
            "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
            ],
        },
        {"role": "tool", "tool_call_id": "1", "content": "t"},
    ],
    "tools": [WEATHER, {"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "reasoning_effort": "low",
    "logprobs": True,
    "top_logprobs": 2,
    "n": 2,
    "stream_options": {"include_usage": True},
}
RESPONSES = {
    "instructions": "s",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a":1}'},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "namespace": "n", "input": "i"},
        {"type": "function_call_output", "call_id": "1", "output": "t"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_image"}]},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
    ],
    "tool_choice": {"type": "function", "name": "f"},
    "reasoning": {"effort": "none"},
    "text": {"format": {"type": "json_object"}, "verbosity": "low"},
    "top_logprobs": 1,
}
MESSAGES = {
    "system": [{"type": "text", "text": "s"}],
    "messages": [
        {"role": "user", "content": "u"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "r", "signature": "s"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "t"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
VALID = {
    "/v1/chat/completions": SAMPLING | CHAT,
    "/v1/completions": SAMPLING | {"prompt": ["a", [9, 10]], "echo": True, "logprobs": 2, "n": 2},
    "/v1/responses": SAMPLING | RESPONSES,
    "/v1/messages": SAMPLING | MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [0, 9, 250]},
    "/page/markdown": {"text": "# A\n\n*b* [c](d)"},
}

EDGES = [0, -1, 2**31, 2**63, -(2**64), 10**400, 1e308, 5e-324, "", "\0", "\ud800", *MARKERS]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)

amounts = pytest.mark.parametrize("examples", [50, pytest.param(500, marks=pytest.mark.slow)])


def search(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def places(node):
    """Each container in `node` with each of its keys."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


@st.composite
def damaged(draw, valid):
    request = json.loads(json.dumps(valid))
    if "stream" in request:
        request["stream"] = draw(st.booleans())
    grafts = st.sampled_from([parent[key] for parent, key in places(valid)]).map(copy.deepcopy)
    for _ in range(draw(st.integers(1, 3))):
        parent, key = draw(st.sampled_from([*places(request)] or [(request, "a")]))
        parent[key] = draw(st.sampled_from(EDGES) | ANY_JSON | grafts)
        if draw(st.integers(0, 4)) == 4:
            del parent[key]
    return request


def noise(served):
    """Samples any token that the mask allows, and favours markers so that answers end."""
    rng = random.Random(len(served.prompt) * 4096 + served.sampled)
    mask = served.logits_edit and served.logits_edit.allowed
    ids = range(VOCAB)
    allowed = [token for token in ids if not mask or mask[token // 8] >> token % 8 & 1]
    return Token(rng.choice(allowed[: rng.choice([8, None])]), logprob=-1.0)


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        step = server.stage.step

        def late_step(batch, hidden=None, **options):
            """Sample only when the results are wanted, since a mask can come after its step."""
            return StepFuture(wait=cache(lambda: step(batch, hidden, **options).result()))

        server.stage._token, server.stage.step = noise, late_step
        yield server


def assert_no_failure(response):
    assert response.status_code < 500, response.text
    if response.headers["content-type"].startswith("text/event-stream"):
        assert not re.search(r'"error": ?\{', response.text), response.text
    elif not response.is_success:
        assert response.json()["error"]["message"]


@amounts
@pytest.mark.parametrize("route", POST_ROUTES)
def test_damaged_requests(server, route, examples):
    valid = server.http.post(route, json=VALID[route])
    assert valid.status_code == 200, valid.text

    @search(examples)
    @given(damaged(VALID[route]))
    def send(request):
        assert_no_failure(server.http.post(route, content=json.dumps(request)))

    send()


@amounts
def test_any_method_path_headers_and_bytes(server, examples):
    known = ["/", "/static/", "/health", "/metrics", "/status", "/v1/models", "/v1/models/"]
    names = st.sampled_from(["Host", "Origin", "Authorization", "Content-Type", "Accept"])
    values = st.lists(st.integers(33, 126) | st.integers(128, 255), min_size=1).map(bytes)

    @search(examples)
    @given(
        st.sampled_from(["GET", "POST", "PUT", "DELETE", "OPTIONS"]),
        st.sampled_from([*known, *GET_ROUTES, *POST_ROUTES]),
        st.just(b"") | st.binary(max_size=4),
        st.dictionaries(names, values, max_size=1),
        st.binary(),
    )
    def send(method, path, suffix, headers, body):
        url = server.url + path + quote(suffix)
        assert_no_failure(server.http.request(method, url, headers=headers, content=body))

    send()
