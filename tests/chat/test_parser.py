import json
import re

import deepseek_recipe as recipe
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.chat.parser import ReplyParser
from finback.chat.prompt import Prompt, encode_chat
from finback.chat.reply import CallArguments, Reply
from support.dsml import WEATHER, block, invoke
from support.vocabularies import EOS, MARKERS, byte_tokens, real_tokenizer_json

OSLO = ("get_weather", {"city": "Oslo"})
OPEN, CLOSE = "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"


def parse(tokenizer, reply, *, thinking=False, tools=True, cut_off=False, **options):
    tokens = tokenizer.encode(reply, markers=True) if isinstance(reply, str) else reply
    parser = ReplyParser(tokenizer, Prompt([], thinking, tools), **options)
    deltas = [delta for token in tokens for delta in parser.push(token)]
    return Reply.join(deltas + parser.finish(cut_off=cut_off)), parser.finish_reason


def summary(reply):
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls


def bytewise(text):
    """The finest cut: every marker as its id, and everything else one byte at a time."""
    tokens = []
    for part in re.split(f"({'|'.join(MARKERS)})", text):
        tokens += [MARKERS.index(part)] if part in MARKERS else byte_tokens(part.encode())
    return tokens


prose = st.lists(st.sampled_from([*'ab \n<>/"\\杭🌧', "\n\n", "</", "hello"]), max_size=12).map(
    "".join
)
names = st.text("ab_>城", min_size=1, max_size=4)
values = st.recursive(
    prose | st.none() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=3,
)
calls = st.lists(st.tuples(names, st.dictionaries(names, values, max_size=3)), max_size=2)


def written(reasoning, content, calls):
    return f"{reasoning}</think>{content}{block(*calls) if calls else ''}"


@given(reasoning=prose, content=prose, calls=calls)
def test_a_reply_parses_back_however_it_is_tokenized(small, real, reasoning, content, calls):
    text = written(reasoning, content, calls)
    for tokenizer, tokens in ((small, bytewise(text)), (real, text)):
        reply, end = parse(tokenizer, tokens, thinking=True)
        assert summary(reply) == (reasoning, content, calls)
        assert end == ("tool_calls" if calls else "stop")


def test_a_reply_cut_at_any_byte_is_a_prefix_and_never_a_runnable_half(small):
    arguments = {"text": 'a"\n杭<', "rows": [1, {"b": None}]}
    tokens = bytewise(written("想 hm", "Ok 🌧", [("write", arguments), OSLO]))
    whole, _ = parse(small, tokens, thinking=True)
    for cut in range(len(tokens)):
        reply, end = parse(small, tokens[:cut], thinking=True, cut_off=True)
        assert end == "length"
        assert whole.reasoning.startswith(reply.reasoning.rstrip("\ufffd"))
        assert (whole.content + "\n\n" + OPEN).startswith(reply.content.rstrip("\ufffd"))
        for call, complete in zip(reply.tool_calls, whole.tool_calls, strict=False):
            assert complete.arguments.startswith(call.arguments.rstrip("\ufffd"))
            if call.arguments != complete.arguments:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(call.arguments)


TAGS = [
    OPEN,
    CLOSE,
    *invoke(*OSLO).replace("Oslo", "\n").split("\n"),
    "<｜DSML｜",
    "<",
    "\n",
    "é",
    "1",
]
debris = st.lists(st.sampled_from([*TAGS, *MARKERS]), max_size=14).map("".join)


@settings(max_examples=400)
@given(
    text=debris, thinking=st.booleans(), cut_off=st.booleans(), stop=st.sampled_from([None, "1\n"])
)
def test_broken_markup_parses_alike_however_it_is_tokenized(
    small, real, text, thinking, cut_off, stop
):
    def outcome(tokenizer, tokens):
        reply, end = parse(tokenizer, tokens, thinking=thinking, cut_off=cut_off, stop=stop)
        json.dumps(reply.message(), ensure_ascii=False).encode()  # no stand-in for a marker leaks
        return reply.reasoning, reply.content, [c.arguments for c in reply.tool_calls], end

    assert outcome(small, bytewise(text)) == outcome(real, text)


@given(data=st.data(), tools=st.booleans())
def test_noise_without_structure_comes_out_whole(small, data, tools):
    any_token = st.integers(0, len(small.vocabulary.tokens) - 1)
    awkward = st.sampled_from([*range(len(MARKERS)), *byte_tokens(b"</\n\xe6")])
    structure = {small.marker_id(marker) for marker in ("<think>", "</think>")}
    structure |= {small.marker_id("｜DSML｜")} if tools else set()
    tokens = [token for token in data.draw(st.lists(any_token | awkward)) if token not in structure]
    assert parse(small, tokens, tools=tools)[0].content == small.decode(tokens)


def test_agrees_with_deepseeks_parser(real):
    nested = {"path": 'a "b"\n\\', "edits": [{"old": "é", "all": True}], "n": 2.5}
    text = written("Hm.\nSo", "我查一下。", [OSLO, ("edit", nested), ("now", {})])
    body = {"model": "DeepSeek-V4-Pro", "messages": [{"role": "user", "content": ""}]}
    request = recipe.ChatCompletionRequest({**body, "tools": [WEATHER]})
    request = request.convert(recipe.ConversionOptions())
    processor = recipe.StreamProcessor(
        recipe.ChatCompletionRequest.chunk_generator(request, "", ""),
        request.parsing_options,
        recipe.Tokenizer.from_str(real_tokenizer_json()),
    )
    response = recipe.ChatCompletionResponse("", "", 0, 0, 0)
    tokens = recipe.InferenceChunk.tokens(real.encode(text, markers=True))
    for chunk in processor.push(recipe.InferenceChunk.ready()) + processor.push(tokens):
        response.accumulate(chunk)
    for chunk in processor.finish():
        response.accumulate(chunk)
    theirs = json.loads(response.to_json())["choices"][0]["message"]

    ours = parse(real, text, thinking=True)[0].message()
    assert (ours["reasoning_content"], ours["content"]) == (
        theirs["reasoning_content"],
        "我查一下。",
    )
    assert [c["function"] for c in ours["tool_calls"]] == [
        c["function"] for c in theirs["tool_calls"]
    ]


def test_a_reply_sent_back_renders_as_it_was_written(small):
    question = [{"role": "user", "content": "Weather?"}]
    text = written(
        "Look it up.", "One moment.", [OSLO, ("get_weather", {"city": "Rome", "days": 2})]
    )
    reply, _ = parse(small, text, thinking=True)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls]
    first = encode_chat(small, question, tools=[WEATHER]).tokens
    second = encode_chat(small, [*question, reply.message(), *results], tools=[WEATHER]).tokens
    assert small.decode(second).startswith(small.decode(first) + text + EOS)


def test_markers_count_only_as_ids(small):
    text = written("a", "b", [OSLO])
    reply, end = parse(small, small.encode(text, markers=False), thinking=True)
    assert (summary(reply), end) == ((text, "", []), "stop")


def test_calls_are_text_when_no_tool_was_offered(small):
    assert summary(parse(small, block(OSLO), tools=False)[0]) == ("", block(OSLO), [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hm" + block(OSLO), ("Hm", "", [OSLO])),
        ("Hm" + block(OSLO) + "</think>Done", ("Hm", "Done", [OSLO])),
        ("</think>Ok\n\n" + invoke(*OSLO), ("", "Ok", [OSLO])),
        ("</think>" + block(OSLO).removesuffix(CLOSE), ("", "", [OSLO])),
        ("</think>" + block(OSLO, OSLO).replace("</｜DSML｜invoke>", ""), ("", "", [OSLO, OSLO])),
        ("</think>" + invoke(*OSLO).removesuffix("</｜DSML｜invoke>"), ("", "", [OSLO])),
        ("</think>" + block(OSLO).replace(' string="true"', ""), ("", "", [OSLO])),
        ("</think>" + block(OSLO).replace('"true"', '"false"'), ("", "", [OSLO])),
        ("</think>" + block(OSLO) + "\n", ("", "", [OSLO])),
        ("</think>" + block(OSLO) + " Done", ("", " Done", [OSLO])),
    ],
)
def test_calls_with_slips_are_recovered(small, text, expected):
    reply, end = parse(small, text, thinking=True)
    assert (summary(reply), end) == (expected, "tool_calls")


def test_markup_inside_an_argument_is_part_of_it(small):
    write = ("write", {"text": f"</think>{OPEN}<｜User｜></｜DSML｜invoke>."})
    assert summary(parse(small, block(write), thinking=True)[0]) == ("", "", [write])


def test_numbers_keep_their_spelling_and_nan_is_not_json(small):
    text = block(("f", {"a": 1, "b": 2})).replace(">1<", ">1.10e400<").replace(">2<", ">NaN<")
    assert parse(small, text)[0].tool_calls[0].arguments == '{"a": 1.10e400, "b": "NaN"}'


def test_a_call_with_a_broken_argument_is_left_unclosed(small):
    reply, _ = parse(small, block(("rm", {"path": "a", "dry": True})).replace('"dry"', "dry"))
    assert reply.tool_calls[0].arguments == '{"path": "a"'
    assert reply.content == ""


def test_string_arguments_stream_before_they_end(small):
    parser = ReplyParser(small, Prompt([], thinking=False, tools=True))
    for token in bytewise(block(OSLO).partition("slo")[0]):
        deltas = parser.push(token)
    assert deltas == [CallArguments(0, "O")]


def test_stop_strings_apply_to_content_only(small):
    reply, end = parse(small, written("Oslo", "In Os", [OSLO]), thinking=True, stop="Oslo")
    assert (summary(reply), end) == (("Oslo", "In Os", [OSLO]), "tool_calls")
    text = written("", "In Oslo it", [OSLO])
    reply, end = parse(small, text, thinking=True, stop="Oslo", cut_off=True)
    assert (summary(reply), end) == (("", "In ", []), "stop")


def test_one_call_ends_the_reply_at_the_first(small):
    reply, end = parse(small, block(OSLO, ("other", {})), one_call=True, cut_off=True)
    assert (summary(reply), end) == (("", "", [OSLO]), "tool_calls")
