"""`load` joins a checkpoint, a plan, a stage, an engine and a tokenizer into a `Model`."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self, SupportsIndex

from finback.chat.tokenizer import Tokenizer
from finback.core.placement import Backend, Placement
from finback.core.progress import Progress, no_progress
from finback.core.sampling import Sampling
from finback.core.vocabulary import Vocabulary
from finback.engine.engine import Engine
from finback.engine.generation import Generation
from finback.stage.interface import Stage

if TYPE_CHECKING:
    from torch import Tensor


class Model:
    """A loaded model. Requests may come from any number of threads and tasks, and are batched.

    `load` makes one. The constructor takes any `Stage`, so a scripted one can stand in for weights.
    """

    def __init__(
        self, name: str, vocabulary: Vocabulary, placement: Placement, stage: Stage
    ) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.placement = placement
        self._stage = stage
        self._engine = Engine(
            stage, placement.capacity, vocab=len(vocabulary.tokens), eos=vocabulary.eos
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.vocabulary)

    @property
    def ctx(self) -> int:
        """The longest sequence, prompt and answer together."""
        return self.placement.capacity.ctx

    @property
    def failure(self) -> str | None:
        """Why no request can be served (closed, or a step failed), or None while healthy."""
        return self._engine.failure

    def submit(
        self,
        token_ids: Iterable[SupportsIndex],
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        logprobs: int | None = None,
        ignore_eos: bool = False,
    ) -> Generation:
        """Queue a request and return at once. An invalid one raises `RequestError` here.

        `max_tokens` is clamped to the room left in the context. With no seed, each request draws
        a fresh one.
        """
        sampling = Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=secrets.randbits(64) if seed is None else seed,
            logprobs=logprobs,
        )
        return self._engine.submit(
            token_ids, sampling, max_tokens=max_tokens, ignore_eos=ignore_eos
        )

    def logits(self, token_ids: Iterable[SupportsIndex], chunk: int | None = None) -> Tensor:
        """Run a fresh sequence, at most `chunk` tokens a step. Returns f32 [n, vocab] on the CPU."""
        import torch

        return torch.cat(self._engine.logits(token_ids, chunk))

    def peak_bytes(self) -> int:
        """The most memory that the process has held on the model's device."""
        return self._stage.peak_bytes()

    def close(self) -> None:
        """Fail the open requests, stop the engine's thread and free the memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
