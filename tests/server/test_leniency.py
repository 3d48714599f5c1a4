"""What clients really send is served: ordinary spellings, and whatever a history may hold."""

import json
from pathlib import Path

import pytest

from support.serving import scripted_server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
SMALLEST = {
    CHAT: {"messages": [HI], "reasoning_effort": "none"},
    TEXT: {"prompt": "a"},
    RESPONSES: {"input": "Hi", "reasoning": {"effort": "none"}},
    MESSAGES: {"messages": [HI]},
}
REPORTS = Path(__file__).parents[1] / "data" / "reports"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}


def served(server, route, body):
    response = server.http.post(route, content=json.dumps(body))
    assert response.status_code == 200, response.text
    return response.json()


def history(route, turns):
    return {"input" if route == RESPONSES else "messages": turns}


def with_result(route, result):
    if route == CHAT:
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": None}}
        turns = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]
    elif route == RESPONSES:
        turns = [
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": None},
            {"type": "function_call_output", "call_id": "1", "output": result},
        ]
    else:
        answer = {"type": "tool_result", "tool_use_id": "1", "content": result}
        turns = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]},
            {"role": "user", "content": [answer]},
        ]
    return history(route, [HI, *turns])


def outcome(server, route, request, stream):
    """Return a reply's content, its calls, and whether it ended of its own accord."""
    if route == RESPONSES:
        answer = (
            server.events(route, request)[-1]["response"]
            if stream
            else served(server, route, request)
        )
        items = answer["output"]
        content = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
        calls = [[item["name"], json.loads(item["arguments"])] for item in items if "name" in item]
        return content, calls, answer["status"] == "completed"
    answer = server.chat(**request, stream=stream)
    return answer["content"], answer["calls"], answer["end"] != "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "name",
    ["agent-message", "codex-tool-types", "image-in-history", "reasoning-object", "untyped-schema"],
)
def test_public_reports_about_requests(server, name, stream):
    case = json.loads((REPORTS / f"{name}.json").read_bytes())
    expect = case["expect"]
    server.says(case["model_says"])
    got = outcome(server, case["route"], case["request"], stream)
    assert got == (expect["content"], expect["calls"], True)
    prompt = server.last_prompt
    assert all(text in prompt for text in expect.get("prompt_has", []))
    assert not any(text in prompt for text in expect.get("prompt_lacks", []))
    assert prompt.endswith(expect.get("prompt_ends", ""))


@pytest.mark.parametrize("route", IMAGES)
def test_an_image_is_refused_only_in_the_newest_user_message(server, route):
    turns = [{"role": "user", "content": [{"type": "text", "text": "See"}, IMAGES[route]]}]
    refusal = server.http.post(route, json=history(route, turns))
    assert refusal.status_code == 400
    assert "reads only text" in refusal.text
    served(server, route, history(route, [*turns, HI]))
    assert "See\n\n[Unsupported Image]\n\nHi" in server.last_prompt


@pytest.mark.parametrize("route", IMAGES)
@pytest.mark.parametrize(
    ("result", "shown"),
    [(None, ""), ("cut \ud83d", "cut \ufffd"), ("😀", "😀"), ({"a": 1}, '{"a": 1}'), (7, "7")],
    ids=["null", "half", "pair", "object", "number"],
)
def test_any_result_is_shown(server, route, result, shown):
    served(server, route, with_result(route, result))
    assert f"<tool_result>{shown}</tool_result>" in server.last_prompt


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (
            {
                "type": "search_result",
                "title": "T",
                "source": "S",
                "content": [{"type": "text", "text": "C"}],
            },
            "T\n\nS\n\nC",
        ),
        ({"type": "document", "source": {"type": "text", "data": "D"}}, "D"),
        ({"type": "document", "source": {"type": "content", "content": "D"}}, "D"),
        ({"type": "document", "source": {"type": "base64", "data": "D"}}, "[Unsupported Image]"),
        ({"type": "browser_state", "tabs": [{"url": "u"}]}, '{"tabs": [{"url": "u"}]}'),
    ],
)
def test_anthropics_blocks_are_shown(server, block, shown):
    served(server, MESSAGES, with_result(MESSAGES, [block]))
    assert f"<tool_result>{shown}</tool_result>" in server.last_prompt
    served(server, MESSAGES, {"messages": [{"role": "user", "content": [block]}, HI]})
    assert f"<｜User｜>{shown}\n\nHi" in server.last_prompt


def test_the_work_of_openais_own_tools_may_be_in_a_history(server):
    found = {"type": "function", "name": "found"}
    items = [
        HI,
        {"type": "web_search_call", "id": "w", "action": {"query": "q"}},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "refusal", "refusal": "No."}],
        },
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [found]},
    ]
    served(server, RESPONSES, {"input": items, "tools": [{"type": "tool_search"}, found]})
    prompt = server.last_prompt
    assert prompt.count('{"name": "found"') == 1
    assert "No." in prompt
    assert 'invoke name="tool_search"' in prompt
    assert "<tool_result>found</tool_result>" in prompt


@pytest.mark.parametrize("route", IMAGES)
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": {"type": "object"}}},
        {"anyOf": [{"type": "object"}]},
        {
            "type": "object",
            "properties": {"a": {"type": "int", "pattern": "(?P<a"}},
            "required": None,
        },
    ],
)
def test_a_tool_is_shown_as_it_was_sent(server, route, schema):
    function = {"name": "fs.read", "description": "", "parameters": schema}
    tool = {
        CHAT: {"type": "function", "function": function},
        RESPONSES: {"type": "function", **function},
        MESSAGES: {"name": "fs.read", "input_schema": schema},
    }
    served(server, route, {**SMALLEST[route], "tools": [tool[route]]})
    assert f"\n{json.dumps(function)}\n" in server.last_prompt


@pytest.mark.parametrize(
    ("route", "fields", "ending"),
    [
        (CHAT, {"reasoning": {"effort": "none"}}, "</think>"),
        (CHAT, {"reasoning": {"effort": "low", "enabled": True}}, "<think>"),
        (CHAT, {"chat_template_kwargs": {"drop_thinking": True}}, "<think>"),
        (CHAT, {"thinking": False}, "</think>"),
        (CHAT, {"thinking": True, "reasoning": False}, "<think>"),
        (CHAT, {"reasoning": False}, "</think>"),
        (CHAT, {"reasoning": "none"}, "</think>"),
        (MESSAGES, {"thinking": True}, "<think>"),
        (MESSAGES, {"thinking": False}, "</think>"),
        (RESPONSES, {"reasoning": False}, "</think>"),
        (RESPONSES, {"reasoning": {"enabled": False}}, "</think>"),
        (MESSAGES, {"thinking": {"type": "between_tools"}}, "<think>"),
    ],
)
def test_switches_for_thinking(server, route, fields, ending):
    served(server, route, {**history(route, [HI]), **fields})
    assert server.last_prompt.endswith(f"<｜Assistant｜>{ending}")


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_excluded_from_the_answer(server, stream):
    server.says("Hm.</think>Yes.")
    answer = server.chat(reasoning={"exclude": True}, stream=stream)
    assert (answer["reasoning"], answer["content"]) == ("", "Yes.")


@pytest.mark.parametrize("route", SMALLEST)
@pytest.mark.parametrize(
    ("fields", "sampled"),
    [({"max_tokens": 8.0, "top_k": 4.0}, 8), ({"max_tokens": -1, "stop": ""}, 21)],
)
def test_spellings_of_limits(server, route, fields, sampled):
    server.says("x" * 20)
    assert "x" * min(sampled, 20) in json.dumps(served(server, route, SMALLEST[route] | fields))
    assert server.last.sampled >= sampled


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(server, encoding):
    assert server.http.post(TEXT, content='{"prompt": "é"}'.encode(encoding)).status_code == 200
    assert server.last_prompt == "é"


def test_formats_are_strict_by_default_only_in_messages(server):
    schema = {"type": "array", "uniqueItems": True, "items": {"maximum": 10**30}}
    described = {"type": "json_schema", "schema": schema}
    server.says("[1]")
    served(server, CHAT, {**SMALLEST[CHAT], "response_format": described})
    served(server, RESPONSES, {**SMALLEST[RESPONSES], "text": {"format": described}})
    body = {**SMALLEST[MESSAGES], "output_config": {"format": described}}
    assert "uniqueItems" in server.http.post(MESSAGES, json=body).json()["error"]["message"]


def test_a_requests_sequences_have_its_priority_and_one_group(monkeypatch):
    with scripted_server() as server:
        submit, seen = server.model.submit, []

        def spy(tokens, **options):
            seen.append((options["priority"], options["group"]))
            return submit(tokens, **options)

        monkeypatch.setattr(server.model, "submit", spy)
        served(server, TEXT, {"prompt": ["a", "b"], "n": 2})
        for route, body in SMALLEST.items():
            served(server, route, {**body, "priority": -3})
    assert [priority for priority, _ in seen] == [0] * 4 + [-3] * 4
    assert len(set(seen[:4])) == 1
    assert len(set(seen)) == 5


@pytest.mark.parametrize("route", IMAGES)
@pytest.mark.parametrize(
    "result",
    [
        ["a", "b"],
        [[], None],
        [{"id": 1}],
        [{"type": 1}],
        [{"type": "file", "name": "a.py"}],
        [{"type": "text", "text": 5}],
        [{"type": "document", "source": "wiki"}],
    ],
    ids=json.dumps,
)
def test_a_list_of_data_is_shown_as_json(server, route, result):
    served(server, route, with_result(route, result))
    assert f"<tool_result>{json.dumps(result)}</tool_result>" in server.last_prompt


@pytest.mark.parametrize("route", IMAGES)
def test_data_among_parts_is_kept(server, route):
    served(server, route, with_result(route, ["a", IMAGES[route], {"type": "file", "name": "b"}]))
    assert 'a\n\n[Unsupported Image]\n\n{"type": "file", "name": "b"}' in server.last_prompt


@pytest.mark.parametrize("route", IMAGES)
def test_a_null_text_is_refused_only_in_the_newest_message(server, route):
    blank = {"role": "user", "content": [{"type": "text", "text": None}]}
    served(server, route, history(route, [blank, {**blank, "role": "assistant"}, HI]))
    assert server.http.post(route, json=history(route, [blank])).status_code == 400


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_string_is_a_part(server, route):
    served(server, route, history(route, [{"role": "user", "content": ["a", "b"]}]))
    assert "<｜User｜>a\n\nb<" in server.last_prompt


def test_the_older_spelling_of_a_call_and_its_result(server):
    served(server, CHAT, with_result(CHAT, "r"))
    expected = server.last_prompt
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    served(server, CHAT, {"messages": [HI, call, {"role": "function", "content": "r"}]})
    assert server.last_prompt == expected


@pytest.mark.parametrize("route", IMAGES)
def test_a_call_without_a_name_keeps_its_result(server, route):
    served(server, route, json.loads(json.dumps(with_result(route, "r")).replace('"f"', "null")))
    assert "<tool_result>r</tool_result>" in server.last_prompt


@pytest.mark.parametrize("kind", ["apply_patch", "shell"])
def test_a_built_in_tool_is_left_out(server, kind):
    served(server, RESPONSES, {"input": "Hi", "tools": [{"type": kind}]})
    assert kind not in server.last_prompt


@pytest.mark.parametrize("keep", [False, True])
def test_switches_for_past_reasoning(server, keep):
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm."}]}
    for route, fields in (
        (CHAT, {"thinking": {"type": "enabled", "clear_thinking": not keep}}),
        (MESSAGES, {"thinking": {"type": "enabled", "clear_thinking": not keep}}),
        (CHAT, {"chat_template_kwargs": {"clear_thinking": not keep}}),
        (CHAT, {"chat_template_kwargs": {"preserve_thinking": keep}}),
    ):
        served(server, route, {"messages": [HI, turn, HI], **fields})
        assert ("Hmm." in server.last_prompt) == keep


def test_responses_takes_a_result_as_a_message(server):
    turns = with_result(RESPONSES, "r")["input"][:-1]
    result = {"role": "tool", "tool_call_id": "1", "content": "r"}
    served(server, RESPONSES, {"input": [*turns, result]})
    assert "<｜User｜><tool_result>r</tool_result><｜Assistant｜>" in server.last_prompt


def test_an_unknown_block_is_named_in_a_message_and_is_data_in_a_result(server):
    blocks = [{"type": "hologram"}]
    served(server, MESSAGES, {"messages": [{**HI, "content": blocks}, HI]})
    assert "<｜User｜>[Unsupported hologram]\n\nHi" in server.last_prompt
    served(server, MESSAGES, with_result(MESSAGES, blocks))
    assert f"<tool_result>{json.dumps(blocks)}</tool_result>" in server.last_prompt
