"""`GET /v1/models`. OpenAI and Anthropic share this path, so the answer has the fields of both."""

from datetime import UTC, datetime

from finback.api import Model
from finback.server.http.delivery import Document


def model_card(model: Model) -> Document:
    created = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": model.name,
        # OpenAI's
        "object": "model",
        "created": int(created.timestamp()),
        "owned_by": "finback",
        # Anthropic's
        "type": "model",
        "created_at": created.isoformat(),
        "display_name": model.name,
        "lifecycle": "active",
        "max_input_tokens": model.ctx,
        # Other clients look for the context under vLLM's name or under OpenRouter's.
        "max_model_len": model.ctx,
        "context_length": model.ctx,
    }


def model_list(card: Document) -> Document:
    page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
    return {"object": "list", "data": [card], **page}
