"""The sizes and times of a request's generations, for its reply and for the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from finback.engine.generation import Generation


@dataclass(frozen=True, kw_only=True)
class Timings:
    """A request's tokens and times so far. Counts are sums over its sequences."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those that the prefix cache held
    completion_tokens: int
    first_token_at: float | None  # by `perf_counter`
    prompt_s: float  # from submission until every sequence has a token, so it includes the queue
    decode_s: float  # from the first token to the last
    decode_tok_s: float | None  # of one sequence, after its first token

    @classmethod
    def of(cls, generations: Sequence[Generation]) -> Self:
        # Copied, since the engine may still add a token or two after a cancellation.
        times = [list(each.sampled_at) for each in generations if each.sampled_at]
        firsts = [each[0] for each in times]
        gaps = sum(len(each) - 1 for each in times)
        gaps_s = sum(each[-1] - each[0] for each in times)
        return cls(
            prompt_tokens=sum(each.prompt_tokens for each in generations),
            cached_tokens=sum(each.cached_tokens for each in generations),
            completion_tokens=sum(map(len, times)),
            first_token_at=min(firsts, default=None),
            prompt_s=max(firsts) - generations[0].submitted_at if times else 0.0,
            decode_s=max(each[-1] for each in times) - min(firsts) if times else 0.0,
            decode_tok_s=gaps / gaps_s if gaps_s else None,
        )

    def document(self) -> dict[str, float]:
        """Return the `timings` of a reply, under llama.cpp's names. An unknown rate is 0."""
        prefilled = self.prompt_tokens - self.cached_tokens
        prompt_rate = prefilled / self.prompt_s if self.prompt_s else 0.0
        decode_rate = self.decode_tok_s or 0.0
        return {
            "cache_n": self.cached_tokens,
            **_phase("prompt", prefilled, self.prompt_s, prompt_rate),
            **_phase("predicted", self.completion_tokens, self.decode_s, decode_rate),
        }


def _phase(name: str, tokens: int, seconds: float, rate: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 / rate, 3) if rate else 0.0,
        f"{name}_per_second": round(rate, 3),
    }
