"""Hidden states as a frame's payload, and back."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from finback.core.config import Config
from finback.core.errors import LinkError
from finback.model.cuts import exact_words, token_shape
from finback.model.forward import HiddenStates
from finback.remote.link import Payload
from finback.remote.messages import Assignment


class HiddenCodec:
    """Packs and unpacks what crosses the cut before one layer.

    With 16-bit links the hidden states become bf16. What V4.1 carries beside them stays exact.
    """

    def __init__(self, config: Config, layer: int, assignment: Assignment) -> None:
        self._shape = token_shape(config, layer, roundings=assignment.roundings)
        words = math.prod(self._shape)
        self._narrowed = 0  # the first words of a token's row
        if assignment.activation_bits == 16:
            self._narrowed = words - exact_words(config, layer, roundings=assignment.roundings)
        self.token_bytes = 4 * words - 2 * self._narrowed

    def pack(self, hidden: HiddenStates) -> Payload:
        if not self._narrowed:
            return as_bytes(hidden.values)
        payload = np.empty(len(hidden.values) * self.token_bytes, np.uint8)
        for packed, whole in self._parts(payload, hidden.values):
            packed.copy_(whole)
        return payload

    def unpack(self, payload: Payload, num_tokens: int) -> HiddenStates:
        shape = (num_tokens, *self._shape)
        if not self._narrowed:
            return HiddenStates(as_tensor(payload, shape))
        _check_size(payload, num_tokens * self.token_bytes, shape)
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        for packed, whole in self._parts(payload, values):
            whole.copy_(packed)
        return HiddenStates(values)

    def _parts(self, payload: Payload, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair views of the narrowed and the exact words, so that no third copy is needed."""
        rows = torch.from_numpy(payload.reshape(len(values), -1))
        narrowed, exact = rows.tensor_split([2 * self._narrowed], dim=1)
        packed = narrowed.view(torch.bfloat16), exact.view(torch.float32)
        return zip(packed, values.flatten(1).tensor_split([self._narrowed], dim=1), strict=True)


# Between two GPUs' steps the host's caches are cold, and each call of torch costs a token 20 µs.
# So f32, which needs no conversion, goes through numpy alone.


def as_bytes(values: Tensor) -> Payload:
    return values.numpy().reshape(-1).view(np.uint8)


def as_tensor(payload: Payload, shape: tuple[int, ...]) -> Tensor:
    """A payload of f32 values."""
    _check_size(payload, 4 * math.prod(shape), shape)
    return torch.from_numpy(payload.view(np.float32).reshape(shape))


def _check_size(payload: Payload, size: int, shape: tuple[int, ...]) -> None:
    if not len(payload) or len(payload) != size:
        raise LinkError(f"it sent {len(payload):,} bytes for a tensor of shape {list(shape)}")
