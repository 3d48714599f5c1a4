"""What a user may decide about a placement, checked once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from finback.core.errors import OptionError
from finback.core.placement import Backend


@dataclass(frozen=True, kw_only=True)
class Options:
    """Whatever is None is the planner's to choose. The planner never alters the rest."""

    devices: Sequence[str] | None = None  # a list, or one string with commas
    ctx: int | None = None
    chunk: int | None = None
    max_streams: int | None = None
    backend: Backend | None = None
    roundings: bool = True

    def __post_init__(self) -> None:
        _check_count("ctx", self.ctx, least=2)  # a prompt and an answer
        _check_count("chunk", self.chunk, least=1)
        _check_count("max_streams", self.max_streams, least=1)
        if self.backend not in (None, *get_args(Backend)):
            choices = " or ".join(get_args(Backend))
            raise OptionError(f"There is no backend {self.backend!r}. Choose {choices}.")
        if len(named := self.named_devices) > 1:
            raise OptionError(
                f"Several devices were named ({', '.join(named)}), and splitting a model over "
                "devices is not supported yet. Name one."
            )

    @property
    def named_devices(self) -> tuple[str, ...]:
        """The devices as torch spells them."""
        names = self.devices.split(",") if isinstance(self.devices, str) else self.devices
        return tuple(_torch_spelling(str(name)) for name in names or ())


def _check_count(name: str, value: object, least: int) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _torch_spelling(name: str) -> str:
    plain = name.strip().lower()
    if plain == "cpu":
        return plain
    # A ROCm build of torch calls its GPUs "cuda" too.
    if match := re.fullmatch(r"(?:cuda|hip)(?::([0-9]{1,4}))?", plain):
        return f"cuda:{int(match[1] or 0)}"
    raise OptionError(f"There is no device {name!r}. Devices are cpu, cuda:N and hip:N.")
