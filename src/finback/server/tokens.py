"""`POST /tokenize` and `/detokenize`, and `GET /tokenizer_info`, in vLLM's shapes."""

from fastapi import Response
from fastapi.responses import JSONResponse

from finback.core.errors import RequestError
from finback.server.http.admission import Ticket
from finback.server.http.body import parses_body, read_json
from finback.server.http.errors import FieldError
from finback.server.openai.chat_request import ChatRequest
from finback.server.protocol.counting import MAX_COUNTED_TOKENS, check_turns, counting_limit
from finback.server.protocol.fields import Array, Fields


class TokenizeRequest(Fields):
    """The body of `POST /tokenize` for a text. A chat has that of Chat Completions."""

    prompt: str


class DetokenizeRequest(Fields):
    """The body of `POST /detokenize`."""

    tokens: Array[int]


@parses_body
def tokenize(ticket: Ticket, body: bytes) -> Response:
    """Return the ids that `/v1/completions` or `/v1/chat/completions` would give the model."""
    document, limit = read_json(body, ticket.ctx), counting_limit(ticket, len(body))
    is_chat = document.get("messages") is not None
    if is_chat == (document.get("prompt") is not None):
        raise RequestError("Give either prompt or messages.")
    if is_chat:
        check_turns(document["messages"], limit)
        conversation = ChatRequest.read(document).conversation().with_defaults(ticket.defaults)
        tokens = conversation.prompt(ticket.tokenizer, limit).tokens
    else:
        tokens = ticket.tokenizer.encode_within(
            TokenizeRequest.read(document).prompt, limit, markers=True
        )
    return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": ticket.ctx})


@parses_body
def detokenize(ticket: Ticket, body: bytes) -> Response:
    document, most = read_json(body, ticket.ctx), max(ticket.ctx, MAX_COUNTED_TOKENS)
    if isinstance(given := document.get("tokens"), list) and len(given) > most:
        raise FieldError("tokens", f"tokens may have at most {most} ids, not {len(given)}.")
    tokens = DetokenizeRequest.read(document).tokens
    return JSONResponse({"prompt": ticket.tokenizer.decode(tokens)})


def tokenizer_info(ticket: Ticket, body: bytes) -> Response:
    return JSONResponse(
        {
            "bos_token": ticket.tokenizer.decode([ticket.vocabulary.bos]),
            "eos_token": ticket.tokenizer.decode([ticket.vocabulary.eos]),
            "add_bos_token": False,
            "add_eos_token": False,
            "model_max_length": ticket.ctx,
            "vocab_size": len(ticket.vocabulary.tokens),
        }
    )
