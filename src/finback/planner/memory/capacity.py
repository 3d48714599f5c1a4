"""Chooses a `Capacity` that fits. It knows nothing of devices: a callback says what fits.

When memory is short, defaults give way in the order of what is missed least: the chunk, the number
of slots, and last the context.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.placement import Capacity
from finback.planner.options import Options

DEFAULT_CTX = 131072
MIN_DEFAULT_CTX = 2048
MIN_DEFAULT_CHUNK = 512
CHUNK_STEP = 256


@dataclass(frozen=True, kw_only=True)
class DefaultSizes:
    """The sizes that a kind of device gets when the user names none and memory allows."""

    chunk: int
    slots: int
    prompt_steps: int = 0  # which a cluster has fixed


def wanted_ctx(options: Options, max_context: int) -> int:
    """Return the context that was named, or else the default, which a named pool must hold."""
    return options.ctx or min(DEFAULT_CTX, max_context, options.pool_tokens or DEFAULT_CTX)


def choose_capacity(
    options: Options, defaults: DefaultSizes, max_context: int, fits: Callable[[Capacity], bool]
) -> Capacity:
    """Return the largest capacity that fits, or else the smallest.

    Its pool is the one that was named, or else holds one context.
    """
    ctx = wanted_ctx(options, max_context)
    pages = pages_for(options.pool_tokens or ctx)
    for chunk, slots in _shrinking_sizes(options, defaults, ctx):
        capacity = Capacity(
            ctx=ctx, chunk=chunk, slots=slots, pages=pages, prompt_steps=defaults.prompt_steps
        )
        if fits(capacity):
            return capacity
    if options.ctx:
        return capacity

    def with_ctx(tokens: int) -> Capacity:
        return replace(capacity, ctx=tokens, pages=pages_for(options.pool_tokens or tokens))

    lengths = range(min(MIN_DEFAULT_CTX, ctx), ctx + 1, PAGE_TOKENS)
    return with_ctx(_largest(lengths, lambda tokens: fits(with_ctx(tokens))))


def grow_chunk(capacity: Capacity, most: int, fits: Callable[[Capacity], bool]) -> Capacity:
    """Raise a chunk that halving has left small, in steps of `CHUNK_STEP`, while it fits."""
    chunks = range(capacity.chunk, max(capacity.chunk, most) + 1, CHUNK_STEP)
    return replace(capacity, chunk=_largest(chunks, lambda n: fits(replace(capacity, chunk=n))))


def grow_pool(capacity: Capacity, affordable: Callable[[Capacity], bool]) -> Capacity:
    """Add pages to the KV cache while they are affordable, up to a context for every slot."""
    counts = range(capacity.pages, capacity.slots * capacity.pages + 1)
    pages = _largest(counts, lambda pages: affordable(replace(capacity, pages=pages)))
    return replace(capacity, pages=pages)


def _shrinking_sizes(
    options: Options, defaults: DefaultSizes, ctx: int
) -> Iterator[tuple[int, int]]:
    """Yield ever smaller pairs of chunk and slots. A size that the user named never shrinks."""
    slots = options.max_streams or defaults.slots
    chunk = options.chunk or min(defaults.chunk, slots * ctx)
    yield chunk, slots
    while not options.chunk and chunk > MIN_DEFAULT_CHUNK:
        chunk = max(chunk // 2, MIN_DEFAULT_CHUNK)
        yield chunk, slots
    while not options.max_streams and slots > 1:
        slots //= 2
        yield chunk, slots


def _largest(values: range, accept: Callable[[int], bool]) -> int:
    """Return the last value accepted, or else the first. Those accepted must come first."""
    accepted = bisect.bisect_left(values, True, key=lambda value: not accept(value))
    return values[max(accepted - 1, 0)]
