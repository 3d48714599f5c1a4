"""Remembers how recent text was encoded, since each turn of a chat sends all the earlier ones.

It saves time and changes no token: text is cut only where the pre-tokenizer cuts it anyway.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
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
_SEARCH = 2**16  # characters in one search for a cut, which holds the GIL
_HUGE = 2**18  # characters without a cut, which take tens of megabytes to encode


class EncodingMemo:
    """A thread-safe LRU cache in front of a tokenizer's `encode`.

    Text is remembered in stretches of `stride` characters or more, so that a long document is
    not encoded again for each question that follows it. No cut falls inside one of `markers`.
    """

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        *,
        markers: Iterable[str] = (),
        budget: int = BUDGET_BYTES,
        stride: int = 4096,
    ) -> None:
        self._encode = encode
        self._joined = {marker[at : at + 2] for marker in markers for at in range(len(marker) - 1)}
        self._budget = budget
        self._stride = stride
        # Each text's tokens, and the bytes that its entry takes.
        self._entries: OrderedDict[str, tuple[array[int], int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._one_huge_stretch = threading.Lock()

    def __call__(self, text: str, enough: int = sys.maxsize) -> list[int]:
        """Return the tokens of `text`, or only its first ones once they are more than `enough`."""
        tokens: list[int] = []
        start = 0
        while start < len(text) and len(tokens) <= enough:
            end = next(self._cuts(text, start + max(self._stride, 1)), len(text))
            stretch = text[start:end]
            tokens += self._lookup(stretch) or self._encode_and_store(stretch)
            start = end
        return tokens

    def _cuts(self, text: str, start: int) -> Iterator[int]:
        """Yield places from `start` on at which `text` may be cut, the best first.

        A line's start is the best, since the stretches after an edit are likely to meet it again.
        """
        if start >= len(text):
            return
        lines = _LINE_CUT.finditer(text, start, start + 3 * self._stride)
        windows = range(start, len(text), _SEARCH)
        others = (_ANY_CUT.finditer(text, at, at + _SEARCH + 1) for at in windows)
        for match in chain(lines, chain.from_iterable(others)):
            if text[match.start() - 1 : match.start() + 1] not in self._joined:
                yield match.start()

    def _lookup(self, text: str) -> "array[int] | None":
        with self._lock:
            if text not in self._entries:
                return None
            self._entries.move_to_end(text)
            return self._entries[text][0]

    def _encode_and_store(self, text: str) -> "array[int]":
        with self._one_huge_stretch if len(text) > _HUGE else nullcontext():
            tokens = array("i", self._encode(text))  # the slow part, so outside the entries' lock
        size = sys.getsizeof(text) + sys.getsizeof(tokens) + _ENTRY_BYTES
        with self._lock:
            if size <= self._budget and text not in self._entries:
                self._entries[text] = (tokens, size)
                self._bytes += size
                while self._bytes > self._budget:
                    _, (_, freed) = self._entries.popitem(last=False)
                    self._bytes -= freed
        return tokens
