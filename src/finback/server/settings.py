"""What an operator chooses about the server, checked before the weights load."""

import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from finback.core.errors import OptionError
from finback.server.keys import Keys

if TYPE_CHECKING:
    from ssl import SSLContext

_HOST = re.compile(r"[\w.-]+|\[[0-9a-f:.]+\]", re.ASCII | re.IGNORECASE)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The server's values for what a request leaves out. None leaves it to the protocol."""

    thinking: bool | None = None
    effort: str | int | None = None
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise OptionError(f"--temp must be 0 or more, not {self.temperature}.")
        for flag, value in (("--top-p", self.top_p), ("--min-p", self.min_p)):
            if value is not None and not 0 <= value <= 1:
                raise OptionError(f"{flag} must be between 0 and 1, not {value}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The server's own options: who may connect, how many may wait, how long, and how it stops."""

    keys: Keys = field(default_factory=Keys)
    tls: "SSLContext | None" = None
    alias: str | None = None  # the model's name in replies
    defaults: Defaults = Defaults()
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    max_queue: int = 256  # open requests beyond the model's slots
    drain_s: float = 30  # from SIGTERM until open requests are ended
    linger_s: float = 3  # from a fatal error until the exit, so that monitors see /health fail
    load_wait_s: float = 30  # that a request waits for the model to load, before a 503

    spare_connections: int = 1024  # beyond `max_queue`
    headers_s: float = 20  # from a connection's start or last answer until a request's headers end
    keep_alive_s: int = 5  # from an answer until the next request's first byte
    upload_s: float = 30  # that a body may fall behind `min_upload_rate`
    min_upload_rate: float = 500  # bytes a second
    max_upload_bytes: int = 256 * 2**20  # of all bodies together
    unread_s: float = 45  # that a client may take nothing of an answer that is ready
    max_unsent_bytes: int = 256 * 2**20  # of all answers together
    lag_s: float = 2  # a client that is this far behind is the first to go when room is short

    @property
    def max_connections(self) -> int:
        return self.max_queue + self.spare_connections

    def __post_init__(self) -> None:
        if self.alias is not None and not (self.alias.strip() and self.alias.isprintable()):
            raise OptionError(f"--alias must be printable and not empty, not {self.alias!r}.")
        for host in self.allowed_hosts:
            if not _HOST.fullmatch(host):
                raise OptionError(
                    "--allowed-host takes a name such as llm.example.com, with no scheme or port, "
                    f"not {host!r}."
                )
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError(
                    "--cors-origin takes * or an origin such as https://chat.example.com, in lower "
                    f"case and with no path, not {origin!r}."
                )
        if self.max_queue < 0:
            raise OptionError(f"--max-queue must be 0 or more, not {self.max_queue}.")
        if not self.drain_s >= 0:
            raise OptionError(f"--drain-timeout must be 0 or more, not {self.drain_s}.")
