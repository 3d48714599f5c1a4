"""The Python API: a `Model`, and the `Stream` of one of its answers."""

from finback.api.model import Model, TextOptions
from finback.api.stream import Stream
from finback.engine.generation import Generation

__all__ = ["Generation", "Model", "Stream", "TextOptions"]
