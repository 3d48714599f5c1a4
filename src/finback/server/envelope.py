"""What surrounds the one choice in both of OpenAI's completion protocols: ids and usage."""

import secrets
import time
from typing import Any


class Envelope:
    def __init__(self, id_prefix: str, model: str, prompt_tokens: int) -> None:
        # Counted by the reader, since the engine may run a few tokens past a stop string.
        self.completion_tokens = 0
        self._prompt_tokens = prompt_tokens
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def wrap(self, kind: str, choice: dict[str, Any] | None, *, usage: bool) -> dict[str, Any]:
        choices = [] if choice is None else [{"index": 0, **choice}]
        document: dict[str, Any] = {**self._head, "object": kind, "choices": choices}
        if usage:
            document["usage"] = {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self._prompt_tokens + self.completion_tokens,
            }
        return document
