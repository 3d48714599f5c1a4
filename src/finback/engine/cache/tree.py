"""Cached sequences, as a tree of stretches of tokens, and how a prompt is found in it.

A *cache segment* is the pages since its parent and the snapshot at its end, as one step saved them.
It is a node of SGLang's radix tree, except that its bytes never change, and were computed from
exactly its parent's. So segments are not split or merged: a sequence that branches inside one makes
a sibling, which repeats some of its tokens.

A segment belongs to one cache salt, as do all below it. A search sees only those of its own salt.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from finback.core.saved_kv import ByLayer

TOKEN = np.dtype("<i4")
SHOWN_TOKENS = 16  # the most tokens in `Divergence.instead`
SALTED = "salt-"  # begins every salt's digest, and no segment's name

Packed = bytes | bytearray
"""Token ids as `TOKEN`s, which compare at the speed of memory."""


@dataclass(frozen=True)
class File:
    """A segment's file in the disk tier."""

    name: str
    size: int
    has_snapshot: bool


@dataclass(eq=False, kw_only=True)
class Segment:
    """A node of the prefix tree: whole pages of tokens, their KV cache and a snapshot at `end`.

    The segment with no parent is the root, which stands for the empty sequence.
    """

    parent: Segment | None = field(default=None, repr=False)
    end: int = 0
    tokens: bytes = field(default=b"", repr=False)
    children: list[Segment] = field(default_factory=list, repr=False)
    name: str = ""  # unique, and empty for the root
    salt: str = field(default="", repr=False)  # the `salt_digest` of the request that saved it
    provisional: bool = False  # its sequence's next save replaces it
    dropped: bool = False
    validated: bool = False  # a token has been sampled from logits that depend on it

    used: int = 0  # the stamp of the last request that passed through it
    wanted: int = 0  # the stamp of the last request that resumed from it, or chose to save its end

    # These are its copies. It has `pages` or a `file` from its commit until it is dropped.
    pool_pages: tuple[int, ...] = ()
    pages: ByLayer | None = field(default=None, repr=False)
    snapshot: ByLayer | None = field(default=None, repr=False)
    file: File | None = None

    @property
    def start(self) -> int:
        return self.parent.end if self.parent else 0

    @property
    def resumable(self) -> bool:
        """Whether the segment's snapshot exists, in host memory or on disk."""
        return self.snapshot is not None or (self.file is not None and self.file.has_snapshot)

    def children_for(self, salt: str) -> list[Segment]:
        """List the children that a request with this salt's digest may know of."""
        return [child for child in self.children if child.salt == salt]

    def path(self) -> list[Segment]:
        """List the segments from the start of the sequence to this one, without the root."""
        segments, segment = [], self
        while segment.parent:
            segments.append(segment)
            segment = segment.parent
        return segments[::-1]

    def subtree(self) -> list[Segment]:
        """List this segment and its descendants, each before its children."""
        segments = [self]
        for segment in segments:
            segments += segment.children
        return segments


@dataclass(frozen=True)
class Divergence:
    """Where a prompt left the closest cached sequence, and the tokens that that one had there."""

    position: int
    instead: tuple[int, ...]


def kv_bytes(layers: ByLayer | None) -> int:
    return sum(array.nbytes for array in layers.values()) if layers else 0


def pack(tokens: ArrayLike) -> bytes:
    """Return token ids as `Packed` bytes."""
    return np.array(tokens, TOKEN).tobytes()


def salt_digest(cache_salt: str | None) -> str:
    """Return what stands for a salt in the tree and in files, which is empty for no salt."""
    if cache_salt is None:
        return ""
    text = cache_salt.encode(errors="surrogatepass")
    return SALTED + hashlib.blake2b(text, digest_size=32, person=b"finback-salt").hexdigest()


def common_length(first: Packed, second: Packed, start: int = 0) -> int:
    """Count the leading tokens of `second` that match `first` from position `start` on."""
    ours, theirs = np.frombuffer(first, TOKEN)[start:], np.frombuffer(second, TOKEN)
    count = min(len(ours), len(theirs))
    differs = ours[:count] != theirs[:count]
    return int(differs.argmax()) if differs.any() else count


def resume_point(root: Segment, tokens: Packed, salt: str) -> Segment:
    """Find the deepest segment with a snapshot that is a prefix of `tokens`, or else the root.

    It leaves at least one token to run, since a snapshot holds no logits.
    """
    length = len(tokens) // TOKEN.itemsize
    prefixes = _prefixes(root, tokens, salt)
    found = (each for each in prefixes if each.resumable and each.end < length)
    return max(found, key=lambda each: (each.end, each.used), default=root)


def find_divergence(root: Segment, tokens: Packed, salt: str) -> Divergence | None:
    """Find where `tokens` differ from the cached sequence that they follow the furthest.

    Returns None if they match nothing, or if either is a prefix of the other.
    """
    size, prefixes = TOKEN.itemsize, list(_prefixes(root, tokens, salt))
    deepest = max(prefixes, key=lambda each: (each.end, not each.children))
    reached = deepest.end
    rest = max(deepest.children_for(salt), key=lambda each: each.used, default=root).tokens
    for segment in prefixes:
        for child in sorted(segment.children_for(salt), key=lambda each: -each.used):
            if child.end > reached and child.tokens.startswith(
                tokens[segment.end * size : (reached + 1) * size]
            ):
                count = common_length(tokens, child.tokens, segment.end)
                reached, rest = segment.end + count, child.tokens[count * size :]
    if not rest or reached in (0, len(tokens) // size):
        return None
    return Divergence(reached, tuple(np.frombuffer(rest, TOKEN)[:SHOWN_TOKENS].tolist()))


def _prefixes(root: Segment, tokens: Packed, salt: str) -> Iterator[Segment]:
    """Yield the root, and every segment whose whole sequence is a prefix of `tokens`."""
    found = [root]
    while found:
        segment = found.pop()
        yield segment
        offset = segment.end * TOKEN.itemsize
        children = segment.children_for(salt)
        found += [child for child in children if tokens.startswith(child.tokens, offset)]
