"""`"truncation": "auto"`: drops the oldest turns of a conversation that outgrows the context."""

from bisect import bisect_left
from collections.abc import Sequence

from finback.chat.length import TokenLimit
from finback.core.errors import ContextLengthError
from finback.server.http.admission import Ticket
from finback.server.openai.responses_input import Item, role_of
from finback.server.openai.responses_request import ResponsesRequest

_ANSWER_SHARE = 1 / 8
"""The most of the context that is kept free for the answer."""

_KEPT_SHARE = 3 / 4
"""How much of the context a truncated prompt may fill. Each cut costs a whole prefill, so it
leaves room for several more turns."""


def kept_items(ticket: Ticket, request: ResponsesRequest) -> Sequence[int]:
    """Return the indices of the input items that the model is shown.

    If no cut is enough, this makes the deepest, and the prompt may still be refused.
    """
    items = request.input

    def fits(indices: Sequence[int], tokens: int) -> bool:
        shortened = request.with_input([items[at] for at in indices])
        conversation = shortened.conversation(ticket.tokenizer.format)
        try:
            limit = TokenLimit(tokens, ticket.ctx)
            conversation.with_defaults(ticket.defaults).prompt(ticket.tokenizer, limit)
        except ContextLengthError:
            return False
        return True

    everything, cuts = range(len(items)), _cuts(items)
    answer = min(request.max_tokens or ticket.ctx, int(ticket.ctx * _ANSWER_SHARE))
    if not cuts or fits(everything, ticket.ctx - answer):
        return everything
    target = int(ticket.ctx * _KEPT_SHARE)
    first = bisect_left(cuts, True, key=lambda cut: fits(_after(items, cut), target))
    return _after(items, cuts[min(first, len(cuts) - 1)])


def _cuts(items: Sequence[Item]) -> list[int]:
    """Return where a history may start. No such place parts a call from its result."""
    cuts = []
    previous: str | None = None
    is_awaited = False  # the last call has no result yet
    for at, item in enumerate(items):
        role = role_of(item)
        if (role == "user" and not is_awaited) or (role, previous) == ("assistant", "tool"):
            cuts.append(at)
        if role in ("assistant", "tool"):
            is_awaited = item.type in ("function_call", "custom_tool_call")
        previous = role or previous
    return cuts


def _after(items: Sequence[Item], cut: int) -> list[int]:
    """Return the indices from `cut` on, and those of the earlier items that must stay.

    These are the opening instructions, lists of tools, and the question that is being answered.
    """
    roles = [role_of(item) for item in items[: cut + 1]]
    opening = next(at for at, role in enumerate(roles) if role not in ("system", "developer", None))
    question = max((at for at, role in enumerate(roles) if role == "user"), default=None)
    return [
        at
        for at, item in enumerate(items)
        if at < opening or at >= cut or at == question or item.type == "additional_tools"
    ]
