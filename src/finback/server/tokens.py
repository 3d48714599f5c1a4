"""`POST /tokenize` and `/detokenize`, and `GET /tokenizer_info`, in vLLM's shapes."""

from fastapi import Response
from fastapi.responses import JSONResponse

from finback.core.errors import RequestError
from finback.server.http.admission import Job
from finback.server.http.body import parses_body, read_json
from finback.server.http.errors import FieldError
from finback.server.openai.chat_request import ChatRequest
from finback.server.protocol.counting import MAX_COUNTED_TOKENS, check_turns, counting_limit
from finback.server.protocol.fields import Fields, Items


class TokenizeRequest(Fields):
    """The body of `POST /tokenize` for a text. A chat has that of Chat Completions."""

    prompt: str


class DetokenizeRequest(Fields):
    """The body of `POST /detokenize`."""

    tokens: Items[int]


@parses_body
def tokenize(job: Job, body: bytes) -> Response:
    """Return the ids that `/v1/completions` or `/v1/chat/completions` would give the model."""
    document, limit = read_json(body, job.ctx), counting_limit(job, len(body))
    is_chat = document.get("messages") is not None
    if is_chat == (document.get("prompt") is not None):
        raise RequestError("Give either prompt or messages.")
    if is_chat:
        check_turns(document["messages"], limit)
        conversation = ChatRequest.read(document).conversation().with_defaults(job.defaults)
        tokens = conversation.prompt(job.tokenizer, limit).tokens
    else:
        tokens = job.tokenizer.encode_within(
            TokenizeRequest.read(document).prompt, limit, markers=True
        )
    return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": job.ctx})


@parses_body
def detokenize(job: Job, body: bytes) -> Response:
    document, most = read_json(body, job.ctx), max(job.ctx, MAX_COUNTED_TOKENS)
    if isinstance(given := document.get("tokens"), list) and len(given) > most:
        raise FieldError("tokens", f"tokens may have at most {most} ids, not {len(given)}.")
    tokens = DetokenizeRequest.read(document).tokens
    return JSONResponse({"prompt": job.tokenizer.decode(tokens)})


def tokenizer_info(job: Job, body: bytes) -> Response:
    return JSONResponse(
        {
            "bos_token": job.tokenizer.decode([job.vocabulary.bos]),
            "eos_token": job.tokenizer.decode([job.vocabulary.eos]),
            "add_bos_token": False,
            "add_eos_token": False,
            "model_max_length": job.ctx,
            "vocab_size": len(job.vocabulary.tokens),
        }
    )
