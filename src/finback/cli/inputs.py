"""Text that a user gives a command: typed, piped or in a file. Undecodable bytes are refused."""

import sys

from finback.core.errors import OptionError
from finback.core.text_files import decode_text, plain_text
from finback.core.user_input import expand_home


def typed_text(source: str, text: str) -> str:
    """Check a typed argument or line, in which Python keeps undecodable bytes as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(f"{source} is not UTF-8, at character {error.start}.") from None
    return plain_text(text)


def piped_text() -> str:
    return "" if sys.stdin.isatty() else _decoded("The text on stdin", sys.stdin.buffer.read())


def file_text(flag: str, name: str, max_bytes: int) -> str:
    try:
        with expand_home(name).open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {flag} {name}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise OptionError(f"{flag} {name} is larger than {max_bytes:,} bytes.")
    return _decoded(f"{flag} {name}", raw)


def _decoded(source: str, raw: bytes) -> str:
    try:
        return decode_text(raw)
    except UnicodeDecodeError as error:
        encoding = error.encoding.upper()
        raise OptionError(f"{source} is not {encoding}, at byte {error.start}.") from None
