"""The prefix cache as clients see it: what a turn reuses, and what usage and the log say."""

import logging
import re
from contextlib import closing

import pytest

import finback
from finback.core.batch import PAGE_TOKENS
from support.dsml import WEATHER, block
from support.marks import long
from support.protocols import PROTOCOLS, Messages
from support.serving import Clients, scripted_server, server_thread
from support.waiting import eventually

EDIT_COST = 2048  # the most tokens before an edit that are read again
GREEDY = {"temperature": 0, "limit": 200}


def user(text):
    return {"role": "user", "content": text}


def words(topic, count):
    return " ".join(f"{topic}{number}" for number in range(count))


@pytest.fixture(scope="module")
def demo():
    model = finback.load("demo", ctx=2048)
    with server_thread(model) as url, closing(Clients(url)) as server:
        server.model = model
        yield server


@pytest.fixture
def cached():
    """A scripted server with a prefix cache, and about one token for each character."""
    with scripted_server(ctx=16384, cache=True) as server:
        yield server


@pytest.mark.long
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tool_loop_and_a_retry_read_only_what_is_new(demo, protocol):
    def ask(history, known, **options):
        before = demo.model.stats().prefilled_tokens
        answer = client.ask(history, tools=[WEATHER], **GREEDY, **options)
        assert answer.cached >= known - PAGE_TOKENS
        assert demo.model.stats().prefilled_tokens - before == answer.usage[0] - answer.cached
        return answer

    city = {"Chat": "Oslo", "Responses": "Paris", "Messages": "Tokyo"}[protocol.__name__]
    with closing(protocol(demo)) as client:
        call = ask(f"What's the weather in {city}?", 0, stream=True)
        assert call.calls == [("get_weather", {"city": city})]
        assert call.usage[0] > 2 * PAGE_TOKENS
        history = [*call.history, *client.results([(call.call_ids[0], "foggy, 8°C")])]
        report = ask(history, sum(call.usage))
        assert report.content == f"It is foggy and 8 degrees in {city}."
        assert ask(history, report.usage[0], stream=True) == report
        more = ask([*report.history, user("What is 2 plus 2?")], sum(report.usage), stream=True)
        assert more.content == "2 plus 2 equals 4."


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, long(True)])
def test_a_long_reply_is_not_read_again(cached, protocol, stream):
    """The reply is several pages long, so that reusing the prompt alone would not do."""
    call = ("get_weather", {"city": words("é", 80), "days": [1, 2.5, {"b": None, "a": "\n"}]})
    cached.says(f"{words('think', 60)}\n</think>{words('say', 60)} " + block(call, call))
    with closing(protocol(cached)) as client:
        first = client.ask(tools=[WEATHER], stream=stream)
        results = client.results([(each, "done") for each in first.call_ids])
        second = client.ask([*first.history, *results], tools=[WEATHER], stream=stream, limit=1)
    assert first.cached == 0
    assert sum(first.usage) - PAGE_TOKENS <= second.cached == cached.last.cached
    assert second.usage[0] == len(cached.last.prompt)


def test_deleting_the_end_of_an_earlier_turn_keeps_what_came_before(cached):
    document = words("word", 900)
    rest = [{"role": "assistant", "content": "Read."}, user(words("more", 400))]
    cached.says("ok")
    cached.chat([user(document), *rest], reasoning_effort="none")
    cached.chat([user(document[:-200]), *rest], reasoning_effort="none")
    edit = cached.last.prompt.index(cached.model.tokenizer.marker_id("<｜Assistant｜>"))
    assert 2 * EDIT_COST < edit - EDIT_COST <= cached.last.cached <= edit


def test_claude_codes_billing_line_costs_nothing(cached):
    def system(stamp):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"
        return [{"type": "text", "text": text} for text in (line, words("rule", 100))]

    with closing(Messages(cached)) as client:
        client.ask(system=system("1f2e3"))
        again = client.ask(system=system("a9b8c"))
    assert again.cached >= again.usage[0] - PAGE_TOKENS > 0


@pytest.mark.parametrize("stream", [False, True])
def test_choices_count_their_prompt_as_cached_only_if_none_read_it(cached, stream):
    def cached_tokens(route, **body):
        body |= {"n": 3, "max_tokens": 1, "stream_options": {"include_usage": True}}
        last = (
            cached.events(route, body)[-2] if stream else cached.http.post(route, json=body).json()
        )
        return last["usage"]["prompt_tokens_details"]["cached_tokens"]

    one, two, three = ([token] * (2 * PAGE_TOKENS + 10) for token in (20, 21, 22))
    assert cached_tokens("/v1/completions", prompt=[one, two]) == 0
    assert cached_tokens("/v1/completions", prompt=[one, three, two]) == 4 * PAGE_TOKENS
    chat = {"messages": [user("a" * (2 * PAGE_TOKENS + 10))], "reasoning_effort": "none"}
    assert cached_tokens("/v1/chat/completions", **chat) == 0
    assert cached_tokens("/v1/chat/completions", **chat) == 2 * PAGE_TOKENS


def test_the_log_says_where_and_why_but_quotes_nothing(cached, caplog):
    def logged(history):
        caplog.clear()
        answer = client.ask(history, tools=[WEATHER])
        (line,) = eventually(lambda: caplog.messages)
        assert f"{answer.usage[0]} tokens in ({answer.cached} cached)" in line
        assert "secret" not in line
        return answer, line

    caplog.set_level(logging.INFO, "finback")
    arguments = {"city": words("secret", 40), "days": 1}
    cached.says("Hm.</think>" + block(("get_weather", arguments)))
    with closing(Messages(cached)) as client:
        first, _ = logged("secret")
        sampled = cached.last.prompt + cached.last.reply
        assert "left" not in logged("secret")[1]
        first.history[-1]["content"][-1].input = dict(reversed(arguments.items()))
        _, line = logged([*first.history, *client.results([(first.call_ids[0], "secret")])])
    position, explanation = re.search(r"left the cached prompt at token (\d+) (.*)", line).groups()
    assert explanation == "in the calls of assistant turn 1 (likely cause: call re-serialised)"
    prompt, position = cached.last.prompt, int(position)
    assert prompt[:position] == sampled[:position]
    assert prompt[position] != sampled[position]
    assert cached.last.cached >= first.usage[0] - PAGE_TOKENS
