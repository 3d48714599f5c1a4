"""A byte-level BPE vocabulary, as read from a model's file."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...] = field(repr=False)  # by id; ordinary ones in GPT-2's byte alphabet
    merges: tuple[str, ...] = field(repr=False)  # "left right", the earliest to apply first
    token_types: tuple[int, ...] = field(repr=False)  # 1 ordinary, 3 control, 4 user-defined
    bos: int
    eos: int
