"""The secret that nodes share. On loopback it is optional, and beyond it is required."""

import codecs
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from finback.core.errors import OptionError
from finback.core.text_files import wide_encoding
from finback.core.user_input import expand_home
from finback.planner.options import DEFAULT_SECRET_FILE

MIN_BYTES = 32  # whoever sees a join can try secrets offline, so a password will not do
MAX_BYTES = 4096

_log = logging.getLogger(__name__)


def secret_path(name: str | os.PathLike[str] | None, *, loopback: bool) -> Path | None:
    if name is None and loopback:
        return None
    return expand_home(DEFAULT_SECRET_FILE if name is None else name).absolute()


def generate_if_missing(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as file:
            file.write(f"{secrets.token_hex(MIN_BYTES)}\n")
    except FileExistsError:
        return
    except OSError as error:
        raise OptionError(f"Cannot write a secret to {path}: {error.strerror}.") from None
    _log.warning("Wrote a new secret to %s. Each worker needs a copy, as its --secret-file.", path)


def read_secret(path: Path | None) -> bytes:
    if path is None:
        return b""
    try:
        with path.open("rb") as file:
            raw = file.read(4 * (MAX_BYTES + 1))  # enough in any encoding, after its mark
    except OSError as error:
        raise OptionError(
            f"Cannot read the secret in {path}: {error.strerror}. The coordinator generates one; "
            "copy its file to this machine and name it with --secret-file."
        ) from None
    if encoding := wide_encoding(raw):
        with suppress(UnicodeDecodeError):  # random bytes can begin like a byte-order mark
            raw = raw.decode(encoding).encode()
    secret = raw.removeprefix(codecs.BOM_UTF8)[:MAX_BYTES].strip()
    if len(secret) < MIN_BYTES:
        raise OptionError(
            f"The secret in {path} is shorter than {MIN_BYTES} bytes. Delete the file, and the "
            "coordinator generates a good one."
        )
    return secret
