"""Byte-level BPE over the vocabulary in a model's file. It adds no token of its own accord.

A marker is a token such as `<｜User｜>` or `</think>` that no merge produces.
"""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

from llguidance import LLTokenizer, TokenizerWrapper

from finback.chat.formats import CHAT_FORMATS
from finback.chat.length import TextFloor, TokenLimit
from finback.chat.memo import EncodingMemo
from finback.chat.recipe import load_encoder
from finback.core.byte_level import BYTE_OF, spelled_bytes
from finback.core.config import Vocabulary
from finback.core.errors import ModelFileError, RequestError

_SHORT = 4096  # characters that cost less to encode than to bound
_ORDINARY, _MARKER_TYPES = 1, (3, 4)  # GGUF's "normal", and its "control" and "user-defined"

# Applied in this order: runs of digits, of Chinese and Japanese, then words and punctuation.
# The memo relies on where these cut.
_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


class Tokenizer:
    """Encodes text and decodes token ids with a model's vocabulary. It is thread-safe."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.format = CHAT_FORMATS[vocabulary.chat_format]
        self._markers = _markers(vocabulary)
        # BPE would drop such bytes from a prompt silently.
        if missing := BYTE_OF.keys() - set(vocabulary.tokens):
            raise ModelFileError(
                f"The model's vocabulary has no token for {len(missing)} of the 256 bytes."
            )
        self._encode_plain = EncodingMemo(_encoder(vocabulary, {}))

    def encode(self, text: str, *, markers: bool) -> list[int]:
        """Return the token ids of `text`.

        With `markers`, a marker's spelling becomes its id. Without, it is ordinary text.
        """
        return self._encode(text, markers, sys.maxsize)

    def encode_within(
        self, text: str, limit: TokenLimit | None, *, markers: bool, before: int = 0
    ) -> list[int]:
        """Return what `encode` does, or raise an `OversizeError` as early as possible.

        `before` counts the prompt's earlier tokens, which count towards `limit` too.
        """
        if limit is None:
            return self.encode(text, markers=markers)
        room = limit.tokens - before
        if len(text) <= max(room // 4, _SHORT):  # a character has 4 bytes at most
            tokens = self.encode(text, markers=markers)
        else:
            floor = self._marked_floor if markers else self._plain_floor
            limit.check(before + floor(text, room))
            _check_unicode(text)
            limit.check_sample([text], partial(self.encode, markers=markers))
            tokens = self._encode(text, markers, room)
        limit.check(before + len(tokens))
        return tokens

    def _encode(self, text: str, markers: bool, enough: int) -> list[int]:
        _check_unicode(text)
        return self._encode_marked(text, enough) if markers else self._encode_plain(text, enough)

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, with markers spelled out and U+FFFD for invalid UTF-8."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        size = len(self.vocabulary.tokens)
        if not 0 <= token < size:
            raise RequestError(
                f"Token id {token} is not in the vocabulary, which has ids 0 to {size - 1}."
            )
        spelling = self.vocabulary.tokens[token]
        return spelling.encode() if spelling in self._markers else spelled_bytes(spelling)

    def marker_id(self, spelling: str) -> int | None:
        """Return a marker's token id, or None if the vocabulary has no such marker."""
        return self._markers.get(spelling)

    @cached_property
    def token_trie(self) -> LLTokenizer:
        """The vocabulary as llguidance needs it for masks, built on first use.

        No text in a grammar matches a marker.
        """
        return LLTokenizer(TokenizerWrapper(_TrieSource(self, self._markers.values())))

    @cached_property
    def longest_token(self) -> int:
        """A bound on the bytes of one token."""
        plain = max(map(len, self.vocabulary.tokens))  # a letter of a spelling is a byte
        return max(plain, *(len(marker.encode()) for marker in self._markers), 1)

    @cached_property
    def _all_token_bytes(self) -> list[bytes]:
        return [self.token_bytes(token) for token in range(len(self.vocabulary.tokens))]

    @cached_property
    def _plain_floor(self) -> TextFloor:
        markers = set(self._markers.values())
        return TextFloor([raw for at, raw in enumerate(self._all_token_bytes) if at not in markers])

    @cached_property
    def _marked_floor(self) -> TextFloor:
        return TextFloor(self._all_token_bytes)

    @cached_property
    def _encode_marked(self) -> EncodingMemo:
        """The encoder that turns markers' spellings into their ids.

        It is built on first use, because chat never needs it and it is a second copy of the tables.
        """
        return EncodingMemo(_encoder(self.vocabulary, self._markers), markers=self._markers)


class _TrieSource:
    """A tokenizer in the shape that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[int]) -> None:
        vocabulary = tokenizer.vocabulary
        self.bos_token_id = vocabulary.bos
        self.eos_token_id = vocabulary.eos
        self.special_token_ids = list(markers)
        self.tokens = tokenizer._all_token_bytes
        self._encode = tokenizer._encode_plain

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


def _markers(vocabulary: Vocabulary) -> dict[str, int]:
    """Return the id of each marker, by its spelling.

    The types do not suffice, since antirez's files of V4.1 give most markers the ordinary one.
    """
    words = {*BYTE_OF, *(merge.replace(" ", "") for merge in vocabulary.merges)}
    typed = zip(vocabulary.tokens, vocabulary.token_types, strict=True)
    return {
        spelling: token
        for token, (spelling, kind) in enumerate(typed)
        if kind in _MARKER_TYPES or (kind == _ORDINARY and spelling and spelling not in words)
    }


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode: it has a lone surrogate at offset {error.start}."
        ) from None


def _without_panics(encode: Callable[[str], list[int]], text: str) -> list[int]:
    try:
        return encode(text)
    except BaseException as error:
        # Rust's panic is no `Exception`, and its class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise RequestError(f"The tokenizer cannot encode this text: {error}") from None


def _encoder(vocabulary: Vocabulary, markers: Mapping[str, int]) -> Callable[[str], list[int]]:
    """Load a Hugging Face `tokenizer.json` that matches `markers` before it applies merges."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _SPLITS
    ]
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    document = {
        "added_tokens": [{"id": i, "content": text, **flags} for text, i in markers.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {
            "type": "BPE",
            "vocab": {spelling: token for token, spelling in enumerate(vocabulary.tokens)},
            "merges": vocabulary.merges,
        },
    }
    try:
        return partial(_without_panics, load_encoder(json.dumps(document)))
    except (RuntimeError, ValueError) as error:
        raise ModelFileError(f"The model's vocabulary is damaged: {str(error)!r}") from None
