from dataclasses import replace

import deepseek_recipe
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.chat.tokenizer import Tokenizer
from finback.core.errors import ModelFileError, RequestError
from finback.weights.checkpoint import open_checkpoint
from support.vocabularies import MARKERS, byte_tokens, real_tokenizer_json, small_vocabulary

FRAGMENTS = [*MARKERS, "hello", " 12345", "\r\n", "   ", "杭州", "ひらがな", "e\u0301", ".py", "🌧️"]
texts = st.lists(st.text(max_size=8) | st.sampled_from(FRAGMENTS)).map("".join)


@pytest.fixture(scope="module")
def published():
    return deepseek_recipe.Tokenizer.from_str(real_tokenizer_json())


@pytest.fixture(scope="module")
def synthetic(mini_q2):
    return Tokenizer(open_checkpoint(mini_q2).vocabulary)


@given(text=texts)
def test_rebuilt_tokenizer_equals_the_published_one(real, published, text):
    assert real.encode(text, markers=True) == published.encode(text)


@given(text=texts, markers=st.booleans())
def test_round_trip(small, synthetic, text, markers):
    for tokenizer in (small, synthetic):
        assert tokenizer.decode(tokenizer.encode(text, markers=markers)) == text


def test_markers_become_their_ids_only_on_request(small):
    text = "".join(MARKERS)
    assert small.encode(text, markers=True) == list(range(len(MARKERS)))
    assert min(small.encode(text, markers=False)) >= len(MARKERS)


def test_merges_apply_and_nothing_is_added(small):
    assert small.encode("hello", markers=False) == [small.vocabulary.tokens.index("hello")]
    assert small.encode("", markers=False) == []


def test_bytes_that_are_not_utf8_decode_as_replacements(small):
    assert small.decode(byte_tokens(b"a\xffb\xe6\x9d")) == "a\ufffdb\ufffd"


@pytest.mark.parametrize("token", [-1, len(small_vocabulary().tokens)])
def test_an_id_outside_the_vocabulary_is_refused(small, token):
    with pytest.raises(RequestError, match=f"Token id {token} is not in the vocabulary"):
        small.decode([token])


def test_a_lone_surrogate_is_refused(small):
    with pytest.raises(RequestError, match="lone surrogate at offset 1"):
        small.encode("a\udc80", markers=False)


def test_a_damaged_vocabulary_is_refused():
    whole = small_vocabulary()
    with pytest.raises(ModelFileError, match="damaged"):
        Tokenizer(replace(whole, merges=("no such",)))
    without_z = tuple("[PAD]" if token == "z" else token for token in whole.tokens)
    with pytest.raises(ModelFileError, match="no token for 1 of the 256 bytes"):
        Tokenizer(replace(whole, tokens=without_z))
