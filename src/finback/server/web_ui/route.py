"""`POST /page/markdown`: parses some of an answer for the page. It never reaches the model."""

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from finback.core.errors import RequestError
from finback.server.http.admission import Ticket
from finback.server.http.body import read_json
from finback.server.protocol.fields import Fields
from finback.server.web_ui.markdown import render

MAX_BYTES = 2**18
MAX_CPU_S = 1.0


class _Text(Fields):
    text: str


def markdown(ticket: Ticket, body: bytes) -> Response:
    """Parse Markdown into the elements that the page shows. Only the page should call this."""
    if len(body) > MAX_BYTES:
        raise HTTPException(413, f"Markdown may have at most {MAX_BYTES // 2**10} KiB.")
    text = _Text.read(read_json(body)).text
    try:
        return JSONResponse(vars(render(text, MAX_CPU_S)))
    except TimeoutError:
        raise RequestError(f"This Markdown takes over {MAX_CPU_S:g} s to parse.") from None
    except RecursionError:
        raise RequestError("This Markdown is nested too deeply.") from None
