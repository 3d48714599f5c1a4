"""The routes whose handlers get a `Ticket`, and the other paths where clients look for them."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Literal

from finback.server.anthropic.messages import count_tokens, message
from finback.server.anthropic.messages_request import MessagesRequest
from finback.server.http.endpoint import Handler
from finback.server.openai.chat_completions import chat_completion
from finback.server.openai.chat_request import ChatRequest
from finback.server.openai.completions import CompletionRequest, completion
from finback.server.openai.response_store import ResponseStore
from finback.server.openai.responses import response
from finback.server.openai.responses_request import ResponsesRequest
from finback.server.openai.responses_stored import delete_response, get_response
from finback.server.protocol.fields import Fields
from finback.server.tokens import (
    DetokenizeRequest,
    TokenizeRequest,
    detokenize,
    tokenize,
    tokenizer_info,
)
from finback.server.web_ui.route import markdown

_OTHER_BASE = re.compile(
    r"(?:/beta)?(?=/(?:chat/completions|completions|models|responses|messages)(?:/|\Z))"
    r"|/anthropic/v1(?=/)"
)


@dataclass(frozen=True)
class ApiRoute:
    """One route of the API, with what its schema says of it."""

    method: Literal["GET", "POST", "DELETE"]
    path: str  # each `{name}` in it reaches the handler as a keyword
    handler: Handler
    summary: str
    request: type[Fields] | None = None  # the model of its body, if that is public


def api_routes() -> list[ApiRoute]:
    """Return the routes of one server, which share a new store of responses."""
    store = ResponseStore()
    stored = "/v1/responses/{response_id}"
    return [
        ApiRoute("POST", "/v1/chat/completions", chat_completion, "Answer a chat", ChatRequest),
        ApiRoute("POST", "/v1/completions", completion, "Continue a text", CompletionRequest),
        ApiRoute(
            "POST", "/v1/responses", partial(response, store), "Create a response", ResponsesRequest
        ),
        ApiRoute("GET", stored, partial(get_response, store), "Get a stored response"),
        ApiRoute("DELETE", stored, partial(delete_response, store), "Delete a stored response"),
        ApiRoute("POST", "/v1/messages", message, "Create a message", MessagesRequest),
        ApiRoute(
            "POST",
            "/v1/messages/count_tokens",
            count_tokens,
            "Count a message's input tokens",
            MessagesRequest,
        ),
        ApiRoute("POST", "/tokenize", tokenize, "Encode a text or a chat", TokenizeRequest),
        ApiRoute("POST", "/detokenize", detokenize, "Decode token ids", DetokenizeRequest),
        ApiRoute("GET", "/tokenizer_info", tokenizer_info, "Describe the tokenizer"),
        ApiRoute("POST", "/page/markdown", markdown, "Parse Markdown for the chat page"),
    ]


def canonical_path(path: str) -> str:
    """Return the `/v1` path for one under DeepSeek's base URLs: none, `/beta` or `/anthropic`."""
    base = _OTHER_BASE.match(path)
    return path if base is None else f"/v1{path[base.end() :]}"
