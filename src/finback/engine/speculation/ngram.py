"""The n-gram drafter, also known as prompt lookup."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

NGRAM_TOKENS = 3
INDEXED_AT_ONCE = 4096  # this spreads a long prompt's indexing over its answer's first tokens
MAX_PYTHON_POSITIONS = 16  # Python indexes so few positions sooner than numpy starts


class NgramDrafter:
    """Drafts what followed an earlier occurrence of the sequence's last three tokens.

    `tokens` is the sequence's own list, which grows.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._mask = (1 << (2 * len(tokens) + 2**15).bit_length()) - 1
        # By an n-gram's hash: the position after its latest occurrence, or 0.
        self._latest = np.zeros(self._mask + 1, np.int32)
        self._indexed = NGRAM_TOKENS  # positions before this are in the table
        self._distance = 0  # how far back the text that is being copied lies

    def draft(self, count: int) -> Sequence[int]:
        """Return `count` drafts, or none if the last n-gram has no earlier match."""
        tokens, end = self._tokens, len(self._tokens)
        self._index(min(end, self._indexed + INDEXED_AT_ONCE))
        # It stays with one source while that holds: the latest match is often a shorter one.
        if not self._repeats(end - self._distance):
            if end <= NGRAM_TOKENS:
                return ()
            source = int(self._latest[self._hash(*tokens[-NGRAM_TOKENS:])])
            if not self._repeats(source):
                return ()
            self._distance = end - source
        source = end - self._distance
        return list(islice(cycle(tokens[source : source + count]), count))

    def _repeats(self, source: int) -> bool:
        """Whether the n-gram that ends at `source` equals the sequence's last."""
        tokens = self._tokens
        return (
            NGRAM_TOKENS <= source < len(tokens)
            and tokens[source - NGRAM_TOKENS : source] == tokens[-NGRAM_TOKENS:]
        )

    def _index(self, stop: int) -> None:
        """Add the n-grams that end before `stop` to the hash table."""
        start, tokens = self._indexed, self._tokens
        if stop - start > MAX_PYTHON_POSITIONS:
            part = np.array(tokens[start - NGRAM_TOKENS : stop - 1], np.int64)
            self._latest[self._hash(part[:-2], part[1:-1], part[2:])] = np.arange(start, stop)
        else:
            for position in range(start, stop):
                self._latest[self._hash(*tokens[position - NGRAM_TOKENS : position])] = position
        self._indexed = max(start, stop)

    def _hash(self, first: Any, second: Any, third: Any) -> Any:
        """Hash an n-gram of three integers, or many n-grams given as three arrays."""
        mixed = first * 0x9E3779B97F + second * 0xC2B2AE3D27 + third * 0x85EBCA77C3
        return (mixed >> 12) & self._mask
