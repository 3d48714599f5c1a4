"""The prompt with which the model fills in the middle (FIM) of a text."""

from collections.abc import Sequence

from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError

_MARKERS = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")


def infill_prompt(tokenizer: Tokenizer, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
    """Return the prompt after which the model writes what goes between `prefix` and `suffix`."""
    begin, hole, end = (_marker(tokenizer, spelling) for spelling in _MARKERS)
    return [tokenizer.vocabulary.bos, begin, *prefix, hole, *suffix, end]


def _marker(tokenizer: Tokenizer, spelling: str) -> int:
    token = tokenizer.marker_id(spelling)
    if token is None:
        raise RequestError(
            f"A suffix needs the marker {spelling}, which the model's vocabulary lacks."
        )
    return token
