"""What V4.1's files leave to be derived of Engram: its hash constants, and its gate.

GGUFs hold the constants. For safetensors they follow from the settings and the vocabulary.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from finback.core.byte_level import spelled_bytes
from finback.core.errors import ModelFileError
from finback.weights.convert.stored import Multiplied
from finback.weights.formats import BF16, F32
from finback.weights.tensors import Extent, TensorInfo

_FACTORS, _GATE = ("engram_q_norm.weight", "engram_k_norm.weight"), "engram_gate.weight"
_BLANKS = re.compile(r"[ \t\r\n]+")


def token_classes(tokens: Iterable[str]) -> list[int]:
    """Number the tokens that differ by more than case, accents and blanks, as they first appear."""
    classes: dict[str, int] = {}
    return [classes.setdefault(_class_key(token), len(classes)) for token in tokens]


def _class_key(spelling: str) -> str:
    text = spelled_bytes(spelling).decode(errors="replace")
    if "\ufffd" in text:
        return spelling
    key = text
    if not text.isascii():
        letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        # One at a time, since `lower` would give a word's last sigma a form of its own.
        key = "".join(each.lower() for each in letters if unicodedata.category(each)[0] != "M")
    key = _BLANKS.sub(" ", key.lower())
    return key if key == " " else key.strip() or text


def multipliers(layer: int, classes: int, count: int) -> list[int]:
    """A table's multipliers: numpy's bounded draws, made from raw words so that they last."""
    bits, bound = np.random.PCG64(10007 * layer), (2**63 - 1) // classes // 2
    draws = (divmod(int(bits.random_raw()) * bound, 2**64) for _ in itertools.count())
    fair = (high for high, low in draws if low >= 2**64 % bound)
    return [2 * high + 1 for high in itertools.islice(fair, count)]


def primes_from(least: int) -> Iterator[int]:
    """Yield the primes from `least` on. Each column of each table in turn has so many rows."""
    numbers = itertools.count(least)
    return (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))


def with_engram_gates(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Replace each pair of Engram's gains by their product, which is all that the model uses."""
    joined = dict(tensors)
    for name in tensors:
        prefix = name.removesuffix(_FACTORS[0])
        if prefix == name or prefix + _FACTORS[1] not in tensors:
            continue
        first, second = (joined.pop(prefix + factor) for factor in _FACTORS)
        match *first.sources, *second.sources:
            case Extent() as one, Extent() as other if (
                first.shape == second.shape and first.format == second.format in (F32, BF16)
            ):
                product = Multiplied(one, other, first.format)
                joined[prefix + _GATE] = TensorInfo(prefix + _GATE, F32, first.shape, (product,))
            case _:
                raise ModelFileError(
                    f"tensors {name} and {second.name} must be F32 or BF16 alike, and of one shape"
                )
    return joined


def joined_name(name: str) -> str:
    """The name that `with_engram_gates` leaves for a tensor."""
    factor = next((factor for factor in _FACTORS if name.endswith(factor)), None)
    return name.removesuffix(factor) + _GATE if factor else name
