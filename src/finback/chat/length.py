"""Lower bounds on a prompt's tokens, with which one that is far too long is refused cheaply.

Rendering and tokenizing take up to eighty times a text's size in memory. No bound here exceeds the
true count. The one estimate refuses only what seems to be twice too long.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from finback.chat.json_text import punctuation
from finback.core.errors import ContextLengthError, RequestError

MARGIN_TOKENS = 4096
"""How far past the context a prompt is still tokenized, so that a near miss learns its length."""

_BLOCK = 2**16  # characters that are weighed at a time

MIN_SAMPLED_CHARACTERS = 2**19
"""The length from which a prompt's tokens are estimated before they are counted."""

_SLACK = 2  # how many times too long the estimate must be
_SNIPPETS = 512  # the most in a sample
_SNIPPET = 128  # characters
_EDGE_TOKENS = 2  # what cutting a snippet out of its text may add
_MIN_EVIDENCE = 32  # a sample's tokens, as a multiple of those in its densest snippet


class OversizeError(ContextLengthError):
    """A request was found too large for the context before all of it was tokenized."""

    def __init__(self, ctx: int, finding: str) -> None:
        # Coding agents compact their history when they see this first sentence.
        RequestError.__init__(
            self,
            f"This model's maximum context length is {ctx} tokens. {finding} "
            "Shorten it or raise --ctx.",
        )


@dataclass(frozen=True)
class TokenLimit:
    """The number of tokens at which work on a prompt stops, and the context to report then."""

    tokens: int
    ctx: int

    @classmethod
    def of_context(cls, ctx: int) -> "TokenLimit":
        return cls(ctx + MARGIN_TOKENS, ctx)

    def check(self, at_least: int) -> None:
        if at_least > self.tokens:
            raise OversizeError(self.ctx, f"The prompt has at least {at_least}.")

    def check_sample(self, texts: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        """Refuse long texts if snippets from all over them show that they are far too long.

        Counting as far as a context of a million tokens would take seconds.
        """
        length = sum(map(len, texts))
        if length < MIN_SAMPLED_CHARACTERS:
            return
        # With a power of two and a fixed seed, a growing chat keeps its snippets in the memo.
        step = 1 << (length // _SNIPPETS).bit_length()
        jitter = random.Random(0)
        places = (at + jitter.randrange(step) for at in range(0, length, step))
        counts = []
        place, start = next(places), 0
        for text in texts:
            while place < start + len(text):
                snippet = text[place - start : place - start + _SNIPPET]
                counts.append(max(len(encode(snippet)) - _EDGE_TOKENS, 0))
                place = next(places, length)
            start += len(text)
        estimate = sum(counts) * step // _SNIPPET
        if estimate > _SLACK * self.tokens and sum(counts) >= _MIN_EVIDENCE * max(counts):
            raise OversizeError(self.ctx, f"A sample shows that the prompt has about {estimate}.")


class TextFloor:
    """A lower bound on the tokens of any text, from the pairs of bytes in a vocabulary's tokens.

    A byte's token is no longer than the longest one that holds the byte beside either neighbour.
    So the byte is at least that fraction of a token.
    """

    def __init__(self, tokens: Sequence[bytes]) -> None:
        lengths = np.array([len(token) for token in tokens])
        owners = np.repeat(np.arange(len(tokens)), lengths)
        inside = owners[:-1] == owners[1:]
        self._longest = np.ones(2**16, lengths.dtype)
        np.maximum.at(self._longest, _pairs(b"".join(tokens))[inside], lengths[owners[1:][inside]])

    def __call__(self, text: str, enough: int) -> int:
        """Return a bound on the tokens of `text`, reading no further once it exceeds `enough`."""
        total = 0.0
        for start in range(0, len(text), _BLOCK):
            block = text[start : start + _BLOCK].encode(errors="replace")
            longest = self._longest[_pairs(block)]
            total += (1 / np.maximum(longest[:-1], longest[1:])).sum()
            if total > enough + 1:
                break
        return int(total)


def _pairs(text: bytes) -> np.ndarray:
    codes = np.frombuffer(text, np.uint8).astype(np.uint16)
    return codes[:-1] << 8 | codes[1:]


class Tally:
    """A running lower bound on the tokens of a conversation that is yet to be rendered.

    It raises `OversizeError` as soon as the bound passes the limit.
    """

    def __init__(self, limit: TokenLimit | None, longest_token: int) -> None:
        self._limit = limit
        self._longest_token = longest_token
        self._tokens = self._characters = 0

    def add(self, *, tokens: int = 0, characters: int = 0) -> None:
        self._tokens += tokens
        self._characters += characters
        if self._limit is not None:
            # The two counts can describe the same text, so they do not add up.
            self._limit.check(max(self._tokens, self._characters // self._longest_token))

    def add_value(self, value: object) -> None:
        """Count a value that the prompt shows as JSON, where a token starts at each separator."""
        pending = [value]
        while pending and self._limit is not None:
            node = pending.pop()
            if isinstance(node, str):
                self.add(characters=len(node))
            elif isinstance(node, list):
                self.add(tokens=max(len(node) - 1, 0))
                pending += node
            elif isinstance(node, Mapping):
                self.add(tokens=len(node))
                pending += node.values()

    def add_arguments(self, text: str) -> None:
        """Count a call's arguments by their punctuation, since the renderer respells the rest."""
        # Invalid JSON is shown as it is, and there a run of separators shares its tokens.
        marks = punctuation(text.encode(errors="replace").replace(b",,", b"").replace(b"::", b""))
        self.add(tokens=max(marks.count(b",") + marks.count(b":"), marks.count(b"[") // 4))
