"""Sampled tokens as text, piece by piece. What has been given out is never taken back.

So the pieces hold no half of a character, and nothing that may turn out to start a stop string.
"""

import codecs
from collections.abc import Iterable

from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError

Stop = str | Iterable[str] | None


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopStrings:
    """Passes text on until a stop string is complete, and nothing from that string's start."""

    def __init__(self, stop: Stop) -> None:
        self._strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(string, str) and string for string in self._strings):
            raise RequestError("Each entry of stop must be a string that is not empty.")
        self._held = ""
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        # The match that ends first wins, so the result does not depend on where tokens are cut.
        matches = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start]
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TextDecoder:
    """For a plain completion. Push each token until `stopped`, then call `finish`."""

    def __init__(self, tokenizer: Tokenizer, stop: Stop = None) -> None:
        self._tokenizer = tokenizer
        self._utf8 = utf8_decoder()
        self._stop = StopStrings(stop)

    @property
    def stopped(self) -> bool:
        """A stop string has been seen."""
        return self._stop.stopped

    def push(self, token: int) -> str:
        return self._stop.push(self._utf8.decode(self._tokenizer.token_bytes(token)))

    def finish(self) -> str:
        """Whatever was held back."""
        return self._stop.push(self._utf8.decode(b"", final=True)) + self._stop.flush()
