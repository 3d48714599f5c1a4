"""A step's spans as bytes, and back.

Each span is a fixed header, then its tokens, pages, scoring targets and saves as little-endian i32.
A restore goes ahead in frames of its own, and a logits edit follows with the step's input.
"""

import struct
from collections.abc import Iterator
from concurrent.futures import Future
from enum import IntFlag, auto

import numpy as np

from finback.core.batch import Batch, Scoring, Span
from finback.core.errors import LinkError, RequestError
from finback.core.sampling import Sampling

# Slot, start, drafts, flags and scoring alternatives; the sampling; the lengths of the four arrays.
_HEADER = struct.Struct("<5i dqddQi 4I")
_WORD = np.dtype("<i4")
_NONE = -1


class _Flag(IntFlag):
    SAMPLES = auto()
    PROPOSES = auto()
    EDITED = auto()
    REWINDS = auto()
    WANTS_LOGITS = auto()
    SKIPS_DECODER = auto()


def pack_spans(batch: Batch) -> bytes:
    return b"".join(map(_pack, batch))


def unpack_spans(data: bytes) -> Iterator[Span]:
    """The spans of a frame. One that has a logits edit gets an unresolved `late_edit` for it."""
    offset = 0
    try:
        while offset < len(data):
            span, offset = _unpack(data, offset)
            yield span
    except (struct.error, ValueError, RequestError) as error:
        raise LinkError(f"it sent a step that cannot be read ({error})") from None


def _pack(span: Span) -> bytes:
    flags = {
        _Flag.SAMPLES: span.sampling,
        _Flag.PROPOSES: span.propose,
        _Flag.EDITED: span.logits_edit or span.late_edit,
        _Flag.REWINDS: span.rewinds,
        _Flag.WANTS_LOGITS: span.wants_logits,
        _Flag.SKIPS_DECODER: span.skips_decoder,
    }
    sampling, scoring = span.sampling or Sampling(), span.scoring or Scoring((), _NONE)
    saves = [position for stretch in span.saves for position in stretch]
    arrays = (span.tokens, span.pages, scoring.targets, saves)
    header = _HEADER.pack(
        span.slot,
        span.start,
        span.drafts,
        sum(flag for flag, wanted in flags.items() if wanted),
        scoring.alternatives,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        sampling.seed,
        _NONE if sampling.logprobs is None else sampling.logprobs,
        *map(len, arrays),
    )
    return header + b"".join(np.array(array, _WORD).tobytes() for array in arrays)


def _unpack(data: bytes, offset: int) -> tuple[Span, int]:
    slot, start, drafts, flags, alternatives, *rest = _HEADER.unpack_from(data, offset)
    temperature, top_k, top_p, min_p, seed, logprobs, *lengths = rest
    offset += _HEADER.size
    arrays = []
    for length in lengths:
        arrays.append(np.frombuffer(data, _WORD, length, offset).tolist())
        offset += length * _WORD.itemsize
    tokens, pages, targets, saves = arrays
    sampling = Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        logprobs=None if logprobs == _NONE else logprobs,
    )
    span = Span(
        slot=slot,
        start=start,
        tokens=tokens,
        pages=tuple(pages),
        sampling=sampling if flags & _Flag.SAMPLES else None,
        drafts=drafts,
        propose=bool(flags & _Flag.PROPOSES),
        late_edit=Future() if flags & _Flag.EDITED else None,
        rewinds=bool(flags & _Flag.REWINDS),
        scoring=None if alternatives == _NONE else Scoring(targets, alternatives),
        wants_logits=bool(flags & _Flag.WANTS_LOGITS),
        skips_decoder=bool(flags & _Flag.SKIPS_DECODER),
        saves=tuple(zip(saves[::2], saves[1::2], strict=True)),
    )
    return span, offset
