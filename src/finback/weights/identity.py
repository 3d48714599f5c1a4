"""Fingerprints of weights, for bytes that leave the process and are used later.

One tells apart models, quantisations and fine-tunes, down to a single replaced expert, and does not
depend on where the file or its tensors lie. It samples, so it is no check for damage.
"""

import hashlib
import os
from collections.abc import Iterator

from finback.core.errors import ModelFileError
from finback.weights.checkpoint import Checkpoint, TensorInfo

SAMPLE_BYTES = 256
SAMPLES_PER_TENSOR = 8  # of a tensor that is not a stack of experts


def layer_identity(checkpoint: Checkpoint, layer: int) -> str:
    return _identity(checkpoint.require(range(layer, layer + 1), embedding=False, head=False))


def model_identity(checkpoint: Checkpoint) -> str:
    """Of the hyper-parameters and every tensor."""
    tensors = checkpoint.require(range(checkpoint.config.layers), embedding=True, head=True)
    return _identity(tensors, repr(checkpoint.config))


def _identity(tensors: list[TensorInfo], prefix: str = "") -> str:
    digest = hashlib.blake2b(prefix.encode(), digest_size=16)
    for tensor in tensors:
        digest.update(f"{tensor.name} {tensor.format.name} {tensor.shape}\n".encode())
        try:
            digest.update(_samples(tensor))
        except OSError as error:
            raise ModelFileError(f"Cannot read {tensor.path}: {error.strerror}.") from None
    return digest.hexdigest()


def _samples(tensor: TensorInfo) -> bytes:
    ranges = list(_sample_ranges(tensor))
    with tensor.path.open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):  # a disk then fetches them together, not one by one
            for offset, size in ranges:
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
        return b"".join(os.pread(file.fileno(), size, offset) for offset, size in ranges)


def _sample_ranges(tensor: TensorInfo) -> Iterator[tuple[int, int]]:
    """The middle of each expert, or of each of a few equal parts."""
    parts = tensor.shape[0] if len(tensor.shape) == 3 else SAMPLES_PER_TENSOR
    if tensor.nbytes <= parts * SAMPLE_BYTES:
        yield tensor.offset, tensor.nbytes
        return
    stride = tensor.nbytes // parts
    for part in range(parts):
        yield tensor.offset + part * stride + (stride - SAMPLE_BYTES) // 2, SAMPLE_BYTES
