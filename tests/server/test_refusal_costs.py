"""A refusal does little work, however large the request. `benchmarks/refusals.py` times them."""

import json

import pytest
from pydantic import ValidationError

from finback.chat import constraint, prompt
from finback.chat.length import TokenLimit
from finback.chat.memo import EncodingMemo
from finback.core.errors import ContextLengthError, RequestError
from finback.server.anthropic.messages_request import MessagesRequest
from finback.server.http import body
from finback.server.openai.chat_request import ChatRequest
from finback.server.openai.responses_request import ResponsesRequest
from finback.server.protocol.counting import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, check_turns
from support.scripted import Pause
from support.serving import scripted_server
from support.vocabularies import real_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
HI = {"role": "user", "content": "Hi"}


def saying(route, text):
    if route in (TEXT, "/tokenize"):
        return {"prompt": text}
    return {"input": text} if route == RESPONSES else {"messages": [{**HI, "content": text}]}


def spy_on(monkeypatch, owner, name):
    """Return a list that gains the arguments of each call of a function."""
    original, calls = getattr(owner, name), []

    def spy(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, spy)
    return calls


def assert_too_long(response):
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("This model's maximum context length")


@pytest.mark.parametrize("route", [CHAT, TEXT, RESPONSES, MESSAGES, COUNT, "/tokenize"])
@pytest.mark.parametrize("unit", ["word ", "l"])
def test_a_huge_text_is_not_tokenized(server, monkeypatch, route, unit):
    encoded = spy_on(monkeypatch, EncodingMemo, "_encode_and_store")
    text = unit * (body.LARGE_BYTES // len(unit))
    assert_too_long(server.http.post(route, json=saying(route, text)))
    assert not encoded


def test_a_text_beyond_the_context_is_still_counted(server):
    for route, key in (("/tokenize", "count"), (COUNT, "input_tokens")):
        assert server.http.post(route, json=saying(route, "x " * 50_000)).json()[key] >= 100_000


@pytest.mark.parametrize(
    "fields",
    [
        {"arguments": json.dumps({"a": [1] * 50_000})},
        {"arguments": json.dumps(dict.fromkeys(range(50_000), 1))[:-9]},
        {"arguments": {"a": [1] * 50_000}},
        {"parameters": {"enum": [1] * 50_000}},
    ],
    ids=["array", "unclosed", "object", "schema"],
)
def test_long_json_is_not_rendered(server, monkeypatch, fields):
    rendered = spy_on(monkeypatch, prompt, "render")
    call = {"id": "1", "type": "function", "function": {"name": "f", **fields}}
    request = {"messages": [HI, {"role": "assistant", "tool_calls": [call]}, HI], "tools": [call]}
    assert_too_long(server.http.post(CHAT, json=request))
    assert not rendered


@pytest.mark.parametrize("junk", [[[]] * 80_000, dict.fromkeys(range(300_000), 0)], ids=type)
def test_a_body_of_countless_parts_is_not_parsed(server, monkeypatch, junk):
    parsed = spy_on(monkeypatch, body, "from_json")
    assert_too_long(server.http.post(TEXT, json={"prompt": "a", "junk": junk}))
    assert not parsed


@pytest.mark.parametrize(
    ("route", "model"),
    [(CHAT, ChatRequest), (RESPONSES, ResponsesRequest), (MESSAGES, MessagesRequest)],
)
def test_too_many_messages_are_not_validated(server, monkeypatch, route, model):
    validated = spy_on(monkeypatch, model, "read")
    assert_too_long(server.http.post(route, json={"messages": [HI] * 5000, "input": [HI] * 5000}))
    assert not validated


@pytest.mark.parametrize("text", ["Hi", ".", "1", "杭", "", "\n", " a "])
@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("others", [None, HI, {"role": "assistant", "content": ""}])
def test_messages_that_fit_pass_the_count_before_validation(text, role, others):
    said = {"role": role, "content": [{"type": "text", "text": text}] * 3}
    turns = [said] * 200 + [HI] if others is None else [said, others] * 200 + [HI]
    for model in (ChatRequest, ResponsesRequest, MessagesRequest):
        request = model.read({"messages": turns, "input": turns})
        formats = [] if model is ChatRequest else [real_tokenizer().format]
        conversation = request.conversation(*formats)
        count = len(conversation.prompt(real_tokenizer()).tokens)
        check_turns(turns, TokenLimit(count, count))


EMPTY = {"type": "text", "text": ""}
PARTS = [EMPTY] * (MAX_PARTS + 1)


@pytest.mark.parametrize(
    "turns",
    [
        [{**HI, "content": ""}] * (MAX_MESSAGES + 1),
        [{**HI, "content": PARTS}],
        [{**HI, "content": [""] * 100}] * 400,
        [{**HI, "content": [{"type": "tool_result", "content": PARTS}]}],
        [{**HI, "content": [{"type": "document", "source": {"content": PARTS}}]}],
        [{"role": "assistant", "tool_calls": PARTS}],
        [{"type": "reasoning", "summary": PARTS}],
        [{"type": "function_call_output", "output": PARTS}],
        [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": PARTS}]}],
    ],
)
def test_countless_parts_are_refused_whatever_the_context(turns):
    with pytest.raises(ContextLengthError, match="may have"):
        check_turns(turns, TokenLimit.of_context(2**20))


def test_a_result_of_many_records_counts_as_tokens_and_not_as_parts():
    turns = [{**HI, "content": [{"type": "tool_result", "content": [{"id": 1}] * 50_000}]}]
    check_turns(turns, TokenLimit.of_context(2**20))
    with pytest.raises(ContextLengthError, match="at least"):
        check_turns(turns, TokenLimit.of_context(8192))


def test_empty_turns_count_as_tokens():
    turns = [{**HI, "content": ""}, {"role": "assistant", "content": ""}] * 100
    with pytest.raises(ContextLengthError, match="at least"):
        check_turns(turns, TokenLimit(150, 150))


@pytest.mark.parametrize("model", [ChatRequest, ResponsesRequest, MessagesRequest])
@pytest.mark.parametrize("tools", [[{}] * (MAX_TOOLS + 1), [{"tools": [{}] * MAX_TOOLS}]], ids=len)
def test_too_many_tools_are_not_validated(model, tools):
    with pytest.raises(RequestError, match=f"at most {MAX_TOOLS} tools"):
        model.read({"messages": [HI], "input": "Hi", "tools": tools})


BAD = [0] * 50


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        *((ChatRequest, {name: BAD}) for name in ("messages", "tools", "stop")),
        (ChatRequest, {"logit_bias": {f"a{n}": "a" for n in range(2000)}}),
        (ChatRequest, {"chat_template_kwargs": {f"a{n}": 0 for n in range(50)}}),
        *((ResponsesRequest, {name: BAD}) for name in ("input", "tools", "include")),
        (ResponsesRequest, {"input": [{"role": "user", "content": BAD}]}),
        *((MessagesRequest, {name: BAD}) for name in ("messages", "tools", "system")),
        (MessagesRequest, {"messages": [{"role": "user", "content": BAD}]}),
    ],
)
def test_validation_stops_at_the_first_error(model, fields):
    with pytest.raises(ValidationError) as caught:
        model.model_validate({"messages": [HI], "input": "Hi", **fields})
    assert caught.value.error_count() == 1


def test_an_error_quotes_little_of_the_request(server):
    response = server.http.post(
        CHAT, json={"messages": [HI], "thinking": {"type": "enabled", "x" * 10**5: 1}}
    )
    assert response.status_code == 400
    assert len(response.content) < 3000


def test_a_full_queue_refuses_before_tokenizing(monkeypatch):
    with scripted_server(slots=1, settings={"max_queue": 0}) as server, Pause() as pause:
        server.says(pause)
        with server.http.stream("POST", TEXT, json={"prompt": "a", "stream": True}):
            pause.wait()
            encoded = spy_on(monkeypatch, EncodingMemo, "__call__")
            for route in (CHAT, TEXT, RESPONSES, MESSAGES):
                assert server.http.post(route, json=saying(route, "Hi")).status_code == 429
            assert not encoded


def test_a_matcher_that_gives_up_in_the_reply_is_the_requests_fault(server, monkeypatch):
    monkeypatch.setattr(constraint, "MAX_REHEARSALS", 0)
    schema = {"type": "string", "pattern": "(.{1,100}){1,100}x{50}"}
    server.says('"' + "x" * 3000)
    answer = server.http.post(
        CHAT,
        json={
            "messages": [HI],
            "reasoning_effort": "none",
            "response_format": {"type": "json_schema", "schema": schema},
            "n": 2,
        },
    )
    assert answer.status_code == 400
    assert "could not be held to its schema: lexer error" in answer.json()["error"]["message"]
