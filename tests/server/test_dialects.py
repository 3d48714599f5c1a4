"""What clients of other servers send, and the server's own defaults for what they leave out."""

import re
from contextlib import closing

import pytest

import finback
from finback.server.settings import Defaults
from support.dsml import WEATHER
from support.scripted import scripted_model
from support.serving import Clients, Scripted, scripted_server, server_thread
from support.vocabularies import BOS, byte_tokens, real_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
}
NO_THINKING = {CHAT: {"reasoning_effort": "none"}, RESPONSES: {"reasoning": {"effort": "none"}}}

routes = pytest.mark.parametrize("route", BODIES)


def post(server, route, **fields):
    return server.http.post(route, json={**BODIES[route], **fields})


def text(server, route, **fields):
    answer = post(server, route, **NO_THINKING.get(route, {}), **fields).raise_for_status().json()
    if route == RESPONSES:
        return answer["output"][0]["content"][0]["text"]
    if route == MESSAGES:
        return answer["content"][0]["text"]
    (choice,) = answer["choices"]
    return choice["text"] if route == TEXT else choice["message"]["content"]


@pytest.mark.parametrize(
    ("path", "route"),
    [
        *((route.removeprefix("/v1"), route) for route in BODIES),
        ("/beta/completions", TEXT),
        ("/beta/chat/completions", CHAT),
        ("/anthropic/v1/messages", MESSAGES),
    ],
)
def test_the_paths_under_deepseeks_base_urls(server, path, route):
    for body in (BODIES[route], {}):  # an error has the protocol's shape too
        ours, theirs = (server.http.post(each, json=body) for each in (route, path))
        assert (theirs.status_code, theirs.json().keys()) == (ours.status_code, ours.json().keys())


def test_the_other_paths_need_the_key():
    with scripted_server(api_key="sesame") as server:
        assert server.http.get("/models").status_code == 401
        sdk = server.sdk.with_options(base_url=server.url)
        assert [card.id for card in sdk.models.list()] == ["scripted"]


def test_a_suffix_is_filled_in_between_the_markers():
    model, stage = scripted_model(real_tokenizer().vocabulary)
    with server_thread(model) as url, closing(Scripted(url, model, stage, None)) as server:
        server.says("a + b")
        assert text(server, TEXT, prompt="return ", suffix=" # <｜fim▁hole｜>") == "a + b"
        assert server.last_prompt == (
            f"{BOS}<｜fim▁begin｜>return <｜fim▁hole｜> # <｜fim▁hole｜><｜fim▁end｜>"
        )
        assert server.last.prompt.count(model.tokenizer.marker_id("<｜fim▁hole｜>")) == 1


@routes
@pytest.mark.parametrize("name", ["repetition_penalty", "repeat_penalty"])
def test_a_repetition_penalty_reaches_the_sampler(server, route, name):
    text(server, route, **{name: 1.25})
    assert server.last.logits_edit.repetition_penalty == 1.25


@routes
def test_stops(server, route):
    server.says("a.b.c")
    assert text(server, route, stop_token_ids=byte_tokens(b"b")) == "a."
    assert text(server, route, stop=".", min_tokens=1) == "a"
    assert text(server, route, stop=".", min_tokens=2) == "a.b"


@routes
def test_a_salt_keeps_cached_prompts_apart(route):
    long = [{"role": "user", "content": "x" * 600}]
    body = {"messages": long, "input": long, "prompt": "x" * 600 if route == TEXT else None}
    with scripted_server(cache=True) as server:
        hits = []
        for salt in ("a", "b", None, "a", ""):
            post(server, route, **body, cache_salt=salt).raise_for_status()
            hits.append(server.last.cached > 0)
    assert hits == [False, False, False, True, True]


@pytest.fixture(scope="module")
def demo():
    model = finback.load("demo", ctx=256, backend="reference", roundings=False)
    with server_thread(model) as url, closing(Clients(url)) as clients:
        yield clients


@routes
def test_a_real_model_keeps_to_a_pattern(demo, route):
    pattern, options = r"^\d{2}/[a-c]$", ["(a+)", "b.\n\\", "é |"]
    for fields in ({"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}):
        assert re.fullmatch(pattern, text(demo, route, **fields, seed=1))
    for fields in ({"guided_choice": options}, {"structured_outputs": {"choice": options}}):
        assert text(demo, route, **fields, seed=1) in options


def test_every_character_of_a_choice_is_literal(demo):
    choice = "".join(map(chr, [9, 10, *range(32, 48), *range(58, 65), *range(91, 97)])) + "{2}|~"
    assert text(demo, TEXT, guided_choice=[choice], max_tokens=99) == choice


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (TEXT, {"suffix": "z", "echo": True}, "suffix cannot go with echo"),
        (TEXT, {"guided_regex": "("}, "Cannot enforce the regular expression"),
        (TEXT, {"guided_regex": "(a{1000}){1000}"}, "repetitions"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "either"),
        (TEXT, {"guided_choice": []}, "guided_choice"),
        (TEXT, {"guided_choice": ["a" * 9000] * 2}, "16384 characters"),
        (CHAT, {"guided_regex": "a", "tools": [WEATHER]}, "with tools"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        (CHAT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        (CHAT, {"stop_token_ids": [99999]}, "99999"),
        (MESSAGES, {"cache_salt": "s" * 1025}, "cache_salt"),
    ],
)
def test_refusals(server, route, fields, cause):
    response = post(server, route, **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@routes
def test_sampling_defaults_yield_to_the_request(route):
    defaults = Defaults(temperature=0.5, top_p=0.75, min_p=0.25, max_tokens=3)
    with scripted_server(settings={"defaults": defaults}) as server:

        def used(**fields):
            answer, sampling = text(server, route, **fields), server.last.sampling
            return answer, sampling.temperature, sampling.top_p, sampling.min_p

        server.says("abcde")
        assert used(temperature=None) == ("abc", 0.5, 0.75, 0.25)
        assert used(temperature=1, top_p=1, min_p=0, max_tokens=-1) == ("abcde", 1, 1, 0)
        assert post(server, MESSAGES).json()["stop_reason"] == "max_tokens"


ON = {"thinking": {"type": "enabled"}}


@pytest.mark.parametrize(
    ("defaults", "route", "fields", "expected"),
    [
        ({"thinking": False}, CHAT, {}, "none"),
        ({"thinking": False}, RESPONSES, {}, "none"),
        ({"thinking": False}, CHAT, {"reasoning_effort": "low"}, "low"),
        ({"thinking": False, "effort": "max"}, CHAT, {}, "none"),
        ({"thinking": False, "effort": "max"}, CHAT, ON, "max"),
        ({"effort": "low"}, RESPONSES, {}, "low"),
        ({"effort": "none"}, CHAT, {}, "none"),
        ({"effort": "none"}, CHAT, ON, "high"),
        ({"effort": "max"}, MESSAGES, {}, "none"),
        ({"effort": "max"}, MESSAGES, ON, "max"),
        ({"thinking": True}, MESSAGES, {}, "high"),
    ],
)
def test_thinking_defaults_yield_to_the_request(server, defaults, route, fields, expected):
    post(server, CHAT, reasoning_effort=expected)
    with scripted_server(settings={"defaults": Defaults(**defaults)}) as other:
        post(other, route, **fields)
        assert other.last_prompt == server.last_prompt
        counter = "/v1/messages/count_tokens" if route == MESSAGES else "/tokenize"
        counted = other.http.post(counter, json={"messages": HI, **fields}).json()
        assert counted.get("count", counted.get("input_tokens")) == len(other.last.prompt)


@pytest.mark.parametrize("route", [CHAT, TEXT])
@pytest.mark.parametrize("usage", [False, True])
def test_timings_come_with_a_whole_reply_and_the_last_chunk(server, route, usage):
    whole = post(server, route, n=2).json()["timings"]
    body = {**BODIES[route], "n": 2, "stream_options": {"include_usage": usage}}
    *chunks, last, _ = server.events(route, body)
    assert last["timings"]["predicted_n"] == whole["predicted_n"] > 0
    assert not any("timings" in chunk for chunk in chunks)
