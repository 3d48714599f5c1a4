"""Incremental detokenization: sampled tokens as text that is never taken back.

So half of a character is held back, as is whatever may start a stop string.
"""

import codecs
from collections.abc import Iterable

from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError

Stop = str | Iterable[str] | None


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopStrings:
    """A filter that passes text on until a stop string is complete, and drops the rest.

    Text that may be the start of a stop string is held back until that is decided. The text of the
    first `min_tokens` tokens, as `count_token` counts them, is not searched.
    """

    def __init__(self, stop: Stop, min_tokens: int = 0) -> None:
        self._strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(string, str) and string for string in self._strings):
            raise RequestError("Each entry of stop must be a string that is not empty.")
        self._longest = max(map(len, self._strings), default=0)
        self._held = ""
        self._min_tokens = min_tokens
        self._tokens = 0
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def count_token(self) -> None:
        """Count a sampled token, before its text is pushed."""
        self._tokens += 1

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        if 0 < self._tokens <= self._min_tokens:
            return text
        text, self._held = self._held + text, ""
        # The match that ends first wins, so the result does not depend on where tokens are cut.
        matches = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start]
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TextDecoder:
    """The incremental detokenizer of a plain completion, which also applies stop strings.

    Push each token until `stopped`, then call `finish`.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Stop = None, *, min_tokens: int = 0) -> None:
        self._tokenizer = tokenizer
        self._utf8 = utf8_decoder()
        self._stop = StopStrings(stop, min_tokens)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been seen."""
        return self._stop.stopped

    def push(self, token: int) -> str:
        self._stop.count_token()
        return self._stop.push(self._utf8.decode(self._tokenizer.token_bytes(token)))

    def finish(self) -> str:
        """Return the text that was held back."""
        return self._stop.push(self._utf8.decode(b"", final=True)) + self._stop.flush()
