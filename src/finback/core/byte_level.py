"""The alphabet in which a byte-level BPE vocabulary spells its tokens' bytes, as GPT-2's did."""

from collections.abc import Mapping
from types import MappingProxyType


def _alphabet() -> Mapping[str, int]:
    """Printable bytes stand for themselves, and the others are spelt from U+0100 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    return MappingProxyType(alphabet | {chr(256 + n): byte for n, byte in enumerate(others)})


BYTE_OF = _alphabet()


def spelled_bytes(spelling: str) -> bytes:
    """Return a token's bytes. One with other letters, such as a placeholder, is its own text."""
    try:
        return bytes(map(BYTE_OF.__getitem__, spelling))
    except KeyError:
        return spelling.encode()
