"""Counts a request's tokens: roughly before it is validated, and how far on the counting routes."""

from finback.chat.length import TokenLimit
from finback.server.http.admission import Job
from finback.server.http.body import LARGE_BYTES

MAX_COUNTED_TOKENS = 2**20
"""The most tokens that are counted or decoded, if the context is shorter."""

_TEXTS = ("text", "input_text", "output_text")
_CALLS_AND_RESULTS = ("function_call", "function_call_output", "tool_use", "tool_result")


def counting_limit(job: Job, size: int) -> TokenLimit:
    """Return how far to count a request of `size` bytes. A large one must fit the context.

    Clients ask by how much a text is too long, so a smaller body is counted beyond the context.
    """
    if size > LARGE_BYTES:
        return job.limit
    return TokenLimit(max(job.limit.tokens, MAX_COUNTED_TOKENS), job.ctx)


def check_turns(turns: object, limit: TokenLimit) -> None:
    """Refuse a history with more pieces than `limit` has tokens, in any protocol's raw JSON.

    Validating a tiny message takes a hundred times its size. What is malformed counts as nothing.
    """
    if not isinstance(turns, list):
        return
    tokens = 0
    for turn in turns:
        if not isinstance(turn, dict):
            return  # validation stops here too
        tokens += _least_tokens(turn)
        if turn.get("role") in ("user", "assistant") and turn.get("type") in (None, "message"):
            content = turn.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            for part in parts:
                if not isinstance(part, dict):
                    return
                tokens += _least_tokens(part)
        limit.check(tokens)


def _least_tokens(piece: dict[str, object]) -> int:
    kind, text = piece.get("type"), piece.get("text")
    if kind in _CALLS_AND_RESULTS:
        return 3  # for its tags
    if kind not in _TEXTS or not isinstance(text, str) or not text or text.isspace():
        return 0
    # A blank line or a marker follows each text, and only punctuation shares a token with it.
    return 2 if text[-1].isalnum() else 1
