"""The KV cache's storage format for compressed KV entries and indexer keys. Imports no torch.

The model rounds both, so these forms lose nothing. Each block has a power-of-two scale, stored
as a biased exponent: byte e means 2 ** (e - 127).

- A compressed KV entry is one e4m3 byte for each value without RoPE, then the values with RoPE,
  rounded to bf16 and held as f16, which tensor cores take as they are.
- An indexer key is one e2m1 nibble for each value, the even value in the low nibble.

V4.1's entry is instead one such nibble for each value, RoPE or not, and in place of the exponents
has an e4m3 scale for each 16. Its window KV is all rounded to e4m3, in blocks of 32.

With the roundings off, both are plain f32 and have no exponents.
"""

from typing import NamedTuple

from finback.core.config import V41, Config

FP8_BLOCK = 64
FP8_MAX = 448.0
FP8_FLOOR = 1e-4  # the least absolute maximum that a block is scaled for
FP4_BLOCK = 32
FP4_MAX = 6.0
FP4_FLOOR = 6 * 2.0**-126
V41_WINDOW_BLOCK = 32
V41_KV_BLOCK = 16
V41_KV_FLOOR = 6 * 2.0**-9


class KVBytes(NamedTuple):
    """The bytes that one entry takes in each of the two tensors of a `PagedKV`."""

    values: int
    exponents: int


def compressed_kv_bytes(config: Config, roundings: bool) -> KVBytes:
    if not roundings:
        return KVBytes(4 * config.head_dim, 0)
    if config.architecture == V41:
        return KVBytes(config.head_dim // 2, config.head_dim // V41_KV_BLOCK)
    # The rotated block's exponent is unused; it keeps entries aligned.
    return KVBytes(config.head_dim + config.rope_dim, config.head_dim // FP8_BLOCK)


def index_key_bytes(config: Config, roundings: bool) -> KVBytes:
    if not roundings:
        return KVBytes(4 * config.index_dim, 0)
    return KVBytes(config.index_dim // 2, config.index_dim // FP4_BLOCK)
