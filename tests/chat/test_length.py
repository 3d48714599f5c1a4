"""The cheap bounds on a prompt's length never refuse one that fits."""

import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.chat.json_text import without_lone_surrogates
from finback.chat.length import TextFloor, TokenLimit
from finback.chat.memo import EncodingMemo
from finback.chat.prompt import encode_chat
from finback.core.errors import ContextLengthError

HI = {"role": "user", "content": "Hi"}
UNITS = [*" .-=\n\ta1,:[é杭🌧", "[]", "{},", " the", "\r\n", "<｜begin▁of▁sentence｜>"]


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"}]


def test_the_floor_is_at_most_the_true_count(real):
    floor = TextFloor([real.token_bytes(token) for token in range(len(real.vocabulary.tokens))])

    @settings(max_examples=100, derandomize=True, deadline=None)
    @given(st.lists(st.tuples(st.sampled_from(UNITS), st.integers(1, 300))), st.booleans())
    def check(runs, markers):
        text = "".join(unit * count for unit, count in runs)
        assert floor(text, 10**9) <= len(real.encode(text, markers=markers))

    check()
    assert floor("word " * 10_000, 10**9) > 1000


@pytest.mark.parametrize(
    "messages",
    [
        *([{"role": "user", "content": unit * 9000}] for unit in UNITS),
        *(called("{" + unit * 9000) for unit in (",", ":", "[", "[],", '"",', "a,")),
        called(json.dumps({"a": [[[[[]]]]] * 3000})),
        called('{"a":' + " " * 10**6 + "1}"),
        called({"a": [[], {}, "", 0] * 2000}),
        [HI, {"role": "assistant", "content": "", "reasoning_content": "dropped " * 10**5}, HI],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "A" * 10**6}]}, HI],
        [{"role": "user", "content": ""}] * 5000,
    ],
    ids=lambda messages: ascii(messages[-1]["content"] if len(messages) == 1 else "")[:8],
)
def test_a_limit_is_exact(real, messages):
    tokens = encode_chat(real, messages).tokens
    assert encode_chat(real, messages, limit=TokenLimit(len(tokens), 9)).tokens == tokens
    with pytest.raises(ContextLengthError, match=f"is 9 tokens.*at least {len(tokens)}"):
        encode_chat(real, messages, limit=TokenLimit(len(tokens) - 1, 9))


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "\ud7ff", "a", '"'])))
def test_only_lone_surrogates_are_replaced(parts):
    text = "".join(parts)
    expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    assert json.loads(without_lone_surrogates(json.dumps(text).encode())) == expected


@pytest.mark.parametrize("turns", [1, 100])
def test_a_prompt_that_is_far_too_long_is_refused_from_a_sample(real, monkeypatch, turns):
    letters = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=2**20 // turns))
    messages = [{"role": "user", "content": letters}, {"role": "assistant"}] * turns
    encoded = []
    original = EncodingMemo._of
    monkeypatch.setattr(
        EncodingMemo, "_of", lambda memo, text: encoded.append(text) or original(memo, text)
    )
    with pytest.raises(ContextLengthError, match="A sample shows"):
        encode_chat(real, [*messages, HI], limit=TokenLimit(200_000, 9))
    assert sum(map(len, encoded)) <= 2**16


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(random.Random(0).randbytes(100_000) + bytes(400_000)).decode(),
        "function(a,b){return a.c?b[0]:!1};" * 16_000,
        ("🌧" * 200 + " " * 16_184) * 64,
    ],
    ids=["base64", "minified", "uneven"],
)
def test_a_long_blob_that_just_fits_is_kept(real, text):
    messages = [{"role": "user", "content": text}]
    tokens = encode_chat(real, messages).tokens
    assert text in real.decode(tokens)
    assert encode_chat(real, messages, limit=TokenLimit(len(tokens), 9)).tokens == tokens
