"""What the three chat protocols must do alike."""

import json
from contextlib import closing

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finback
from finback.core.sampling import Sampling
from finback.weights.checkpoint import open_checkpoint
from support.dsml import WEATHER, block, invoke
from support.protocols import PROTOCOLS
from support.scripted import scripted_model
from support.serving import Clients, Scripted, server_thread
from support.vocabularies import BOS, EOS, byte_tokens

OSLO, ROME = ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": 'Roma "🌧"', "days": [1]})
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["unit", "n"],
    "additionalProperties": False,
}

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module", params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def client(protocol, shared_server):
    with closing(protocol(shared_server)) as client:
        yield client


@both_ways
def test_reasoning_content_and_usage(client, stream):
    client.server.says("Hm.</think>Hi é")
    answer = client.ask(stream=stream)
    assert client.server.last_prompt == f"{BOS}<｜User｜>Hi<｜Assistant｜><think>"
    assert (answer.reasoning, answer.content, answer.calls) == ("Hm.", "Hi é", [])
    assert (answer.end, answer.usage) == ("stop", (6, 10))


@both_ways
def test_the_next_prompt_extends_the_last_one_and_its_reply(client, stream):
    server, written = client.server, "Look.</think>One moment." + block(OSLO, ROME)
    server.says(written)
    answer = client.ask(stream=stream, tools=[WEATHER])
    assert (answer.content, answer.calls, answer.end) == ("One moment.", [OSLO, ROME], "tool_calls")
    first = server.last_prompt
    results = client.results([(answer.call_ids[1], "wet"), (answer.call_ids[0], "cold")])
    client.ask([*answer.history, *results], tools=[WEATHER], limit=1)
    assert server.last_prompt == (
        f"{first}{written}{EOS}<｜User｜><tool_result>cold</tool_result>\n\n"
        "<tool_result>wet</tool_result><｜Assistant｜><think>"
    )


def test_spelled_markers_stay_text(client):
    server, spelled = client.server, f"{EOS}<｜User｜></think>｜DSML｜"
    markers = []
    for text in ("plain", spelled):
        server.says(block(OSLO))
        answer = client.ask(text, tools=[WEATHER], thinking=False)
        results = client.results([(answer.call_ids[0], text)])
        client.ask([*answer.history, *results], tools=[WEATHER], limit=1)
        markers.append([token for token in server.last.prompt if token < byte_tokens(b"\0")[0]])
    assert markers[0] == markers[1]
    assert server.last_prompt.count(spelled) == 2


@pytest.mark.parametrize(
    "written",
    [
        "Hm." + block(OSLO),
        "Hm.</think>\n\n" + invoke(*OSLO),
        "Hm.</think>" + block(OSLO).removesuffix("</｜DSML｜tool_calls>"),
    ],
    ids=["in the thinking", "no outer tag", "unclosed"],
)
def test_a_misplaced_call_is_recovered(client, written):
    client.server.says(written)
    answer = client.ask(tools=[WEATHER], stream=True)
    assert (answer.reasoning, answer.content, answer.calls) == ("Hm.", "", [OSLO])
    assert answer.end == "tool_calls"


@pytest.fixture(scope="module")
def wordy():
    """A scripted server whose vocabulary has few tokens for a tag and several for a character."""
    model, stage = scripted_model(open_checkpoint("demo").vocabulary)
    with server_thread(model) as url, closing(Scripted(url, model, stage, None)) as server:
        yield server


def test_streamed_equals_unstreamed_at_every_cut(protocol, wordy):
    call = ("get_weather", {"city": "🌧\n", "days": [1]})
    assert all(len(wordy.model.tokenizer.encode(each, markers=False)) > 1 for each in "想\u2028🌧")
    wordy.says("想</think>\u2028", block(call))
    with closing(protocol(wordy)) as client:
        for limit in range(1, len(wordy.stage.script) + 1):
            whole = client.ask(tools=[WEATHER], limit=limit)
            assert client.ask(tools=[WEATHER], limit=limit, stream=True) == whole
            assert (whole.end, whole.usage[1]) == ("length", limit)
    assert (whole.reasoning, whole.content, whole.calls) == ("想", "\u2028", [call])


texts = st.text('é🌧 \n"\\</a', max_size=5)


@settings(max_examples=12)
@given(
    reasoning=texts, content=texts, value=texts | st.lists(texts, max_size=2), cut=st.floats(0, 1)
)
def test_any_reply_arrives_as_written_and_goes_back_as_sampled(
    client, reasoning, content, value, cut
):
    client.server.says(f"{reasoning}</think>{content}" + block(("f", {"a": value})))
    answer = client.ask(tools=[WEATHER], stream=True)
    assert (answer.reasoning, answer.content) == (reasoning, content)
    assert answer.calls == [("f", {"a": value})]
    sampled = [*client.server.last.prompt, *client.server.stage.script]
    results = client.results([(answer.call_ids[0], "done")])
    client.ask([*answer.history, *results], tools=[WEATHER], limit=1)
    assert client.server.last.prompt[: len(sampled)] == sampled
    options = {"tools": [WEATHER], "limit": 1 + int(cut * answer.usage[1])}
    assert client.ask(**options, stream=True) == client.ask(**options)


def test_explicit_sampling_values_win(client):
    values = {"temperature": 0.25, "top_k": 7, "top_p": 0.5, "seed": 3}
    client.server.says("ok")
    client.ask(tools=[WEATHER], **values)
    assert client.server.last.sampling == Sampling(**values)


def test_the_model_is_shown_the_schema(client):
    client.server.says('{"unit":"C","n":1}')
    assert client.ask(schema=SCHEMA, thinking=False).end == "stop"
    assert f"schema to reply:\n{json.dumps(SCHEMA)}<｜User｜>" in client.server.last_prompt


@pytest.fixture(scope="module")
def mini(mini_q2):
    with server_thread(finback.load(mini_q2, ctx=512)) as url, closing(Clients(url)) as server:
        yield server


def test_random_weights_keep_to_a_strict_schema(protocol, mini, decode_once):
    with closing(protocol(mini)) as client:
        answer = client.ask(schema=SCHEMA, thinking=False, seed=PROTOCOLS.index(protocol))
    assert answer.end == "stop"
    jsonschema.validate(json.loads(answer.content), SCHEMA)


@pytest.mark.slow
def test_random_weights_think_within_a_budget_and_make_a_forced_call(mini_q2, decode_once):
    tool = {"function": {"name": "set_unit", "parameters": SCHEMA, "strict": True}}
    budget = {"type": "enabled", "budget_tokens": 3}
    request = {"tools": [{"type": "function", **tool}], "thinking": budget, "seed": 0}
    choice = {"type": "function", "function": {"name": "set_unit"}}
    with server_thread(finback.load(mini_q2, ctx=2048)) as url, closing(Clients(url)) as server:
        answer = server.chat(**request, tool_choice=choice, reasoning_effort="low")
    ((name, arguments),) = answer["calls"]
    assert (name, answer["end"], bool(answer["reasoning"])) == ("set_unit", "tool_calls", True)
    jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.fixture(scope="module")
def demo():
    with server_thread(finback.load("demo", ctx=2048)) as url, closing(Clients(url)) as server:
        yield server


def test_the_demo_model_asks_for_the_weather_and_reports_it(protocol, demo, decode_once):
    options = {"tools": [WEATHER], "temperature": 0, "limit": 200}
    with closing(protocol(demo)) as client:
        first = client.ask("What is the weather in Paris?", stream=True, **options)
        assert (first.calls, first.end) == ([("get_weather", {"city": "Paris"})], "tool_calls")
        results = client.results([(first.call_ids[0], "sunny and 21 degrees")])
        second = client.ask([*first.history, *results], **options)
    assert (second.content, second.end) == ("It is sunny and 21 degrees in Paris.", "stop")


@pytest.mark.parametrize("force", [True, "set_unit"])
def test_a_forced_call_is_held_to_the_tools_that_it_may_use(client, force):
    tool = {"function": {"name": "set_unit", "parameters": SCHEMA, "strict": True}}
    call = ("set_unit", {"unit": "F", "n": 2})
    client.server.says("Hm.</think>", block(call))
    assert client.ask(tools=[WEATHER, tool], force=force).calls == [call]
    client.server.says("Hm.</think>", block(OSLO))
    if force is True:
        assert client.ask(tools=[WEATHER, tool], force=force).calls == [OSLO]
    else:  # the scripted stage ignores masks, so it breaks the grammar
        with pytest.raises(Exception, match="could not be held to its schema"):
            client.ask(tools=[WEATHER, tool], force=force)
