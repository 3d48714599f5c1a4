"""Recorded answers, and how often a model would have chosen the same tokens.

The model is fed each recorded answer whole, so one disagreement does not spoil what follows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from finback.chat.prompt import encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.core.config import Vocabulary
from finback.core.errors import OptionError, RequestError
from finback.core.progress import Progress
from finback.core.sampling import Token

if TYPE_CHECKING:
    from finback.api import Model


class _Record(BaseModel, strict=True):
    """One line of the file of answers."""

    id: str | int | None = None
    prompt: str
    prompt_tokens: int | None = None
    text: str | None = None
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Case:
    """One recorded prompt and its answer, as token ids."""

    name: str
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class ScoredCase:
    """A case, and what the model would have chosen at each position of its answer."""

    case: Case
    chosen: list[int]  # the model's best token in the place of each of the answer's

    @property
    def misses(self) -> list[int]:
        pairs = enumerate(zip(self.chosen, self.case.answer, strict=True))
        return [index for index, (chosen, recorded) in pairs if chosen != recorded]


def read_cases(name: str, text: str, vocabulary: Vocabulary) -> list[Case]:
    """Parse the JSON lines of the file `name`. This needs no weights, so it precedes the load."""
    tokenizer, cases = Tokenizer(vocabulary), []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            cases.append(_case(_Record.model_validate_json(line), number, tokenizer, vocabulary))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise OptionError(f"Line {number} of {name} is not an answer: {cause}.") from None
        except RequestError as error:
            raise OptionError(f"Line {number} of {name} does not suit the model: {error}") from None
    if not cases:
        raise OptionError(f"{name} holds no answers.")
    return cases


def score_cases(model: Model, cases: Sequence[Case], progress: Progress) -> list[ScoredCase]:
    longest = max(cases, key=lambda case: len(case.prompt) + len(case.answer))
    needed = len(longest.prompt) + len(longest.answer) + 1
    if needed > model.ctx:
        raise OptionError(f"{longest.name} needs --ctx {needed}, and the context is {model.ctx}.")
    scored: list[ScoredCase] = []
    with ExitStack() as running:
        generations = [
            running.enter_context(
                model.submit([*case.prompt, *case.answer], max_tokens=1, prompt_logprobs=1)
            )
            for case in cases
        ]
        for case, generation in zip(cases, generations, strict=True):
            progress("Replaying answers", len(scored), len(cases))
            list(generation)  # the scores are whole once it has ended
            scores = generation.prompt_scores[-len(case.answer) :]
            scored.append(ScoredCase(case, [_best(score) for score in scores]))
    return scored


def _best(score: Token) -> int:
    best, logprob = score.alternatives[0]
    return score.id if score.logprob == logprob else best  # a tie is no disagreement


def _case(record: _Record, line: int, tokenizer: Tokenizer, vocabulary: Vocabulary) -> Case:
    messages = [{"role": "user", "content": record.prompt}]
    prompt, answer = encode_chat(tokenizer, messages, thinking=False).tokens, record.token_ids
    if record.prompt_tokens not in (None, len(prompt)):
        raise RequestError(
            f"the prompt was recorded as {record.prompt_tokens} tokens, and has {len(prompt)} here."
        )
    if not all(0 <= token < len(vocabulary.tokens) for token in answer):
        raise RequestError(f"it has token ids outside 0 to {len(vocabulary.tokens) - 1}.")
    ended = answer[-1:] == [vocabulary.eos]
    # An answer that was cut off may end in part of a character.
    spelled = tokenizer.decode(answer[:-1] if ended else answer).rstrip("\ufffd")
    if record.text is not None and record.text.rstrip("\ufffd") != spelled:
        raise RequestError("its token ids do not spell its text in this vocabulary.")
    if record.finish_reason == "stop" and not ended:
        answer = [*answer, vocabulary.eos]  # stopping was a choice too
    if not answer:
        raise RequestError("it has no tokens.")
    return Case(f"line {line}" if record.id is None else str(record.id), prompt, answer)
