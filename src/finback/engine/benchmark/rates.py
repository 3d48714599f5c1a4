"""Measures prefill and decode rates by wall clock, from ordinary requests.

Decode steps run during prefill, so early sequences get a head start on later ones. The decode clock
therefore starts when every sequence has its first token, and stops 128 steps later. The head start
depends on the device's speed, so it is checked that every sequence ran throughout that interval.
"""

from __future__ import annotations

import math
import os
import random
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.errors import EngineError, OptionError
from finback.core.placement import Capacity
from finback.engine.benchmark.requests import Submit, drain

if TYPE_CHECKING:
    from finback.engine.generation import Generation

DECODE_TOKENS = 128
WARM_UP_TOKENS = 4
SHORT_PROMPT_TOKENS = 16
PROMPT_TOKENS_A_DECODE = 128  # about the fewest that a GPU prefills for each decode step
MAX_STEPS_APART = 8  # by which steps in flight may make the sequences' counts of tokens differ


@dataclass(frozen=True)
class Throughput:
    """The measured rates for one prompt length and one number of concurrent sequences."""

    depth: int
    streams: int  # the number of sequences, under its name in the JSON of `finback bench`
    prefill_tok_s: float
    decode_tok_s: float


def longest_sequence(depth: int, num_seqs: int, chunk: int) -> int:
    """The length that the first sequence reaches, with one decode for each chunk of the others."""
    if chunk < num_seqs:
        raise OptionError(f"A step of --chunk {chunk} tokens cannot decode {num_seqs} streams.")
    start = math.ceil((num_seqs - 1) * depth / (chunk - num_seqs + 1))
    # One token comes from the prefill, and one step is under way when the clock stops.
    return depth + start + DECODE_TOKENS + 2


def pool_tokens(depth: int, num_seqs: int, chunk: int) -> int:
    """The tokens of KV cache that a run needs, with the spare pages that admission demands."""
    spare = num_seqs - 1
    return (num_seqs * pages_for(longest_sequence(depth, num_seqs, chunk)) + spare) * PAGE_TOKENS


def ample_pool_tokens(depth: int, num_seqs: int, chunk: int) -> int:
    """`pool_tokens`, with room for the head start that decoding between a chunk's layers gives."""
    return pool_tokens(depth, num_seqs, min(chunk, PROMPT_TOKENS_A_DECODE + num_seqs))


def check_fits(capacity: Capacity, depth: int, num_seqs: int) -> None:
    """Refuse a run whose sequences could not all be running at once."""
    length = longest_sequence(depth, num_seqs, capacity.chunk)
    noun = "streams" if num_seqs > 1 else "stream"
    run = f"Depth {depth} with {num_seqs} {noun}"
    if num_seqs > capacity.slots:
        raise OptionError(f"{run} needs --max-streams {num_seqs}, and it is {capacity.slots}.")
    if length > capacity.ctx:
        raise OptionError(f"{run} needs a context of {length} tokens, and it is {capacity.ctx}.")
    pool = pool_tokens(depth, num_seqs, capacity.chunk)
    if pool > capacity.pages * PAGE_TOKENS:
        raise OptionError(
            f"{run} needs state for {pool} tokens, and the pool holds "
            f"{capacity.pages * PAGE_TOKENS}. Lower one of them, or raise --pool-tokens."
        )


def measure(
    submit: Submit, capacity: Capacity, vocab: int, depth: int, num_seqs: int
) -> Throughput:
    """Warm up, then prefill `depth` random tokens for each sequence and decode them together."""
    check_fits(capacity, depth, num_seqs)
    rng = random.Random()  # unseeded, since the prefix cache may hold any earlier run's prompts

    def start(length: int, max_tokens: int | None) -> list[Generation]:
        prompts = [rng.choices(range(vocab), k=length) for _ in range(num_seqs)]
        return [
            submit(prompt, max_tokens=max_tokens, temperature=1.0, seed=seed, ignore_eos=True)
            for seed, prompt in enumerate(prompts)
        ]

    drain(start(min(depth, capacity.chunk // num_seqs), WARM_UP_TOKENS))

    generations = start(depth, None)
    try:
        for generation in generations:
            next(generation)
        last = max(generations, key=lambda each: each.sampled_at[0])
        list(islice(last, DECODE_TOKENS))
    finally:
        for generation in generations:
            generation.cancel()
    drain(generations)
    if cached := sum(each.cached_tokens for each in generations):
        raise EngineError(f"{cached} prompt tokens came from the prefix cache, so no rate holds.")

    prefilled, decoded = last.sampled_at[0], last.sampled_at[DECODE_TOKENS]
    counts = [sum(prefilled < at <= decoded for at in each.sampled_at) for each in generations]
    if max(counts) - min(counts) > MAX_STEPS_APART:
        raise EngineError(
            f"Some of the {num_seqs} streams ran out of room before the others were timed, so no "
            f"rate holds. Raise --ctx, which is {capacity.ctx}."
        )
    return Throughput(
        depth=depth,
        streams=num_seqs,
        prefill_tok_s=depth * num_seqs / (prefilled - generations[0].submitted_at),
        decode_tok_s=sum(counts) / (decoded - prefilled),
    )


def first_token_seconds(submit: Submit, vocab: int) -> float | None:
    """The seconds from this process's start to a short prompt's first token, or None if unknown."""
    prompt = random.Random().choices(range(vocab), k=SHORT_PROMPT_TOKENS)
    drain([submit(prompt, max_tokens=1, temperature=1.0, seed=0, ignore_eos=True)])
    return process_age()


def process_age() -> float | None:
    """The seconds since this process started.

    Returns None off Linux, and in sandboxes that give every process the start time 0.
    """
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return None
    started = int(after_name.split()[19]) / os.sysconf("SC_CLK_TCK")  # the 22nd field
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started if started else None
