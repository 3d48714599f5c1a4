"""V4.1's chat format through each protocol."""

from contextlib import closing

import deepseek_recipe as recipe
import pytest

from finback.cli.main import main
from support.dsml import WEATHER, block, respelled
from support.protocols import PROTOCOLS
from support.serving import scripted_server
from support.vocabularies import as_v41, small_vocabulary

CHAT, RESPONSES, MESSAGES = (protocol.route for protocol in PROTOCOLS)
OSLO = ("get_weather", {"city": "Oslo"})


def says(role, content):
    return {"role": role, "content": content}


HI = says("user", "Hi")


@pytest.fixture(scope="module")
def v41():
    with scripted_server(vocabulary=as_v41(small_vocabulary())) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_forced_call_comes_back_and_the_next_prompt_extends_it(v41, protocol, stream):
    v41.says("Hm.</think>", respelled(block(OSLO), v41.model.tokenizer))
    with closing(protocol(v41)) as client:
        answer = client.ask(tools=[WEATHER], force=True, stream=stream)
        assert (answer.reasoning, answer.calls, answer.end) == ("Hm.", [OSLO], "tool_calls")
        sampled = v41.last.prompt + v41.last.reply[: answer.usage[1]]
        v41.says("</think>Cold.")
        history = answer.history + client.results([(answer.call_ids[0], "-3")])
        assert client.ask(history, tools=[WEATHER], stream=stream).content == "Cold."
    assert v41.last.prompt[: len(sampled)] == sampled


TURNS = [HI, says("system", "Now."), says("assistant", "Yes."), says("system", "Then."), HI]
BLOCKS = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "A.", "B.")]


@pytest.mark.parametrize(
    ("route", "official", "body"),
    [
        (CHAT, recipe.ChatCompletionRequest, {"messages": [says("system", "A.")] * 2 + TURNS}),
        (
            RESPONSES,
            recipe.ResponsesRequest,
            {"instructions": "A.", "input": [says("developer", "B."), *TURNS]},
        ),
        (
            MESSAGES,
            recipe.MessagesRequest,
            {"system": BLOCKS, "messages": TURNS, "thinking": {"type": "disabled"}},
        ),
    ],
)
def test_system_messages_stand_where_deepseeks_library_puts_them(v41, route, official, body):
    body = {"model": "DeepSeek-V4.1-Flash", "max_tokens": 9, **body}
    v41.http.post(route, json=body).raise_for_status()
    conversation = official(body).convert(recipe.ConversionOptions()).conversation
    assert v41.last_prompt == recipe.DeepseekV41Encoding().render_conversation(conversation).prompt
    assert "<｜System｜>Then." in v41.last_prompt


def efforts(effort):
    thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
    return [
        (CHAT, {"messages": [HI], "reasoning_effort": effort}),
        (CHAT, {"messages": [HI], "reasoning": effort}),
        (CHAT, {"messages": [HI], "chat_template_kwargs": {"reasoning_effort": effort}}),
        (RESPONSES, {"input": "Hi", "reasoning": {"effort": effort}}),
        (MESSAGES, {"messages": [HI], **thinking}),
    ]


@pytest.mark.parametrize(("route", "body"), efforts(33))
def test_only_v41_takes_a_number_as_the_effort(v41, server, route, body):
    v41.http.post(route, json=body).raise_for_status()
    assert "<｜System｜>Reasoning Effort: 33 (range" in v41.last_prompt
    refused = server.http.post(route, json=body)
    assert refused.status_code == 400
    assert "Only V4.1 takes a number" in refused.text


@pytest.mark.parametrize(("route", "body"), [*efforts(0), *efforts(101), *efforts("some")])
def test_another_effort_is_refused_with_the_choices(v41, route, body):
    refused = v41.http.post(route, json=body)
    assert refused.status_code == 400
    assert "effort: Input should be 'none', " in refused.text


@pytest.mark.long
def test_a_server_of_v4_does_not_start_with_a_number_as_its_effort(capsys):
    assert main(["serve", "demo", "--port", "0", "--devices", "cpu", "--effort", "33"]) != 0
    assert "Only V4.1 takes a number" in capsys.readouterr().err
