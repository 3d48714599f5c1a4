"""The routes whose handlers get a `Job`, and the protocol in which each path reports errors."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from fastapi import Response

from finback.server.anthropic.messages import count_tokens, message
from finback.server.http.admission import Job
from finback.server.http.errors import anthropic_error, error_response, openai_error
from finback.server.openai.chat_completions import chat_completion
from finback.server.openai.completions import completion
from finback.server.openai.responses import response
from finback.server.tokens import detokenize, tokenize, tokenizer_info

Handler = Callable[[Job, bytes], Response]
"""A function that validates a body and submits its work, off the event loop."""

POST_ROUTES: Mapping[str, Handler] = MappingProxyType(
    {
        "/v1/chat/completions": chat_completion,
        "/v1/completions": completion,
        "/v1/responses": response,
        "/v1/messages": message,
        "/v1/messages/count_tokens": count_tokens,
        "/tokenize": tokenize,
        "/detokenize": detokenize,
    }
)

GET_ROUTES: Mapping[str, Handler] = MappingProxyType({"/tokenizer_info": tokenizer_info})


def refusal(path: str, error: Exception) -> Response:
    """Return the response for an error, in the protocol of `path`.

    Every error that is sent as a status comes through here, the guard's too.
    """
    format_error = anthropic_error if path.startswith("/v1/messages") else openai_error
    return error_response(error, format_error)
