"""The parsers that the table of options names.

Each takes the option's flag and a value from any source: the command line, `load` or a worker. It
raises `OptionError` for a bad one, and returns the parsed form if there is one.
"""

import math
import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import get_args

from finback.core.errors import OptionError
from finback.core.placement import BackendName, ColdExperts
from finback.core.user_input import PathName, parse_number, size_in_bytes, torch_spelling


def count(name: str, minimum: int) -> Callable[[str, object], None]:
    """Make a parser of whole numbers, whose error names the keyword of `load`."""

    def check(_: str, value: object) -> None:
        if value is not None and (type(value) is not int or value < minimum):
            raise OptionError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")

    return check


def one_of(choices: Sequence[int]) -> Callable[[str, object], None]:
    """Make a parser of a few whole numbers."""

    def check(flag: str, value: object) -> None:
        if value is not None and (type(value) is not int or value not in choices):
            raise OptionError(f"{flag} takes one of {', '.join(map(str, choices))}, not {value!r}.")

    return check


def devices(_: str, value: object) -> tuple[str, ...]:
    return tuple(torch_spelling(str(name)) for name in _listed(value))


def shares(flag: str, value: object) -> tuple[Fraction, ...]:
    return tuple(_share(flag, share) for share in _listed(value))


def memory_limit(flag: str, value: object) -> int | None:
    """Convert GiB to bytes. The result is None if the planner is to choose."""
    automatic = value is None or str(value).strip().lower() == "auto"
    return None if automatic else size_in_bytes(flag, value)


def memory_limits(flag: str, value: object) -> tuple[int | None, ...]:
    return tuple(memory_limit(flag, size) for size in _listed(value))


def cold_experts(flag: str, value: object) -> None:
    if value not in (None, *get_args(ColdExperts)):
        raise OptionError(f"{flag} takes gpu or cpu, not {value!r}.")


def backend(_: str, value: object) -> None:
    if value not in (None, *get_args(BackendName)):
        choices = " or ".join(get_args(BackendName))
        raise OptionError(f"There is no backend {value!r}. Choose {choices}.")


def programs(_: str, value: Sequence[PathName] | PathName) -> tuple[PathName, ...]:
    """List one program or several. A comma is part of a name here."""
    return (value,) if isinstance(value, str | os.PathLike) else tuple(value)


def seconds(flag: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise OptionError(f"{flag} must be 0 or more seconds, not {value}.")


def activation_bits(flag: str, value: object) -> None:
    if value not in (16, 32):
        raise OptionError(f"{flag} must be 32 or 16.")


def _share(flag: str, value: object) -> Fraction:
    share = parse_number(value)
    if not 0 < share < math.inf:
        raise OptionError(f"{flag} takes numbers above 0, such as 22,21, not {value!r}.")
    return Fraction(str(share))  # the decimal that was written, so that a half rounds as one


def _listed(value: object) -> Sequence[object]:
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, Sequence):
        return value
    return () if value is None else (value,)
