"""Paths, devices, sizes and addresses as users type them."""

import argparse
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from finback.core.errors import OptionError
from finback.core.units import GIB

MAX_LINKS = 40  # as in Linux

Address = tuple[str, int]  # a host and a port
PathName = str | os.PathLike[str]


def positive(text: str) -> int:
    """Parse the value of a flag that takes a whole number, 1 or more."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def path_name(text: str) -> str:
    """Refuse an empty path in a flag. An unset variable leaves one, and it would mean "."."""
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def absolute_path(name: PathName | None) -> Path | None:
    """Make a path absolute, since the working directory may change before it is used."""
    return None if name is None else expand_home(name).absolute()


def check_address(flag: str, address: Sequence[object]) -> Address:
    match address:
        case (str(host), port) if host and str(port).isdecimal() and int(str(port)) < 65536:
            return host, int(str(port))
    raise OptionError(f"{flag} takes a host and a port from 0 to 65535, not {address!r}.")


def expand_home(name: PathName) -> Path:
    """Expand "~" in a path. Unlike `Path.expanduser`, this accepts an unknown "~name"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_folder() -> Path:
    """finback's folder in the user's cache, which need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or expand_home("~/.cache"), "finback")


def link_chain(path: Path) -> Iterator[Path]:
    """Yield a path and each target of its symbolic links. `resolve` gives only the last."""
    for _ in range(MAX_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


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
    """Read a value as a number. Anything else gives NaN, which fails every check of a range."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
