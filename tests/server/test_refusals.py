"""A bad request gets one 400 that names the cause, reaches no stage, and disturbs nothing."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dsml import WEATHER

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
SMALLEST = {CHAT: HI, TEXT: {"prompt": "a"}, RESPONSES: {"input": "Hi"}, MESSAGES: HI}
UNIQUE = {
    "type": "json_schema",
    "json_schema": {"strict": True, "schema": {"type": "array", "uniqueItems": True}},
}


def refusal(server, route, body):
    served = len(server.stage.served)
    if isinstance(body, dict):
        body = json.dumps({**body, "stream": body.get("stream", True)})
    response = server.http.post(route, content=body)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert server.http.post(TEXT, json={"prompt": "a"}).json()["choices"][0]["text"] == "ok"
    assert len(server.stage.served) == served + 1
    return error


@pytest.mark.parametrize("route", [CHAT, TEXT, RESPONSES, "/tokenize", "/detokenize"])
def test_bodies_that_are_not_json_objects(server, route):
    for body, cause in [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",', "line 1 column 15"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[" * 5000, "at most 100 levels deep"),
        (b"[]", "must be a JSON object"),
    ]:
        assert cause in refusal(server, route, body)["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", None),
        ("messages", "Hi"),
        ("stream", "yes"),
        ("temperature", "hot"),
        ("temperature", -1),
        ("temperature", 10**400),
        ("top_p", 1.5),
        ("top_k", 0.5),
        ("max_tokens", 0),
        ("max_completion_tokens", True),
        ("seed", "1"),
        ("stop", [1]),
        ("top_logprobs", 2),
        ("reasoning_effort", "huge"),
        ("n", 0),
        ("n", 257),
        ("frequency_penalty", 3),
        ("repetition_penalty", 0),
        ("min_tokens", -1),
        ("logit_bias", {"five": 10}),
        ("response_format", {"type": "json_schema"}),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "get_weather"}}),
        # Each of these would change the answer.
        ("functions", [WEATHER["function"]]),
        ("typical_p", 0.5),
        ("moderation", {"model": "omni-moderation-latest"}),
        ("response_format", {"type": "json_object", "schema": {"type": "object"}}),
        ("response_format", {"type": "regex"}),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("chat_template_kwargs", {"add_vision_id": True}),
        ("priority", "high"),
        ("priority", 0.5),
        ("max_tokens", -2),
        ("max_tokens", 8.5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(server, field, value):
    error = refusal(server, CHAT, {**HI, field: value})
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "king"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, 2**70]}, f"Token id {2**70} is not in the vocabulary"),
        (TEXT, {"prompt": [-1]}, "Token id -1"),
        (TEXT, {"prompt": [1, 2.5]}, "a string or a list of token ids"),
        (TEXT, {"prompt": ["a"] * 129, "n": 2}, "256 at most"),
        (TEXT, {"prompt": "a", "max_tokens": 0}, "echo"),
        (TEXT, {"prompt": "a", "logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {**HI, "response_format": UNIQUE}, "uniqueItems"),
        (CHAT, {**HI, "output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "'resp_1' not found"),
        (RESPONSES, {"input": "Hi", "reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"input": "Hi", "prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (RESPONSES, {"input": "Hi", "truncation": "middle"}, "truncation"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "type"),
        (TEXT, {"prompt": "a", "suffix": "z"}, "suffix"),
        (TEXT, {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("/tokenize", {}, "prompt or messages"),
        ("/tokenize", {**HI, "prompt": "a"}, "prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "Token id -1"),
    ],
)
def test_other_causes_are_named(server, route, body, cause):
    assert cause in refusal(server, route, body)["message"]


def test_a_prompt_that_fills_the_context(server):
    ctx = server.model.ctx
    chat = {"messages": [{"role": "user", "content": "x" * ctx}]}
    for route, body in (
        (CHAT, chat),
        (RESPONSES, {"input": "x" * ctx}),
        (TEXT, {"prompt": [9] * ctx}),
    ):
        error = refusal(server, route, body)
        assert error["message"].startswith(f"This model's maximum context length is {ctx} tokens.")
        assert error["code"] == "context_length_exceeded"


def test_neutral_and_unknown_fields_are_accepted(server):
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "tools": [], "stop": None}
    unknown = {"user": "me", "store": False, "metadata": {"a": 1}, "prompt_cache_key": "k"}
    assert server.chat(**neutral, **unknown, response_format={"type": "text"}) == server.chat()


words = st.sampled_from(["user", "assistant", "tool", "system", "text", "function", "a", ""])
keys = st.sampled_from(
    ["role", "content", "tool_calls", "tool_call_id", "id", "type", "function", "name", "prefix"]
)
anything = st.recursive(
    words | st.none() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)
messages = st.builds(lambda r, rest: {**rest, "role": r}, words, st.dictionaries(keys, anything))


@settings(max_examples=100)
@given(messages=st.lists(messages, max_size=2), tools=st.none() | anything)
def test_no_shape_of_conversation_is_a_server_error(shared_server, messages, tools):
    response = shared_server.http.post("/tokenize", json={"messages": messages, "tools": tools})
    assert response.status_code in (200, 400)


@pytest.mark.parametrize("route", SMALLEST)
def test_stop_strings_and_biases_are_bounded(server, route):
    def post(**fields):
        return server.http.post(route, json={**SMALLEST[route], **fields})

    def biases(count):  # padded with zeros, since this vocabulary has too few ids
        return {"0" * (at // 256) + str(at % 256): 0 for at in range(count)}

    assert post(stop=["x" * 1024] * 64, logit_bias=biases(1024)).status_code == 200
    for field, value, bound in [
        ("stop", ["x"] * 65, "64 items"),
        ("stop", "x" * 1025, "1024 characters"),
        ("stop_sequences", ["x"] * 65, "64 items"),
        ("stop_sequences", ["x" * 1025], "1024 characters"),
        ("logit_bias", biases(1025), "1024 items"),
    ]:
        response = post(**{field: value})
        assert response.status_code == 400
        message = response.json()["error"]["message"]
        assert message.startswith(field)
        assert f"at most {bound}" in message


@pytest.mark.parametrize(
    ("route", "field", "value", "own"),
    [
        (CHAT, "system", "Be kind.", "a system message"),
        (CHAT, "instructions", "Be kind.", "a system message"),
        (RESPONSES, "system", "Be kind.", "instructions"),
        (RESPONSES, "reasoning_effort", "none", "reasoning.effort"),
        (RESPONSES, "thinking", {"type": "disabled"}, "reasoning.effort"),
        (RESPONSES, "chat_template_kwargs", {"thinking": False}, "reasoning.effort"),
        (RESPONSES, "response_format", {"type": "json_object"}, "text.format"),
        (MESSAGES, "reasoning_effort", "max", "output_config.effort"),
        (MESSAGES, "reasoning", {"effort": "max"}, "output_config.effort"),
        (MESSAGES, "chat_template_kwargs", {"thinking": True}, "output_config.effort"),
        (MESSAGES, "response_format", {"type": "json_object"}, "output_config.format"),
    ],
)
def test_another_routes_field_is_refused_with_this_routes_own(server, route, field, value, own):
    response = server.http.post(route, json={**SMALLEST[route], field: value})
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert field in message
    assert own in message
