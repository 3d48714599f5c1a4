"""Typed access to a GGUF's keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

from finback.core.errors import ModelFileError
from finback.weights.gguf.header import Scalar, Value

_Item = TypeVar("_Item", int, str)


def _is_positive(value: Value) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


@dataclass(frozen=True)
class Keys:
    """Typed access to the keys under one prefix. Every refusal names the key and its value."""

    metadata: Mapping[str, Value]
    prefix: str
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def __getitem__(self, key: str) -> Value:
        if key not in self:
            raise ModelFileError(f"the key {self._spelled(key)} is missing")
        return self.metadata[self.prefix + key]

    def refusal(self, key: str, needed: str) -> ModelFileError:
        return ModelFileError(
            f"{self._spelled(key)} is {self[key]!r:.80}, and finback needs {needed}"
        )

    def _spelled(self, key: str) -> str:
        return self.spellings.get(self.prefix + key, self.prefix + key)

    def allow_only(self, key: str, *allowed: Scalar) -> None:
        if key in self and self[key] not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)))

    def integer(self, key: str, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self[key]
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"an integer from {least} to {most:,}")
        return value

    def positive(self, key: str) -> float:
        if not _is_positive(self[key]):
            raise self.refusal(key, "a number above 0")
        return float(cast(float, self[key]))

    def positive_per_layer(self, key: str, layers: int) -> tuple[float, ...]:
        value = self[key]
        values = value[:layers] if isinstance(value, tuple) else (value,) * layers
        if len(values) < layers or not all(map(_is_positive, values)):
            raise self.refusal(key, f"a number above 0 for {layers} layers")
        return tuple(map(float, values))

    def array(self, key: str, kind: type[_Item]) -> tuple[_Item, ...]:
        value = self[key]
        # A GGUF array holds one type, so its first item speaks for all.
        if not isinstance(value, tuple) or (value and type(value[0]) is not kind):
            raise self.refusal(key, f"an array of {kind.__name__}")
        return cast(tuple[_Item, ...], value)
