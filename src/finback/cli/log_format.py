"""The log of `serve` and `worker`: lines of text with their time, or lines of JSON.

A log record may have `fields`, which JSON shows as keys. Text shows only those that trace a
request, since its message gives the rest.
"""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import UTC, datetime
from typing import TextIO, cast

from finback.cli.configuration import variable_of
from finback.cli.log_queue import LogQueue
from finback.cli.terminal import LogHandler

# Scripts wait for lines that start so, which therefore get no time in front.
_AWAITED = ("Serving ", "Listening for workers", "Running layers", "finback: ")
_TRACING_FIELDS = ("request_id", "key", "reason", "detail")


def add_log_format_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-format",
        choices=("text", "json"),
        default="text",
        help="json makes each line on stderr an object (text)",
    )


class TextFormatter(logging.Formatter):
    """Formats a record as its time, its message, and the fields that trace a request."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        fields = getattr(record, "fields", {})
        if message.startswith(_AWAITED):
            return message
        traces = [
            f"{name}={json.dumps(fields[name]) if name == 'detail' else fields[name]}"
            for name in _TRACING_FIELDS
            if fields.get(name)
        ]
        return " ".join([_time_of(record), message, *traces])


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        document = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            document["traceback"] = self.formatException(record.exc_info)
        return json.dumps(document)


def _time_of(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _StderrToLog(io.TextIOBase):
    """A stand-in for stderr that logs what is printed to it, such as a library's warning."""

    def __init__(self, target: TextIO) -> None:
        self._target = target
        self._pending = ""

    def fileno(self) -> int:
        return self._target.fileno()

    def write(self, text: str) -> int:
        self._pending += text
        if self._pending.endswith("\n"):
            message, self._pending = self._pending.strip(), ""
            if message:
                logging.getLogger(__name__).info("%s", message)
        return len(text)


@contextmanager
def service_log(handler: LogHandler, log_format: str) -> Iterator[None]:
    """Give `handler` a service's format, and have it print uvicorn's warnings too."""
    with ExitStack() as stack:
        uvicorn = logging.getLogger("uvicorn")
        uvicorn.addHandler(handler)
        stack.callback(uvicorn.removeHandler, handler)
        if log_format == "json":
            stack.enter_context(_only_json(handler))
        else:
            handler.setFormatter(TextFormatter())
        yield


@contextmanager
def _only_json(handler: LogHandler) -> Iterator[None]:
    stderr, formatter = sys.stderr, JsonFormatter()
    handler.setFormatter(formatter)
    handler.plain_file = stderr
    if isinstance(stderr, LogQueue):
        stderr.format_notice = lambda text: formatter.format(
            logging.makeLogRecord({"msg": text, "levelname": "WARNING"})
        )
    variable = variable_of("log-format")
    previous = os.environ.get(variable)
    os.environ[variable] = "json"  # for spawned workers, which share stderr
    try:
        with redirect_stderr(cast(TextIO, _StderrToLog(stderr))):
            yield
    finally:
        if previous is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous
