"""What the server sends, against the SDKs' models, which are generated from the specifications.

The SDKs themselves check nothing as they read an answer.
"""

import json

import pytest
from anthropic import types as anthropic
from openai import types as openai
from openai.types import chat, responses
from pydantic import BaseModel, TypeAdapter

from support.dsml import WEATHER, block
from support.protocols import anthropic_sdk
from support.serving import scripted_server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
REPLY = "Hm.</think>Hi é" + block(("get_weather", {"city": "Oslo"}), ("patch", {"input": "+x"}))
THOUGHT_TOKENS = 4
USAGE = {"stream_options": {"include_usage": True}}

endings = pytest.mark.parametrize(
    "ending",
    [{}, {"max_tokens": 2}, {"max_tokens": 90}, {"stop": ["i "]}],
    ids=["whole", "cut in the reasoning", "cut in a call", "stop string"],
)


def checked(kind, documents, beyond=()):
    """Check required fields, types and enums. Only `beyond` may add fields to `kind`."""
    adapter = TypeAdapter(kind)
    parsed = [adapter.validate_json(json.dumps(each), strict=True) for each in documents]
    assert set(unknown_fields(parsed)) <= set(beyond)
    return parsed


def unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for item in value:
            yield from unknown_fields(item)


def both_ways(server, route, body):
    server.says(REPLY)
    return server.http.post(route, json=body).json(), server.events(route, body)


@endings
def test_chat_completions(server, ending):
    body = {"messages": HI, "tools": [WEATHER], "n": 2, "logprobs": True, "top_logprobs": 1}
    whole, (*chunks, done) = both_ways(server, CHAT, {**body, **USAGE, **ending})
    (answer,) = checked(chat.ChatCompletion, [whole], beyond=["reasoning_content", "timings"])
    *_, last = checked(chat.ChatCompletionChunk, chunks, beyond=["reasoning_content", "timings"])
    assert (last.usage, done) == (answer.usage, "[DONE]")
    assert all(chunk["usage"] is None for chunk in chunks[:-1])
    thought = min(THOUGHT_TOKENS, ending.get("max_tokens", THOUGHT_TOKENS))
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2 * thought
    for choice in whole["choices"]:  # these must be there even when they are null
        assert choice["message"].keys() & choice["logprobs"].keys() >= {"content", "refusal"}


@endings
def test_completions(server, ending):
    body = {"prompt": ["a", "b"], "logprobs": 1, **USAGE, **ending}
    whole, (*chunks, _) = both_ways(server, TEXT, body)
    (answer,) = checked(openai.Completion, [whole], beyond=["timings"])
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        choice["finish_reason"] = choice["finish_reason"] or "stop"  # a whole answer's type
    assert checked(openai.Completion, chunks, beyond=["timings"])[-1].usage == answer.usage


@endings
def test_responses(server, ending):
    tools = [{"type": "function", **WEATHER["function"]}, {"type": "custom", "name": "patch"}]
    body = {"input": "Hi", "tools": tools, "top_logprobs": 1, "metadata": {"a": "b"}}
    whole, events = both_ways(server, RESPONSES, {**body, **ending})
    beyond = ["store", "status", "name", "bytes"]
    (answer,) = checked(responses.Response, [whole], beyond)
    *events, last = checked(responses.ResponseStreamEvent, events, beyond)
    assert (last.type, last.response.usage) == (f"response.{answer.status}", answer.usage)
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert (items, answer.metadata) == (last.response.output, {"a": "b"})


@endings
def test_messages(server, ending):
    tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    body = {"messages": HI, "tools": tools, "thinking": {"type": "adaptive"}}
    whole, events = both_ways(server, MESSAGES, {**body, **ending})
    (answer,) = checked(anthropic.Message, [whole])
    events = [event for event in events if event != {"type": "ping"}]
    *_, ended, _ = checked(anthropic.RawMessageStreamEvent, events)
    assert (ended.delta.stop_reason, ended.usage.to_dict()) == (answer.stop_reason, whole["usage"])
    thought = min(THOUGHT_TOKENS, ending.get("max_tokens", THOUGHT_TOKENS))
    assert answer.usage.output_tokens_details.thinking_tokens == thought
    counted = server.http.post(f"{MESSAGES}/count_tokens", json=body).json()
    (count,) = checked(anthropic.MessageTokensCount, [counted])
    assert count.input_tokens == answer.usage.input_tokens


def test_one_model_card_suits_both(server):
    card = server.http.get("/v1/models/any").json()
    checked(openai.Model, [card], beyond=card)
    checked(anthropic.ModelInfo, [card], beyond=card)
    with anthropic_sdk(server) as sdk:
        (listed,) = sdk.models.list()
    assert (listed.id, listed.max_input_tokens) == ("scripted", server.model.ctx)


def test_errors():
    def refusals(route):
        body, key = {"messages": HI, "input": "Hi"}, {"x-api-key": "sesame"}
        return [
            server.http.post(route, json=body),
            server.http.post(f"{route}/no/such", json=body, headers=key),
            server.http.post(route, json={}, headers=key),
            server.http.post(route, json=body, headers=key),
        ]

    with scripted_server(api_key="sesame") as server:
        server.model.close()
        for route in (CHAT, RESPONSES, MESSAGES):
            answers = refusals(route)
            assert [each.status_code for each in answers] == [401, 404, 400, 503]
            if route == MESSAGES:
                checked(anthropic.ErrorResponse, [each.json() for each in answers])
            else:
                checked(openai.ErrorObject, [each.json()["error"] for each in answers])


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_the_last_event_after_a_failure(route):
    with scripted_server() as server:
        server.says("ab", RuntimeError("the device fell off"))
        *_, last = server.events(route, {"messages": HI, "input": "Hi"})
    if route == CHAT:
        checked(openai.ErrorObject, [last["error"]])
    elif route == RESPONSES:
        checked(responses.ResponseFailedEvent, [last], beyond=["store"])
    else:
        checked(anthropic.ErrorResponse, [last])
