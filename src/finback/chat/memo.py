"""Remembers how recent text was encoded, since each turn of a chat sends all the earlier ones.

It saves time and changes no token: text is cut only where the pre-tokenizer cuts it anyway.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator

BUDGET_BYTES = 32 * 2**20  # a million tokens of English or code take about a quarter of it
_ENTRY_BYTES = 200  # the dictionary's overhead for each entry

# No pre-token runs from a line break into a word, and none before the break depends on the word.
_CUT = re.compile(r"\n(?=\w)")


class EncodingMemo:
    """A thread-safe LRU cache in front of a tokenizer's `encode`.

    Text is remembered in stretches of `stride` characters or more, so that a long document is
    not encoded again for each question that follows it.
    """

    def __init__(
        self, encode: Callable[[str], list[int]], *, budget: int = BUDGET_BYTES, stride: int = 4096
    ) -> None:
        self._encode = encode
        self._budget = budget
        self._stride = stride
        # Each text's tokens, and the bytes that its entry takes.
        self._entries: OrderedDict[str, tuple[array[int], int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __call__(self, text: str) -> list[int]:
        tokens: list[int] = []
        for stretch in self._stretches(text):
            tokens += self._lookup(stretch) or self._encode_and_store(stretch)
        return tokens

    def _stretches(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            cut = _CUT.search(text, start + self._stride)
            end = cut.end() if cut else len(text)
            yield text[start:end]
            start = end

    def _lookup(self, text: str) -> "array[int] | None":
        with self._lock:
            if text not in self._entries:
                return None
            self._entries.move_to_end(text)
            return self._entries[text][0]

    def _encode_and_store(self, text: str) -> "array[int]":
        tokens = array("i", self._encode(text))  # the slow part, so outside the lock
        size = sys.getsizeof(text) + sys.getsizeof(tokens) + _ENTRY_BYTES
        with self._lock:
            if size <= self._budget and text not in self._entries:
                self._entries[text] = (tokens, size)
                self._bytes += size
                while self._bytes > self._budget:
                    _, (_, freed) = self._entries.popitem(last=False)
                    self._bytes -= freed
        return tokens
