"""A conversation on the terminal, for `run` and `chat`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from finback.chat.reply import Content, Delta, Reasoning, Reply
from finback.cli.inputs import typed_text
from finback.cli.terminal import note, show
from finback.core.sampling import Sampling

if TYPE_CHECKING:
    from finback.api import Model, TextOptions
    from finback.engine.generation import Generation


class TerminalChat:
    """The turns of one chat so far, with the flags that shape each answer."""

    def __init__(self, args: argparse.Namespace) -> None:
        # The values are checked here, so that a mistyped one does not cost a load.
        Sampling(temperature=args.temp, top_k=args.top_k, top_p=args.top_p, min_p=args.min_p)
        self._options: TextOptions = {
            "max_tokens": args.max_tokens,
            "temperature": args.temp,
            "top_k": args.top_k,
            "top_p": args.top_p,
            "min_p": args.min_p,
            "seed": args.seed,
        }
        self._thinking: bool = not args.no_think
        self._effort: str | int | None = args.effort
        system = typed_text("--system", args.system or "")
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, model: Model, text: str) -> None:
        """Print the answer as it comes. A turn that fails or is interrupted is not remembered."""
        question = {"role": "user", "content": text}
        with model.chat(
            [*self._system, *self._turns, question],
            thinking=self._thinking,
            effort=self._effort,
            **self._options,
        ) as stream:
            deltas: list[Delta] = []
            for delta in stream:
                if isinstance(delta, Reasoning):
                    note(delta.text, end="")
                elif isinstance(delta, Content):
                    _end_thinking(deltas)
                    show(delta.text)
                deltas.append(delta)
        _end_thinking(deltas)
        show("\n")
        reply = Reply.join(deltas)
        if stream.finish_reason == "length":
            note(_cut_off(stream.generation, model.ctx, reply), style="yellow")
        note(_timings(stream.generation))
        self._turns += [question, reply.message()]


def _end_thinking(shown: list[Delta]) -> None:
    if shown and isinstance(shown[-1], Reasoning):
        note("\n")


def _cut_off(generation: Generation, ctx: int, reply: Reply) -> str:
    full = generation.prompt_tokens + generation.completion_tokens >= ctx
    advice = "Raise --ctx" if full else "Raise -n"
    if reply.reasoning and not reply.content:
        return f"The limit came while the model was still thinking. {advice} or pass --no-think."
    return f"The answer was cut off at the limit. {advice}."


def _timings(generation: Generation) -> str:
    first, last = generation.sampled_at[0], generation.sampled_at[-1]
    cached = f" ({generation.cached_tokens} cached)" if generation.cached_tokens else ""
    text = (
        f"prompt: {generation.prompt_tokens} tokens{cached} "
        f"in {first - generation.submitted_at:.2f} s; "
        f"answer: {generation.completion_tokens} tokens"
    )
    if last > first:
        text += f" at {(generation.completion_tokens - 1) / (last - first):.1f} tokens/s"
    return text
