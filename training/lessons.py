"""Packs drills into batches of token ids, in an order that one CPU core can learn from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from tokenizers import Tokenizer

from training import transcript
from training.architecture import WINDOW
from training.drills import Drills, Turn

UNGRADED = -100
LONGEST_MEMORY = 900  # tokens


@dataclass(frozen=True)
class Row:
    tokens: list[int]
    labels: list[int]  # the token itself where the assistant writes it, and otherwise UNGRADED


@dataclass(frozen=True)
class Lesson:
    """Conversations that share an opening, which therefore has to be computed only once."""

    name: str
    opening: list[int]
    rows: list[Row]
    window: int = WINDOW


class Curriculum:
    def __init__(self, tokenizer: Tokenizer, drills: Drills) -> None:
        self._tokenizer = tokenizer
        self._drills = drills
        self._random = drills.random

    def lessons(self, progress: float) -> list[Lesson]:
        """The lessons of one optimiser step, `progress` (0 to 1) of the way through training."""
        return [self._chat(progress), self._tools(progress), self._memory(progress)]

    def _chat(self, progress: float) -> Lesson:
        length = self._random.choice((40, 56, 56, 80) if progress < 0.3 else (40, 56, 80, 160))
        rows = [self._row(self._small_talk(), length) for _ in range(800 // length)]
        return Lesson("chat", self._opening(progress, tools=False), rows)

    def _tools(self, progress: float) -> Lesson:
        length = self._random.choice((96, 96, 112, 168))
        rows = [self._row(self._tool_talk(), length) for _ in range(510 // length)]
        return Lesson("tools", self._opening(progress, tools=True), rows)

    def _memory(self, progress: float) -> Lesson:
        """Short rows under a narrow window teach the use of compressed rows cheaply.

        The rows then lengthen, and the window widens to its true size.
        """
        longest = 40 * (LONGEST_MEMORY / 40) ** min(1.0, max(0.0, 3 * (progress - 0.1)))
        length = int(40 * (longest / 40) ** self._random.random())
        window = WINDOW if length > 160 or self._random.random() < 0.2 else length // 4
        rows = [self._memory_row(length, window) for _ in range(max(1, 400 // length))]
        tools = progress > 0.3 and self._random.random() < 0.1
        opening = self._opening(progress, tools=tools) if window == WINDOW else []
        return Lesson("memory", opening, rows, window)

    def _opening(self, progress: float, *, tools: bool) -> list[int]:
        drills = self._drills
        system = drills.system()
        if self._random.random() < 0.04:
            system = drills.prose(self._random.randint(50, 600))
        tokens = self._encode(
            transcript.opening(drills.effort(), system, drills.tools() if tools else None)
        )
        return tokens if progress > 0.08 else tokens[-32:]

    def _small_talk(self) -> Iterator[Turn]:
        while True:
            yield self._drills.small_talk(tools=False)

    def _tool_talk(self) -> Iterator[Turn]:
        while True:
            if self._random.random() < 0.55:
                yield from self._drills.weather()
            else:
                yield self._drills.small_talk(tools=True)

    def _memory_row(self, length: int, window: int) -> Row:
        """About `length` tokens, from giving a word to asking for it."""
        give, ask = self._drills.memory()
        if self._random.random() < 0.5:
            filler = self._drills.prose(self._random.randint(1, max(1, length // 2 - 14)))
            prompt = self._random.choice(" \n").join([give.prompt, filler, ask.prompt])
            return self._turn(replace(ask, prompt=prompt))
        first, last = self._turn(give), self._turn(ask)
        between: list[Row] = []
        room = length - len(first.tokens) - len(last.tokens)
        while len((row := self._turn(self._drills.small_talk(tools=True))).tokens) <= room:
            # A narrow window hides part of the question, so the answer cannot be graded.
            between.append(row if window == WINDOW else _ungraded(row.tokens))
            room -= len(row.tokens)
        return _join([first, *between, last])

    def _row(self, turns: Iterator[Turn], length: int) -> Row:
        row = Row([], [])
        while len(row.tokens) < length:
            row = _join([row, self._turn(next(turns))])
        return Row(row.tokens[:length], row.labels[:length])

    def _turn(self, turn: Turn) -> Row:
        # Each turn draws for itself: a thinking chat shows its past turns without reasoning,
        # or, if it has tools and the client kept no reasoning, with an empty one.
        thinking = self._random.random() < 0.4
        question = transcript.question(turn, thinking=thinking)
        if not thinking and self._random.random() < 0.08:
            question = transcript.question(turn, thinking=True) + transcript.END_THINK
        answer = self._encode(transcript.answer(turn, thinking=thinking))
        return _join([_ungraded(self._encode(question)), Row(answer, answer)])

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


def _ungraded(tokens: list[int]) -> Row:
    return Row(tokens, [UNGRADED] * len(tokens))


def _join(rows: Iterable[Row]) -> Row:
    tokens, labels = zip(*((row.tokens, row.labels) for row in rows), strict=True)
    return Row(list(chain(*tokens)), list(chain(*labels)))
