"""`POST /page/markdown`: parses a piece of an answer for the page. It never reaches the model."""

from fastapi import Response
from fastapi.responses import JSONResponse
from markdown_it import MarkdownIt
from starlette.exceptions import HTTPException

from finback.server.http.admission import Job
from finback.server.http.body import read_json
from finback.server.protocol.fields import Fields

MAX_BYTES = 2**16


class _Text(Fields):
    text: str


def markdown(job: Job, body: bytes) -> Response:
    if len(body) > MAX_BYTES:
        raise HTTPException(413, f"Markdown may have at most {MAX_BYTES // 2**10} KiB.")
    tokens = MarkdownIt("js-default").parse(_Text.read(read_json(body)).text)
    return JSONResponse({"tokens": [token.as_dict() for token in tokens]})
