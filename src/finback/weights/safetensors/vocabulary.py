"""From a `tokenizer.json` to the lists that a GGUF would hold."""

import logging
from collections.abc import Mapping
from typing import Any

from finback.core.config import Vocabulary
from finback.core.errors import ModelFileError

_ORDINARY, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_DEEPSEEK_STEPS = ["Split", "Split", "Split", "ByteLevel"]

_log = logging.getLogger(__name__)


def to_vocabulary(document: Mapping[str, Any], size: int, bos: int, eos: int) -> Vocabulary:
    """Convert a `tokenizer.json` to a `Vocabulary`, padded to `size` tokens.

    `size` is the embedding's, which may have more rows than there are tokens.
    """
    try:
        texts, added, merges = _lists(document)
        steps = (document.get("pre_tokenizer") or {}).get("pretokenizers", [])
        splits_alike = [step["type"] for step in steps] == _DEEPSEEK_STEPS
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelFileError(f"this is not a BPE tokenizer's file ({error!r:.80})") from None
    if stray := [token for token in texts if type(token) is not int or not 0 <= token < size]:
        raise ModelFileError(f"it has the token id {stray[0]!r:.20}, and vocab_size is {size:,}")
    if not splits_alike:
        _log.warning("finback splits text as DeepSeek V4 does, and not as tokenizer.json asks.")
    tokens, types = list[Any](map(texts.get, range(size))), [_ORDINARY] * size
    for token, kind in added.items():
        types[token] = kind
    for token in [token for token, text in enumerate(tokens) if not text]:
        tokens[token], types[token] = f"[PAD{token}]", _UNUSED
    if set(map(type, tokens)) != {str}:
        raise ModelFileError("not all of its tokens are strings")
    return Vocabulary(tuple(tokens), merges, tuple(types), bos, eos)


def _lists(document: Mapping[str, Any]) -> tuple[dict[int, str], dict[int, int], tuple[str, ...]]:
    """The text of each token, the type of each added one, and the merges."""
    model = document["model"]
    if (kind := model.get("type", "BPE")) != "BPE":
        raise ModelFileError(f"model.type is {kind!r:.40}, and finback needs 'BPE'")
    texts, added = dict(zip(model["vocab"].values(), model["vocab"], strict=True)), {}
    for token in document.get("added_tokens", ()):
        texts[token["id"]] = token["content"]
        added[token["id"]] = _CONTROL if token["special"] else _USER_DEFINED
    # Newer files have each merge as a pair.
    merges = [merge if type(merge) is str else " ".join(merge) for merge in model["merges"]]
    return texts, added, tuple(merges)
