"""An engine and server for DeepSeek V4 Flash. `finback.load` is the way in."""

from typing import TYPE_CHECKING

from finback.chat.reply import CallArguments, CallStart, Content, Reasoning, Reply, ToolCall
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
from finback.core.sampling import Token

if TYPE_CHECKING:
    from finback.api import Model, Stream
    from finback.engine.generation import Generation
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
    "Generation",
    "Model",
    "ModelFileError",
    "OptionError",
    "Reasoning",
    "Reply",
    "RequestError",
    "Stream",
    "Token",
    "ToolCall",
    "load",
]


def __getattr__(name: str) -> object:
    # These names are imported on first use, so that a small module does not bring in the engine.
    if name in ("Generation", "Model", "Stream", "load"):
        from finback import api, loading

        return getattr(loading if name == "load" else api, name)
    raise AttributeError(f"module 'finback' has no attribute {name!r}")
