import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.core.sampling import Sampling
from support.dsml import WEATHER, block
from support.vocabularies import BOS, EOS, byte_tokens

ROUTE = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
OSLO, ROME = ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Roma 🌧"})

both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_reasoning_content_and_usage(server, stream):
    server.says("Hm.</think>Hi é")
    answer = server.chat(stream=stream, reasoning_effort="low")
    assert server.last_prompt == f"{BOS}<｜User｜>Hi<｜Assistant｜><think>"
    assert answer == {
        "reasoning": "Hm.",
        "content": "Hi é",
        "calls": [],
        "end": "stop",
        "usage": (6, 10),
    }


@both_ways
def test_parallel_tool_calls(server, stream):
    server.says("Look.</think>", block(OSLO, ROME))
    answer = server.chat(stream=stream, tools=[WEATHER])
    assert [(name, json.loads(text)) for name, text in answer["calls"]] == [OSLO, ROME]
    assert (answer["content"], answer["end"]) == ("", "tool_calls")
    one = server.chat(stream=stream, tools=[WEATHER], parallel_tool_calls=False)
    assert (one["calls"], one["end"]) == (answer["calls"][:1], "tool_calls")


def test_a_tool_with_empty_parameters_and_a_format_with_a_description(server):
    server.says("{}")
    tool = {"type": "function", "function": {"name": "now", "parameters": {}}}
    schema = {"name": "a", "description": "Why.", "schema": {"type": "object"}}
    response_format = {"type": "json_schema", "json_schema": schema}
    server.chat(tools=[tool], response_format=response_format, reasoning_effort="none")
    assert '{"name": "now", "description": "", "parameters": {}}' in server.last_prompt
    assert '{"type": "object", "description": "Why."}' in server.last_prompt


def test_the_sdks_own_message_continues_the_conversation(server):
    written = "Look.</think>" + block(OSLO)
    server.says(written)
    create = server.sdk.chat.completions.create
    message = create(model="any", messages=HI, tools=[WEATHER]).choices[0].message
    first = server.last_prompt
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "cold"}
    create(model="any", messages=[*HI, message, result], tools=[WEATHER])
    assert server.last_prompt.startswith(f"{first}{written}{EOS}<｜User｜><tool_result>cold")


@settings(max_examples=15)
@given(limit=st.integers(1, 260), stop=st.sampled_from([None, "🌧", ["\n\n", "k 🌦"]]))
def test_streamed_equals_unstreamed_wherever_the_reply_is_cut(shared_server, limit, stop):
    shared_server.says("想", byte_tokens(b"\xff"), "</think>Ok 🌧\u2028", block(ROME, OSLO))
    fields = {"tools": [WEATHER], "max_tokens": limit, "stop": stop}
    assert shared_server.chat(stream=True, **fields) == shared_server.chat(**fields)


def test_the_wire_format_of_a_stream(server):
    server.says("a</think>b", block(("f", {})))
    body = {"messages": HI, "tools": [WEATHER], "stream_options": {"include_usage": True}}
    *chunks, usage, done = server.events(ROUTE, body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    call_id = deltas[3]["tool_calls"][0]["id"]
    start = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": ""}}
    assert deltas == [
        {"role": "assistant", "content": ""},
        {"reasoning_content": "a"},
        {"content": "b"},
        {"tool_calls": [{"index": 0, **start}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
        {},
    ]
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * 6 + ["tool_calls"]
    assert {(c["id"], c["object"]) for c in chunks} == {(usage["id"], "chat.completion.chunk")}
    assert (usage["choices"], done) == ([], "[DONE]")
    assert usage["usage"]["total_tokens"] == len(server.last.prompt) + len(server.stage.script) + 1
    assert all(chunk["choices"] for chunk in server.events(ROUTE, {"messages": HI})[:-1])


def test_explicit_sampling_values_win_even_while_thinking(server):
    values = {"temperature": 0.25, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "seed": -3}
    server.chat(tools=[WEATHER], **values)
    assert server.last.sampling == Sampling(**values | {"seed": 2**64 - 3})  # seeds wrap


def test_default_sampling(server):
    server.chat(temperature=None, top_k=-1)
    plain = server.last.sampling
    server.chat(tools=[WEATHER])
    agentic = server.last.sampling
    assert plain == Sampling(seed=plain.seed)
    assert agentic == Sampling(top_p=0.95, seed=agentic.seed)
    assert plain.seed != agentic.seed


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "disabled"}},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"enable_thinking": True, "thinking": {"type": "disabled"}},
        {"reasoning_effort": "none", "tools": [WEATHER], "tool_choice": "none"},
    ],
)
def test_ways_to_turn_thinking_off(server, fields):
    assert server.chat(**fields)["content"] == "ok"
    assert server.last_prompt == f"{BOS}<｜User｜>Hi<｜Assistant｜></think>"


def test_other_vendors_spellings_give_the_same_prompt(server):
    def prompt(**fields):
        server.chat(**fields)
        return server.last_prompt

    server.says("</think>{}")
    schema = {"type": "object", "title": "Any"}
    config = {"effort": "low", "format": {"type": "json_schema", "schema": schema}}
    own = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert prompt(enable_thinking=True) == prompt()
    assert prompt(output_config=config) == prompt(reasoning_effort="low", response_format=own)
    assert prompt(output_config={"effort": "low"}, reasoning_effort="high") == prompt()


def test_limits(server):
    def run(**fields):
        answer = server.chat(reasoning_effort="none", **fields)
        return answer["content"], answer["end"], answer["usage"][1]

    server.says("abcdef")
    assert run(max_tokens=2) == ("ab", "length", 2)
    assert run(max_tokens=2, max_completion_tokens=3) == ("abc", "length", 3)
    assert run(stop="cd") == ("ab", "stop", 4)
    assert run(max_tokens=8, ignore_eos=True) == ("abcdef" + EOS * 2, "length", 8)


def test_the_limit_is_clamped_to_the_room_left(server):
    server.says("abcdef")
    question = "x" * (server.model.ctx - 7)
    answer = server.chat(question, reasoning_effort="none", max_tokens=10**30)
    assert (answer["content"], answer["end"]) == ("abc", "length")
    assert sum(answer["usage"]) == server.model.ctx


def test_logprobs(server):
    server.says("a</think>é")
    request = {"model": "any", "messages": HI, "logprobs": True, "top_logprobs": 3}
    logprobs = server.sdk.chat.completions.create(**request).choices[0].logprobs
    assert [entry["token"] for entry in logprobs.reasoning_content] == ["a", "</think>"]
    assert [(entry.token, entry.bytes, entry.logprob) for entry in logprobs.content] == [
        (r"bytes:\xc3", [0xC3], -0.5),
        (r"bytes:\xa9", [0xA9], -0.5),
    ]
    assert [entry.logprob for entry in logprobs.content[0].top_logprobs] == [-0.5, -1.5, -9999]
    chunks = server.sdk.chat.completions.create(**request, stream=True)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [entry for part in streamed if part for entry in part.content] == logprobs.content


def test_more_clients_than_slots(server):
    server.says("hello 🌧 " * 10)

    def ask(n):
        return server.chat("x" * n, stream=bool(n % 2), reasoning_effort="none")

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, range(12)))
    assert [(a["content"], a["usage"][0]) for a in answers] == [
        ("hello 🌧 " * 10, 4 + n) for n in range(12)
    ]


def test_n_choices_share_one_prompt(server):
    server.says('</think>{"a": 1}')
    request = {"model": "any", "messages": HI, "response_format": {"type": "json_object"}, "n": 3}
    answer = server.sdk.chat.completions.create(**request)
    assert [(c.index, c.message.content) for c in answer.choices] == [
        (index, '{"a": 1}') for index in range(3)
    ]
    assert answer.usage.total_tokens == len(server.last.prompt) + 3 * 10
    assert "Reply with JSON object ONLY." in server.last_prompt
    assert server.last.logits_edit.allowed is not None
