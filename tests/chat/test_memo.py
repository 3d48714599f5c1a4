import random
from unittest import mock

import deepseek_recipe
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.chat import tokenizer
from finback.chat.memo import MAX_STRETCH, EncodingMemo
from finback.core.errors import RequestError
from support.vocabularies import real_tokenizer_json

# Whatever the pre-tokenizer treats apart, on both sides of line breaks.
FRAGMENTS = [
    *"я。'Z\x00・\u30a0\u3000\xa0\n\n\n\r \t.#_a1²杭ーé\u0301\x1c\x85\u2028\u200b🌧",
    "\n\n",
    "the",
    "123",
    "</think>",
]
PARAGRAPHS = [f"Paragraph {number}{'.' * 1000}\n" for number in range(10)]


@pytest.fixture(scope="module")
def encode():
    return deepseek_recipe.Tokenizer.from_str(real_tokenizer_json()).encode


class Spy:
    def __init__(self):
        self.seen = []

    def __call__(self, text):
        self.seen.append(text)
        return list(text.encode())


@settings(max_examples=300)
@given(text=st.lists(st.sampled_from(FRAGMENTS), min_size=20).map("".join))
def test_cutting_at_every_chance_changes_no_token(encode, text):
    memo = EncodingMemo(encode, markers=["</think>"])
    with mock.patch("finback.chat.memo.MIN_STRETCH", 1):
        assert memo(text) == memo(text) == encode(text)


def test_only_the_changed_end_of_a_document_is_encoded_again(monkeypatch):
    monkeypatch.setattr("finback.chat.memo.MIN_STRETCH", 500)
    memo = EncodingMemo(spy := Spy())
    document = "".join(PARAGRAPHS)
    memo(f"{document}Why?").clear()  # the list is the caller's own
    assert memo(f"{document}How?") == list(f"{document}How?".encode())
    assert spy.seen == [*PARAGRAPHS, "Why?", "How?"]


@pytest.mark.parametrize("unit", ["word ", "слово ", "a,b", "12-", "杭州。", "aGk9"])
def test_one_long_line_is_encoded_only_as_far_as_is_wanted(unit, monkeypatch):
    monkeypatch.setattr("finback.chat.memo.MIN_STRETCH", 100)
    memo = EncodingMemo(spy := Spy())
    assert 500 < len(memo(unit * 100_000, enough=500)) < 1000
    assert max(map(len, spy.seen)) < 110


def test_the_least_recently_used_text_is_forgotten(monkeypatch):
    monkeypatch.setattr("finback.chat.memo.BUDGET_BYTES", 12_000)  # room for two paragraphs
    memo = EncodingMemo(spy := Spy())
    a, b, c, *_ = PARAGRAPHS
    too_long = a * 3
    for text in (a, b, a, c, too_long, a, c, b):
        memo(text)
    assert spy.seen == [a, b, c, too_long, b]


def test_a_lone_surrogate_is_located_in_the_whole_text(small):
    text = "".join(PARAGRAPHS)
    with pytest.raises(RequestError, match=f"offset {len(text)}"):
        small.encode(f"{text}\udc80", markers=False)


@pytest.mark.parametrize(
    "units",
    [" ", "\n", " \t\n", "-", "A", "ACGT", "0123456789", "杭州市的ー", "яблок", "🌧é", ["</think>"]],
    ids=ascii,
)
def test_a_run_with_no_cut_is_encoded_in_snippets_to_the_same_tokens(encode, units):
    text = "Look: " + "".join(random.Random(0).choices(units, k=70_001))[:70_001] + " there"
    lengths = []

    def measured(stretch):
        lengths.append(len(stretch))
        return encode(stretch)

    assert EncodingMemo(measured, markers=["</think>"])(text) == encode(text)
    assert max(lengths) <= MAX_STRETCH


def test_a_run_is_encoded_only_as_far_as_is_wanted():
    memo = EncodingMemo(spy := Spy())
    memo("".join(random.Random(0).choices("abc", k=10 * MAX_STRETCH)), enough=500)
    assert sum(map(len, spy.seen)) < 2 * MAX_STRETCH


def test_millions_of_spaces_are_encoded(real):
    text = " " * 2**21
    assert real.decode(real.encode(text, markers=False)) == text


def test_a_panic_of_the_encoder_is_a_request_error(small, monkeypatch):
    def panic(text):
        raise type("PanicException", (BaseException,), {})("too deep")

    monkeypatch.setattr(tokenizer, "load_encoder", lambda document: panic)
    with pytest.raises(RequestError, match="cannot encode this text: too deep"):
        tokenizer.Tokenizer(small.vocabulary).encode("a", markers=False)
