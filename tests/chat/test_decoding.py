import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.chat.decoding import StopStrings, TextDecoder
from finback.core.errors import RequestError
from support.vocabularies import byte_tokens, small_vocabulary

letters = "ab\n杭"


def cut_at_stop(text, stops):
    """The slow definition: the shortest prefix that ends in a stop string, less that string."""
    for end in range(len(text) + 1):
        if matched := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(matched)], True
    return text, False


@given(
    pieces=st.lists(st.text(letters, max_size=5)),
    stops=st.lists(st.text(letters, min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_do_not_depend_on_the_cuts(pieces, stops):
    watcher = StopStrings(stops)
    text = "".join(map(watcher.push, pieces)) + watcher.flush()
    assert (text, watcher.stopped) == cut_at_stop("".join(pieces), stops)


@given(tokens=st.lists(st.integers(0, len(small_vocabulary().tokens) - 1)))
def test_any_tokens_stream_to_their_decoding(small, tokens):
    decoder = TextDecoder(small)
    assert "".join(map(decoder.push, tokens)) + decoder.finish() == small.decode(tokens)


def test_text_is_held_no_longer_than_it_must_be(small):
    decoder = TextDecoder(small, "END")
    pieces = [decoder.push(token) for token in byte_tokens("aéENxEND".encode())]
    assert pieces == ["a", "", "é", "", "", "ENx", "", "", ""]
    assert decoder.stopped


@pytest.mark.parametrize("stop", ["", ["a", ""], [3]])
def test_a_stop_string_must_be_text(stop):
    with pytest.raises(RequestError, match="stop"):
        StopStrings(stop)
