"""`GET /v1/models`: the one model, as OpenAI's and Anthropic's clients expect to see it."""

from datetime import UTC, datetime

from finback.server.http.delivery import Document


def model_card(name: str, ctx: int) -> Document:
    """Describe the model for `/v1/models`, with both OpenAI's and Anthropic's fields."""
    created = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": name,
        # OpenAI's
        "object": "model",
        "created": int(created.timestamp()),
        "owned_by": "finback",
        # Anthropic's
        "type": "model",
        "created_at": created.isoformat(),
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": ctx,
        # Other clients look for the context under vLLM's name or under OpenRouter's.
        "max_model_len": ctx,
        "context_length": ctx,
    }


def model_list(card: Document) -> Document:
    paging = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    return {"object": "list", "data": [card], **paging}
