"""Remembers how recent text was encoded, since each turn of a chat sends all the earlier ones.

Text is cut where the pre-tokenizer cuts it anyway, which changes no token. A long run with no such
place is encoded in overlapping snippets, which are joined where they agree.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

BUDGET_BYTES = 32 * 2**20  # a million tokens of English or code take about a quarter of it
_ENTRY_BYTES = 200  # the dictionary's overhead for each entry

# No pre-token runs from a line break into a word, and none before the break depends on the word.
_LINE_CUT = re.compile(r"(?<=\n)(?=\w)")
# Nor does one run into a space, out of an ASCII word or number, or out of Chinese or Japanese.
_ANY_CUT = re.compile(
    r"(?<=\n)(?=\w)|(?<=\S)(?= )|(?<=[A-Za-z])(?=[\x00-@\[-`{-\x7f])|(?<=[0-9])(?=[\x00-/:-\x7f])"
    r"|(?<=[\u4e00-\u9fa5\u3040-\u30ff])(?=[^\u4e00-\u9fa5\u3040-\u30ff])"
)

MIN_STRETCH = 4096
MAX_STRETCH = 2**15
"""The most characters that are encoded at once. The encoder takes a hundred times their size."""

_OVERLAP = 1024  # characters at a snippet's end, whose tokens may depend on what follows
_SEAMS = 256  # places at which to try to join two snippets, which is more than a token's length


def last_cut(text: str) -> int:
    """The last place where cutting plain text changes no token, whatever follows it, or 0."""
    cuts = _ANY_CUT.finditer(text, max(len(text) - MAX_STRETCH, 0))
    return max((match.start() for match in cuts), default=0)


class EncodingMemo:
    """A thread-safe LRU cache in front of a tokenizer's `encode`.

    Text is remembered in stretches of `MIN_STRETCH` characters or more, so that a long document
    is not encoded again for each question that follows it. No cut falls inside one of `markers`.
    """

    def __init__(self, encode: Callable[[str], list[int]], *, markers: Iterable[str] = ()) -> None:
        self._encode = encode
        self._joined = {marker[at : at + 2] for marker in markers for at in range(len(marker) - 1)}
        # Each text's tokens, and the bytes that its entry takes.
        self._entries: OrderedDict[str, tuple[array[int], int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __call__(self, text: str, enough: int = sys.maxsize) -> list[int]:
        """Return the tokens of `text`, or only its first ones once they are more than `enough`."""
        tokens: list[int] = []
        start = 0
        in_run = False
        while start < len(text) and len(tokens) <= enough:
            stop = start + MAX_STRETCH
            # A run of one character repeats its snippet, which need not be searched again.
            if in_run and self._lookup(text[start:stop]):
                end = None
            else:
                end = next(self._cuts(text, start + MIN_STRETCH, stop), None)
            in_run = end is None and stop < len(text)
            stretch = text[start : end or stop]
            found, length = self._settled(stretch) if in_run else (self._of(stretch), len(stretch))
            tokens += found
            start += length
        return tokens

    def _settled(self, snippet: str) -> "tuple[array[int], int]":
        """Return a snippet's tokens short of its end, and the characters that they cover.

        The next snippet starts at a place from which the encoder repeats this one's last tokens.
        """
        tokens = self._of(snippet)
        latest = len(snippet) - _OVERLAP
        for seam in range(latest, latest - _SEAMS, -1):
            tail = self._of(snippet[seam:])
            if tokens[-len(tail) :] == tail:
                return tokens[: -len(tail)], seam
        return tokens, len(snippet)

    def _cuts(self, text: str, start: int, stop: int) -> Iterator[int]:
        """Yield places from `start` to `stop` at which `text` may be cut, the best first.

        A line's start is the best, since the stretches after an edit are likely to meet it again.
        """
        if start >= len(text):
            return
        lines = _LINE_CUT.finditer(text, start, min(start + 3 * MIN_STRETCH, stop))
        for match in chain(lines, _ANY_CUT.finditer(text, start, stop)):
            if text[match.start() - 1 : match.start() + 1] not in self._joined:
                yield match.start()

    def _of(self, stretch: str) -> "array[int]":
        return self._lookup(stretch) or self._encode_and_store(stretch)

    def _lookup(self, text: str) -> "array[int] | None":
        with self._lock:
            if text not in self._entries:
                return None
            self._entries.move_to_end(text)
            return self._entries[text][0]

    def _encode_and_store(self, text: str) -> "array[int]":
        tokens = array("i", self._encode(text))  # the slow part, so outside the entries' lock
        size = sys.getsizeof(text) + sys.getsizeof(tokens) + _ENTRY_BYTES
        with self._lock:
            if size <= BUDGET_BYTES and text not in self._entries:
                self._entries[text] = (tokens, size)
                self._bytes += size
                while self._bytes > BUDGET_BYTES:
                    _, (_, freed) = self._entries.popitem(last=False)
                    self._bytes -= freed
        return tokens
