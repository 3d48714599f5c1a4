"""What is particular to Anthropic's protocol."""

import json
import re

import anthropic
import pytest

from finback.server.http import delivery
from support.dsml import block
from support.protocols import anthropic_sdk
from support.scripted import Pause
from support.serving import scripted_server
from support.vocabularies import BOS, EOS

ROUTE = "/v1/messages"
HI = {"model": "any", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"name": "f", "input_schema": {"type": "object"}}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.fixture(scope="module")
def sdk(shared_server):
    with anthropic_sdk(shared_server) as sdk:
        yield sdk


def test_the_wire_format_of_a_stream(server):
    server.says("a</think>b", block(("f", {})))
    body = {**HI, "stream": True, "tools": TOOLS, "thinking": {"type": "adaptive"}}
    text = server.http.post(f"{ROUTE}?beta=true", json=body).text
    pairs = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    events = [json.loads(data) for name, data in pairs if name != "ping"]
    assert all(json.loads(data)["type"] == name for name, data in pairs)

    def summary(event):
        inner = event.get("content_block") or event.get("delta") or {}
        return event.get("index"), inner.get("type", event["type"])

    assert [summary(event) for event in events] == [
        (None, "message_start"),
        *((0, kind) for kind in ("thinking", "thinking_delta", "signature_delta")),
        (0, "content_block_stop"),
        *((1, kind) for kind in ("text", "text_delta", "content_block_stop")),
        *((2, kind) for kind in ("tool_use", "input_json_delta", "input_json_delta")),
        (2, "content_block_stop"),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_a_request_as_claude_code_sends_it(server, sdk):
    system = ["x-anthropic-billing-header: cch=1", "Be kind.", "Be brief."]
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    request = {
        "model": "any",
        "system": [{"type": "text", "text": text, "cache_control": None} for text in system],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "system", "content": "Note."},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "text", "text": "Go on."}, result]},
        ],
    }
    assert sdk.messages.create(**request, max_tokens=32000).content[0].text == "ok"
    assert server.last_prompt == (
        f"{BOS}Be kind.\n\nBe brief.<｜User｜>Hi\n\n<system-reminder>\nNote.\n</system-reminder>"
        f"<｜Assistant｜></think>{block(('f', {}))}{EOS}"
        "<｜User｜><tool_result>[Unsupported Image]</tool_result>\n\nGo on.<｜Assistant｜></think>"
    )
    assert sdk.messages.count_tokens(**request).input_tokens == len(server.last.prompt)


def test_a_last_assistant_message_is_continued(server, sdk):
    messages = [*HI["messages"], {"role": "assistant", "content": "Well,"}]
    assert sdk.messages.create(**{**HI, "messages": messages}).content[0].text == "ok"
    assert server.last_prompt.endswith("<｜Assistant｜></think>Well,")


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_the_model_sees_examples_a_split_turn_as_one_and_a_failed_call(server, sdk, failure):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "3", **failure}
    messages = [
        *HI["messages"],
        {"role": "assistant", "content": "Wait."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    tool = {**TOOLS[0], "description": "Adds.", "input_examples": [{}]}
    sdk.messages.create(**{**HI, "messages": messages}, tools=[tool])
    assert r'"description": "Adds.\n\nExample: {}"' in server.last_prompt
    assert server.last_prompt.endswith(
        f"Hi<｜Assistant｜></think>Wait.{block(('f', {}))}{EOS}"
        "<｜User｜><tool_result>Error: 3</tool_result><｜Assistant｜></think>"
    )


def test_a_system_message_can_expire_or_set_the_effort(server, sdk):
    def prompt(*later):
        messages = [*HI["messages"], *later]
        sdk.messages.create(**{**HI, "messages": messages}, thinking={"type": "adaptive"})
        return server.last_prompt

    note = {"role": "system", "content": "Note.", "clear_at": "next_user_message"}
    assert "Note." in prompt(note)
    assert "Note." not in prompt(note, {"role": "assistant", "content": "ok"}, *HI["messages"])
    low = {"role": "system", "output_config": {"effort": "low"}}
    assert prompt() != prompt(low) == f"{BOS}<｜User｜>Hi<｜Assistant｜><think>"


def test_a_full_context_is_told_apart_from_the_limit(server, sdk):
    server.says("x" * 20)
    request = {**HI, "messages": [{"role": "user", "content": "x" * (server.model.ctx - 14)}]}
    room = server.model.ctx - sdk.messages.create(**request).usage.input_tokens
    ends = [sdk.messages.create(**{**request, "max_tokens": n}).stop_reason for n in (room, 500)]
    assert ends == ["max_tokens", "model_context_window_exceeded"]


def test_the_stop_sequence_is_named(server, sdk):
    server.says("abcd")
    answer = sdk.messages.create(**HI, stop_sequences=["x", "bc"])
    assert answer.content[0].text == "a"
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "bc")


def test_at_its_budget_the_thinking_can_only_end(server, sdk):
    server.says("ab</think>")
    sdk.messages.create(**{**HI, "max_tokens": 3}, thinking={"type": "enabled", "budget_tokens": 2})
    allowed = int.from_bytes(server.last.logits_edit.allowed, "little")
    assert allowed == 1 << server.model.tokenizer.marker_id("</think>")


@pytest.mark.parametrize(
    "written", [block(("f", {"a": "rm x", "b": "y"})).partition("y<")[0], block(("f", {"a": 1}))]
)
def test_arguments_that_are_not_json_are_never_offered_to_run(server, sdk, written):
    server.says(written.replace(">1<", ">1e999<"))
    answer = sdk.messages.create(**HI, tools=TOOLS)
    assert (answer.content[0].input, answer.stop_reason) == ({}, "max_tokens")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "maximum context length is"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "tool", "name": "g"}, "tools": TOOLS}, "'g'"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{**HI["messages"][0], "clear_at": "next_user_message"}]}, "clear_at"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
    ],
)
def test_refusals_have_anthropics_shape(server, sdk, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        sdk.messages.create(**HI, stream=True, extra_body=fields)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in body["error"]["message"]


def test_a_wrong_key_a_wait_and_a_failure(monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    with scripted_server(api_key="sesame") as server, anthropic_sdk(server) as sdk:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            sdk.with_options(api_key="wrong").messages.create(**HI)
        with Pause() as pause:
            server.says(pause, "a", RuntimeError("the device fell off"))
            lines = sdk.messages.create(**HI, stream=True).response.iter_lines()
            assert "event: ping" in lines
        *_, name, data = filter(None, lines)
    error = json.loads(data.removeprefix("data: "))["error"]
    assert (name, error["type"]) == ("event: error", "api_error")
    assert "the device fell off" in error["message"]


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\n\n"])
def test_only_the_line_of_the_billing_header_is_dropped(server, sdk, gap):
    sdk.messages.create(**HI, system=f"x-anthropic-billing-header: cch=1{gap}Be kind.\nBe brief.")
    assert server.last_prompt.startswith(f"{BOS}Be kind.\nBe brief.<")
