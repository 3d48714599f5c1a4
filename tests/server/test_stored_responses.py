"""Responses that the server keeps: continuing them, their owners, and the memory that they take."""

import gc
import random
import tracemalloc

import openai
import pytest

from finback.server.keys import Keys
from finback.server.openai import response_store, responses_stored
from finback.server.openai.response_store import ResponseStore, Stored, packed
from support.dsml import block
from support.marks import long
from support.scripted import Pause
from support.serving import scripted_server
from support.vocabularies import BOS, EOS
from support.waiting import eventually

ROUTE = "/v1/responses"
TOOLS = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
PLAIN = {"reasoning": {"effort": "none"}}


def create(server, given, *, stream=False, **fields):
    body = {"input": given, **fields}
    if stream:
        return server.events(ROUTE, body)[-1]["response"]
    return server.http.post(ROUTE, json=body).raise_for_status().json()


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


@pytest.mark.parametrize("stream", [False, True])
def test_ids_give_the_prompt_that_the_whole_history_gives(server, stream):
    server.says("Hm.</think>So." + block(("f", {"n": 1})))
    first = create(server, "Hi", tools=TOOLS, instructions="Old.", stream=stream)
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "one"}
    server.says("Ah.</think>One.")
    second = create(server, [result], tools=TOOLS, previous_response_id=first["id"], stream=stream)
    assert second["previous_response_id"] == first["id"]
    hi, more = ({"role": "user", "content": text} for text in ("Hi", "More"))

    def prompt(given, **fields):
        create(server, given, tools=TOOLS, **fields)
        return server.last_prompt

    whole = prompt([hi, *first["output"], result, *second["output"], more])
    assert f"<think>Ah.</think>One.{EOS}" in whole
    assert prompt([hi, *references(first), result, *references(second), more]) == whole
    bare = [{"id": item["id"]} for item in second["output"]]
    assert prompt([hi, *first["output"], result, *bare, more]) == whole
    server.sdk.responses.delete(first["id"])  # the second needs nothing of it
    assert prompt("More", previous_response_id=second["id"]) == whole


@pytest.mark.parametrize("stream", [False, True])
def test_get_and_delete(server, stream):
    made = create(server, "Hi", stream=stream, top_logprobs=1, **PLAIN)
    path = f"{ROUTE}/{made['id']}"
    assert (server.http.get(path).json(), made["store"]) == (made, True)
    assert server.sdk.responses.retrieve(made["id"]).output_text == "ok"
    assert server.http.get(path, params={"stream": "true"}).status_code == 400
    deleted = {"id": made["id"], "object": "response", "deleted": True}
    assert server.http.delete(path).json() == deleted
    assert_gone(server.sdk, made)


def assert_gone(sdk, response):
    for use in (sdk.responses.retrieve, sdk.responses.delete):
        with pytest.raises(openai.NotFoundError, match=f"Response with id .*{response['id']}"):
            use(response["id"])
    with pytest.raises(openai.NotFoundError, match="Item with id") as item:
        sdk.responses.create(model="any", input=references(response))
    with pytest.raises(openai.BadRequestError) as previous:
        sdk.responses.create(model="any", input="Hi", previous_response_id=response["id"])
    assert (item.value.param, previous.value.code) == ("input.0", "previous_response_not_found")


def test_store_false_keeps_nothing(server):
    made = create(server, "Hi", store=False)
    assert made["store"] is False
    assert_gone(server.sdk, made)


def test_one_key_cannot_use_the_response_of_another():
    with scripted_server(settings={"keys": Keys(["first", "second"])}) as server:
        server.says("ok")
        owner, other = (server.sdk.with_options(api_key=key) for key in ("first", "second"))
        made = owner.responses.create(model="any", input="Hi").to_dict()
        assert_gone(other, made)
        owner.responses.create(model="any", input="More", previous_response_id=made["id"])
        assert "Hi" in server.last_prompt


def test_an_error_has_the_index_that_was_sent(server):
    made = create(server, "Hi")
    body = {"input": [{"role": "king"}], "previous_response_id": made["id"]}
    assert server.http.post(ROUTE, json=body).json()["error"]["param"].startswith("input.0.")


def test_references_count_towards_the_size_of_a_body(server, monkeypatch):
    monkeypatch.setattr(responses_stored, "MAX_BYTES", 10_000)
    server.says("x" * 1000)
    many = references(create(server, "Hi", **PLAIN)) * 10
    assert server.http.post(ROUTE, json={"input": many}).status_code == 413


def test_a_stream_that_is_left_keeps_the_items_that_it_finished():
    with scripted_server() as server, Pause() as pause:
        server.says("Hm.</think>abc", pause)
        with server.sdk.responses.create(model="any", input="Hi", stream=True) as events:
            path = f"{ROUTE}/{next(events).response.id}"
            done = next(event for event in events if event.type == "response.output_item.done")
        eventually(lambda: server.http.get(path).is_success)
        kept = server.http.get(path).json()
    assert (kept["status"], kept["output"]) == ("cancelled", [done.item.to_dict()])


@pytest.mark.parametrize(
    ("summary", "summary_deltas", "content_deltas"),
    [(None, ["ab"], ["a", "b"]), ("auto", ["a", "b"], ["ab"]), ("none", [], ["a", "b"])],
)
def test_reasoning_is_also_a_summary(server, summary, summary_deltas, content_deltas):
    server.says("ab</think>c")
    events = server.events(ROUTE, {"input": "Hi", "reasoning": {"summary": summary}})

    def deltas(kind):
        return [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]

    assert deltas("reasoning_summary_text") == summary_deltas
    assert deltas("reasoning_text") == content_deltas
    parts = events[-1]["response"]["output"][0]["summary"]
    assert "".join(part["text"] for part in parts) == "".join(summary_deltas)


def test_truncation_drops_the_oldest_turns_and_seldom(server):
    ctx, previous, prompts = server.model.ctx, None, []
    opening = [{"role": "developer", "content": "Rules."}]
    for turn in range(40):
        given = [*opening, {"role": "user", "content": f"Turn {turn}. " + "x" * (ctx // 25)}]
        made = create(server, given, previous_response_id=previous, truncation="auto", **PLAIN)
        previous, opening = made["id"], []
        prompts.append(server.last_prompt)
        assert server.last_prompt.startswith(f"{BOS}Rules.<｜User｜>Turn ")
        assert f"Turn {turn}." in server.last_prompt
        assert made["usage"]["input_tokens"] <= ctx * 7 / 8
    cuts = [at for at in range(1, 40) if not prompts[at].startswith(prompts[at - 1])]
    assert 1 <= len(cuts) <= 6
    assert made["usage"]["input_tokens"] > ctx / 2
    body = {"input": "x" * (ctx // 2), "previous_response_id": previous}
    assert server.http.post(ROUTE, json=body).json()["error"]["code"] == "context_length_exceeded"


def test_truncation_keeps_an_agents_task_and_whole_calls(server):
    items = [{"role": "user", "content": "Task."}]
    for step in range(30):
        items += [
            {"type": "function_call", "call_id": f"c{step}", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{step}", "output": f"{step:x<200}"},
        ]
    create(server, items, truncation="auto", **PLAIN)
    prompt = server.last_prompt
    assert prompt.startswith(f"{BOS}<｜User｜>Task.<｜Assistant｜>")
    assert "<tool_result>29x" in prompt
    assert 1 < prompt.count("invoke name") == prompt.count("<tool_result>") < 30


def test_a_question_that_is_too_long_alone_is_not_truncated(server):
    body = {"input": "x" * server.model.ctx, "truncation": "auto"}
    assert server.http.post(ROUTE, json=body).json()["error"]["code"] == "context_length_exceeded"


def entry(source, size=100):
    return Stored(*(packed(source.randbytes(size).hex()) for _ in range(3)))


@pytest.mark.parametrize("size", [1, long(500)])
def test_ten_thousand_responses_leave_memory_flat(monkeypatch, size):
    budget, source, held = 2**20, random.Random(0), []
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", budget)
    store = ResponseStore()
    entry(source)  # the first one imports modules
    tracemalloc.start()
    try:
        for number in range(1, 10_001):
            store.put(f"key {number % 3}", f"resp_{number:024x}", entry(source, size))
            if number % 2500 == 0:
                gc.collect()  # which empties Python's free lists, whose blocks are traced too
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert budget / 2 < min(held) <= max(held) <= budget * 1.05
    assert store.get("key 1", f"resp_{10_000:024x}")


def test_the_busiest_key_loses_its_least_recently_used(monkeypatch):
    stored = entry(random.Random(0))
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 4 * stored.size)
    store = ResponseStore()
    store.put("quiet", "only", stored)
    for name in "abcde":
        store.put("busy", name, stored)
        assert store.get("busy", "a")
    store.put("busy", "huge", entry(random.Random(0), 10_000))
    assert [name for name in [*"abcde", "huge"] if store.get("busy", name)] == ["a", "d", "e"]
    assert store.get("quiet", "only")
