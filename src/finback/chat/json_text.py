"""Measures and mends JSON text without parsing it, in linear time whatever the text holds.

Parsed, a text of tiny values takes tens of times its size, so its shape is checked first.
"""

import numpy as np

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGES = bytes(1 if b in b"[{" else 255 if b in b"]}" else 0 for b in range(256))
_HEX_DIGITS = b"0123456789abcdefABCDEF"


def punctuation(text: bytes) -> bytes:
    """Return the brackets, braces, commas and colons that a JSON text has outside its strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    outside: np.ndarray = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    return outside.tobytes()


def depth(marks: bytes) -> int:
    """Return how deep the arrays and objects of a text nest, given its `punctuation`."""
    changes = np.frombuffer(marks.translate(_DEPTH_CHANGES, b",:"), np.int8)
    return int(np.cumsum(changes, dtype=np.int32).max(initial=0))


def without_lone_surrogates(text: bytes) -> bytes:
    """Replace each escape of half a surrogate pair by that of U+FFFD, which has the same length.

    JavaScript leaves such a half when it cuts a tool's output in the middle of an emoji.
    """
    # With the escaped backslashes blanked, every backslash that is left starts an escape.
    codes = np.frombuffer(text.replace(b"\\\\", b"  "), np.uint8)
    starts = np.flatnonzero((codes[:-5] == ord("\\")) & (codes[1:-4] == ord("u")))
    is_surrogate = np.ones(len(starts), bool)
    for offset, digits in enumerate((b"dD", _HEX_DIGITS[8:], _HEX_DIGITS, _HEX_DIGITS), start=2):
        is_surrogate &= _among(digits, codes[offset:][starts])
    starts = starts[is_surrogate]
    is_high = _among(b"89abAB", codes[3:][starts])
    opens_a_pair = is_high[:-1] & ~is_high[1:] & (np.diff(starts) == 6)
    is_lone = np.ones(len(starts), bool)
    is_lone[:-1] &= ~opens_a_pair
    is_lone[1:] &= ~opens_a_pair
    lone = starts[is_lone]
    if not len(lone):
        return text
    mended = np.frombuffer(text, np.uint8).copy()
    for offset, digit in enumerate(b"fffd", start=2):
        mended[offset:][lone] = digit
    return mended.tobytes()


def _among(members: bytes, codes: np.ndarray) -> np.ndarray:
    """Say of each byte in `codes` whether it is one of `members`."""
    table = bytes(byte in members for byte in range(256))
    return np.frombuffer(codes.tobytes().translate(table), bool)
