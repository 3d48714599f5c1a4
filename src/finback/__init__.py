"""An engine and server for DeepSeek V4 Flash. `finback.load` is the way in."""

from typing import TYPE_CHECKING

from finback.chat.reply import CallArguments, CallStart, Content, Reasoning, Reply
from finback.core.errors import (
    ClusterError,
    ContextLengthError,
    DeviceError,
    EngineError,
    FinbackError,
    ModelFileError,
    OptionError,
    RequestError,
)

if TYPE_CHECKING:
    from finback.api import Model
    from finback.loading import load

__all__ = [
    "CallArguments",
    "CallStart",
    "ClusterError",
    "Content",
    "ContextLengthError",
    "DeviceError",
    "EngineError",
    "FinbackError",
    "Model",
    "ModelFileError",
    "OptionError",
    "Reasoning",
    "Reply",
    "RequestError",
    "load",
]


def __getattr__(name: str) -> object:
    # Deferred, so that importing one small module does not import the whole engine.
    if name in ("Model", "load"):
        from finback import loading

        return getattr(loading, name)
    raise AttributeError(f"module 'finback' has no attribute {name!r}")
