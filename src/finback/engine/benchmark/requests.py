"""How the benchmarks submit their requests, and wait for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from finback.engine.generation import Generation


class Submit(Protocol):
    """The part of `Model.submit`'s signature that the benchmarks use."""

    def __call__(
        self,
        token_ids: list[int],
        /,
        *,
        max_tokens: int | None,
        temperature: float,
        top_p: float = ...,
        seed: int,
        ignore_eos: bool,
    ) -> Generation: ...


def drain(generations: Iterable[Generation]) -> None:
    """Wait for the generations to end. Raises if one failed."""
    for generation in generations:
        list(generation)
