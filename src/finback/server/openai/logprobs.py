"""Log-probabilities in the shapes of Chat Completions and of Completions."""

from collections.abc import Sequence
from typing import Any

from finback.chat.tokenizer import Tokenizer
from finback.core.sampling import Token

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprob(tokenizer: Tokenizer, token: Token) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        raw = tokenizer.token_bytes(token_id)
        return {"token": _name(raw), "logprob": _finite(logprob), "bytes": list(raw)}

    alternatives = [entry(*alternative) for alternative in token.alternatives]
    return {**entry(token.id, token.logprob), "top_logprobs": alternatives}


def completion_logprobs(
    tokenizer: Tokenizer, tokens: Sequence[Token], offsets: Sequence[int]
) -> dict[str, Any]:
    """Return the `logprobs` of a Completions choice.

    Each table of alternatives also holds the chosen token, as OpenAI's does.
    """
    return {
        "tokens": [_name(tokenizer.token_bytes(token.id)) for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [
            {
                _name(tokenizer.token_bytes(token_id)): _finite(logprob)
                for token_id, logprob in (*token.alternatives, (token.id, token.logprob))
            }
            if token.logprob is not None  # a prompt's first token has none
            else None
            for token in tokens
        ],
        "text_offset": list(offsets),
    }


def _name(raw: bytes) -> str:
    """Return a token's text, or OpenAI's escapes of its bytes if it is not whole characters.

    The escapes keep such tokens' names distinct.
    """
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _FLOOR)
