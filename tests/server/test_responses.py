"""What is particular to OpenAI's Responses protocol."""

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from finback.server.http import delivery
from support.dsml import block
from support.scripted import Pause
from support.serving import scripted_server
from support.vocabularies import BOS, EOS

ROUTE = "/v1/responses"
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}
PATCH = {"type": "custom", "name": "apply_patch"}
GROUP = {"type": "namespace", "name": "agents", "description": "", "tools": [FUNCTION]}


def test_the_wire_format_of_a_stream(server):
    server.says("a</think>b", block(("f", {}), ("apply_patch", {"input": "+x\n"})))
    body = {"input": "Hi", "tools": [FUNCTION, PATCH]}
    events = server.events(ROUTE, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    strictly = TypeAdapter(ResponseStreamEvent)  # the SDK itself checks nothing
    kinds = [strictly.validate_python(event).type.removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert kinds[:2] == ["created", "in_progress"]
    assert [kind for kind in kinds[2:] if kind != "in_progress"] == [
        *item(
            "content_part.added",
            "reasoning_summary_part.added",
            "reasoning_text.delta",
            "reasoning_summary_text.delta",
            "reasoning_summary_text.done",
            "reasoning_summary_part.done",
            "reasoning_text.done",
            "content_part.done",
        ),
        *part("output_text"),
        *item(*["function_call_arguments.delta"] * 2, "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    whole = Response.model_validate(server.http.post(ROUTE, json=body).json())
    assert whole.usage.output_tokens_details.reasoning_tokens == 2


def test_a_conversation_as_codex_holds_it(server):
    written = "Hm.</think>" + block(("agents__f", {"n": 1}), ("apply_patch", {"input": "+x\n"}))
    server.says(written)
    tools = [PATCH, {"type": "web_search"}]
    request = {"model": "any", "instructions": "Code.", "tools": tools, "store": False}
    request |= {"reasoning": {"effort": "low"}}
    history = [{"role": "developer", "content": "Rules."}, {"role": "user", "content": "Hi"}]
    history.insert(0, {"type": "additional_tools", "role": "developer", "tools": [GROUP]})
    _, call, patch = output = server.sdk.responses.create(**request, input=history).output
    assert (call.namespace, call.name, call.arguments) == ("agents", "f", '{"n": 1}')
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "+x\n")
    first = server.last_prompt
    assert first.startswith(f"{BOS}Code.\n\nRules.\n\n## Tools")
    assert "web_search" not in first

    history += [
        *output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "one"},
        {"role": "developer", "content": "Approved."},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "two"},
    ]
    server.sdk.responses.create(**request, input=history)
    assert server.last_prompt == (
        f"{first}{written}{EOS}<｜User｜><tool_result>one</tool_result>\n\n"
        "<tool_result>two</tool_result>\n\nApproved.<｜Assistant｜><think>"
    )


def test_the_model_sees_what_a_namespace_and_a_format_are_for(server):
    server.says("{}")
    group = {**GROUP, "description": "Helpers.", "tools": [FUNCTION, PATCH]}
    schema = {"type": "object", "description": "Own."}
    text = {"format": {"type": "json_schema", "name": "a", "description": "Why.", "schema": schema}}
    server.sdk.responses.create(
        model="any", input="Hi", tools=[group], text=text, reasoning={"effort": "none"}
    )
    assert '{"name": "agents__f", "description": "Helpers."' in server.last_prompt
    assert server.last_prompt.count("Helpers.") == 1
    assert r'{"type": "object", "description": "Why.\n\nOwn."}' in server.last_prompt


def test_the_reasoning_of_earlier_turns_can_be_left_out(server):
    def turn(thought):
        content = [{"type": "reasoning_text", "text": thought}]
        return [
            {"role": "user", "content": "Hi"},
            {"type": "reasoning", "summary": [], "content": content},
            {"type": "function_call", "call_id": thought, "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": thought, "output": ""},
        ]

    def shown(context):
        request = {"input": turn("Old.") + turn("New."), "reasoning": {"context": context}}
        server.sdk.responses.create(model="any", tools=[FUNCTION], **request)
        return [thought for thought in ("Old.", "New.") if thought in server.last_prompt]

    assert (shown("all_turns"), shown("current_turn")) == (["Old.", "New."], ["New."])


def test_a_cut_off_call_is_incomplete(server):
    server.says("</think>", block(("f", {"a": "x" * 100})))
    answer = server.sdk.responses.create(
        model="any", input="Hi", tools=[FUNCTION], max_output_tokens=120
    )
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in answer.output] == [("function_call", "incomplete")]


def test_logprobs_and_verbosity(server):
    server.says("a</think>é")
    answer = server.sdk.responses.create(
        model="any", input="Hi", top_logprobs=1, text={"verbosity": "low"}
    )
    logprobs = answer.output[1].content[0].logprobs
    assert [(entry.bytes, len(entry.top_logprobs)) for entry in logprobs] == [
        ([195], 1),
        ([169], 1),
    ]
    assert "Keep your answers brief.<｜User｜>Hi" in server.last_prompt


def test_a_wait_is_events_and_a_failure_is_one_more(monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    with scripted_server() as server:
        with Pause() as pause:
            server.says(pause, "a", RuntimeError("the device fell off"))
            events = iter(server.sdk.responses.create(model="any", input="Hi", stream=True))
            waiting = [next(events).type for _ in range(4)]
        *_, last = events
    assert waiting == ["response.created"] + ["response.in_progress"] * 3
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert "the device fell off" in last.response.error.message
