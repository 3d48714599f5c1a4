"""Paths, devices and sizes as users type them, and text as their editors and shells save it."""

import codecs
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from finback.core.errors import OptionError
from finback.core.units import GIB

MAX_LINKS = 40  # as in Linux


def expand_home(name: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, does not raise on "~name" for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def link_chain(path: Path) -> Iterator[Path]:
    """The path, then each that it leads to. `resolve` would skip those in the middle."""
    for _ in range(MAX_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def decode_text(raw: bytes) -> str:
    """UTF-8, or UTF-16 with its mark, which PowerShell writes. Raises `UnicodeDecodeError`."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return plain_text(raw.decode("utf-16" if wide else "utf-8"))


def plain_text(text: str) -> str:
    """Without a byte-order mark, and with lines that end in LF."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def torch_spelling(name: str) -> str:
    plain = name.strip().lower()
    if plain == "cpu":
        return plain
    # A ROCm build of torch calls its GPUs "cuda" too.
    if match := re.fullmatch(r"(?:cuda|hip)(?::([0-9]{1,4}))?", plain):
        return f"cuda:{int(match[1] or 0)}"
    raise OptionError(f"There is no device {name!r}. Devices are cpu, cuda:N and hip:N.")


def size_in_bytes(flag: str, gibibytes: object) -> int:
    size = parse_number(gibibytes) * GIB
    if not 0 <= size < math.inf:
        raise OptionError(f"{flag} takes a number of GiB, such as 24, not {gibibytes!r}.")
    return int(size)


def parse_number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
