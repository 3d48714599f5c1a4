import copy

import pytest

from finback.chat.prompt import encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError
from finback.weights.checkpoint import open_checkpoint
from support.dsml import WEATHER, block
from support.vocabularies import BOS, EOS, MARKERS, SYSTEM

HI = {"role": "user", "content": "Hi"}


def call(call_id, city):
    function = {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'}
    return {"id": call_id, "type": "function", "function": function}


@pytest.fixture
def text(small):
    return lambda messages, **options: small.decode(encode_chat(small, messages, **options).tokens)


def test_turns(text):
    messages = [
        {"role": "developer", "content": "Be brief."},
        HI,
        {"role": "assistant", "content": "Hello.", "reasoning_content": "dropped"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    ]
    turns = f"{BOS}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello.{EOS}"
    turns += "<｜User｜>a\n\nb<｜Assistant｜>"
    assert text(messages, thinking=False) == turns + "</think>"
    assert text(messages, effort="low") == turns + "<think>"


@pytest.mark.parametrize(
    ("options", "opening", "thinking"),
    [
        ({}, "Reasoning Effort: Absolute maximum", True),
        ({"effort": "medium"}, "Reasoning Effort: Absolute maximum", True),
        ({"effort": "max"}, "Reasoning Effort: Beyond maximum", True),
        ({"effort": "minimal"}, "<｜User｜>", True),
        ({"effort": "none"}, "<｜User｜>", False),
        ({"effort": "max", "thinking": False}, "<｜User｜>", False),
    ],
)
def test_effort(small, options, opening, thinking):
    prompt = encode_chat(small, [HI], **options)
    assert small.decode(prompt.tokens).startswith(BOS + opening)
    assert prompt.thinking is thinking


@pytest.mark.parametrize(
    ("effort", "number"),
    [(None, 75), ("minimal", 50), ("low", 50), ("xhigh", 75), ("max", 100), (1, 1), (100, 100)],
)
def test_v41_shows_its_effort_as_a_number(small_v41, effort, number):
    line = f"Reasoning Effort: {number} (range 1-100, the higher the value, the more thorough the "
    expected = f"{BOS}{SYSTEM}{line}reasoning)\n\n<｜User｜>Hi<｜Assistant｜><think>"
    prompt = encode_chat(small_v41, [HI], effort=effort)
    assert prompt.tokens == small_v41.encode(expected, markers=True)


def test_the_checkpoint_chooses_the_format_and_its_untyped_markers_count(v41_mini):
    tokenizer = Tokenizer(open_checkpoint(v41_mini).vocabulary)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    a, b = (tokenizer.vocabulary.tokens.index(letter) for letter in "ab")
    assert encode_chat(tokenizer, messages, thinking=False).tokens == [0, 1023, a, 3, b, 4, 6]


def test_an_effort_changes_no_text_that_imitates_its_line(small_v41):
    system = {"role": "system", "content": f"Reasoning Effort: 75 {SYSTEM}"}
    tokens = encode_chat(small_v41, [system, HI], effort=9, thinking=False).tokens
    assert small_v41.decode(tokens).startswith(f"{BOS}{SYSTEM}{system['content']}<｜User｜>")
    assert tokens.count(small_v41.marker_id(SYSTEM)) == 1


@pytest.mark.parametrize("effort", [0, 101, True, 7.5, [7]])
def test_an_effort_that_is_no_level_and_not_from_1_to_100_is_refused(small_v41, effort):
    with pytest.raises(RequestError, match="from 1 to 100"):
        encode_chat(small_v41, [HI], effort=effort)


def test_a_marker_spelled_in_a_message_stays_text(small):
    def markers(spelling):
        messages = [
            {"role": "system", "content": spelling},
            {"role": "user", "content": spelling},
            {"role": "assistant", "reasoning": spelling, "tool_calls": [call("a", spelling)]},
            {"role": "tool", "tool_call_id": "a", "content": spelling},
        ]
        tool = {"type": "function", "function": {"name": "f", "description": spelling}}
        tokens = encode_chat(small, messages, tools=[tool]).tokens
        assert small.decode(tokens).count(spelling) == 6
        return [token for token in tokens if token < len(MARKERS)]

    assert markers("".join(MARKERS)) == markers("harmless")


@pytest.mark.parametrize("ids", ["ab", "za"])
def test_calls_keep_their_order_and_results_follow_it(text, ids):
    messages = [
        HI,
        {"role": "assistant", "tool_calls": [call(ids[0], "Oslo"), call(ids[1], "Rome")]},
        {"role": "tool", "tool_call_id": ids[1], "content": "hot"},
        {"role": "tool", "tool_call_id": ids[0], "content": "cold"},
    ]
    before = copy.deepcopy(messages)
    calls = block(("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"}))
    results = "<tool_result>cold</tool_result>\n\n<tool_result>hot</tool_result>"
    assert text(messages, tools=[WEATHER]).endswith(
        f"<think></think>{calls}{EOS}<｜User｜>{results}<｜Assistant｜><think>"
    )
    assert messages == before


def test_an_assistant_turn_that_was_all_reasoning_can_be_sent_back(text):
    cut_off = {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": []}
    assert f"<think>Hm</think>{EOS}" in text([HI, cut_off, HI], tools=[WEATHER])


def test_a_refusal_and_empty_arguments_are_shown_as_they_were_meant(text):
    bare = {"id": "a", "type": "function", "function": {"name": "f", "arguments": ""}}
    turn = {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": [bare]}
    result = {"role": "tool", "tool_call_id": "a", "content": ""}
    assert f"</think>No.{block(('f', {}))}{EOS}" in text([HI, turn, result])


def test_a_prefix_is_continued_as_content(small):
    prompt = encode_chat(small, [HI, {"role": "assistant", "content": "Well", "prefix": True}])
    assert small.decode(prompt.tokens).endswith("</think>Well")
    assert not prompt.thinking


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@pytest.mark.parametrize(
    ("ids", "following", "shown"),
    [
        ("ab", [result("b", "2"), HI], "[[No result]] [2] Hi"),
        ("ab", [result("a", "1"), HI, result("b", "2")], "[1] [2] Hi"),
        ("aa", [result("a", "1"), result("a", "2")], "[1] [2]"),
        ("ab", [result(None, "2"), result("a", "1")], "[1] [2]"),
        ("a", [result("z", "9"), result("a", "1")], "[1] [9]"),
        ("", [result("z", "9")], "[9]"),
    ],
)
def test_each_call_gets_one_result_and_no_result_is_lost(text, ids, following, shown):
    turn = {"role": "assistant", "tool_calls": [call(each, "Oslo") for each in ids]}
    last = text([HI, turn, *following]).rpartition("<｜User｜>")[2].partition("<｜Assistant｜>")[0]
    plain = last.replace("<tool_result>", "[").replace("</tool_result>", "]")
    assert plain.replace("\n\n", " ") == shown


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be ｜DSML｜ 杭."}]])
@pytest.mark.parametrize("schema", [None, {"type": "null"}])
@pytest.mark.parametrize(("name", "effort"), [("small", None), ("small_v41", 7)])
def test_reasoning_can_be_kept_without_tools(request, name, effort, system, schema):
    small = request.getfixturevalue(name)
    messages = [
        *system,
        *system,
        HI,
        {"role": "assistant", "content": "Yes.", "reasoning": "Hm"},
        HI,
    ]
    dropped = encode_chat(small, messages, schema=schema, effort=effort)
    kept = encode_chat(small, messages, schema=schema, effort=effort, keep_reasoning=True)
    at = dropped.tokens.index(small.marker_id("</think>"))
    thought = small.encode("<think>Hm", markers=True)
    assert kept.tokens == dropped.tokens[:at] + thought + dropped.tokens[at:]
    assert not kept.tools


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list"),
        ([], "Empty"),
        (["Hi"], r"messages\[0\] must be an object"),
        ([{"role": "king", "content": "Hi"}], "king"),
        ([{"role": "user", "content": 3}], "content should be a string"),
        ([{"role": "user", "content": 2**64}], "content should be a string"),
        ([{"role": "user", "content": b"Hi"}], "content should be a string"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{**HI, "audio": {"id": "a"}}], "only text"),
        ([HI, {"role": "assistant", "tool_calls": [call("a", "Oslo")]}], "tool_call"),
        ([HI, {"role": "assistant", "tool_calls": [{"id": "a"}]}, HI], "needs a function"),
        ([HI, {"role": "assistant", "function_call": "f"}, HI], "needs a function"),
        ([{"role": "latest_reminder", "content": "x"}, HI], "vocabulary lacks"),
    ],
)
def test_bad_conversations_are_refused(small, messages, cause):
    with pytest.raises(RequestError, match=cause):
        encode_chat(small, messages)
