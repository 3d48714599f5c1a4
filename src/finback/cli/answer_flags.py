"""The flags that shape an answer, for `run` and `chat`. `serve` shares those for thinking."""

import argparse

from finback.chat.formats import EFFORT_NUMBERS
from finback.core.user_input import positive

_EFFORTS = {str(effort): effort for effort in ("low", "high", "max", *EFFORT_NUMBERS)}


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("answers")
    group.add_argument("--system", metavar="TEXT", help="a system message")
    group.add_argument(
        "-n",
        "--max-tokens",
        type=positive,
        metavar="N",
        help="most tokens in an answer, thinking included (default: the rest of the context)",
    )
    group.add_argument(
        "--temp", "--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (1)"
    )
    group.add_argument("--top-k", type=int, default=0, metavar="K", help="0 keeps all (0)")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P", help="1 keeps all (1)")
    group.add_argument("--min-p", type=float, default=0.0, metavar="P", help="0 keeps all (0)")
    group.add_argument("--seed", type=int, metavar="S", help="makes an answer repeatable")
    add_thinking_flags(group)


def add_thinking_flags(group: argparse._ArgumentGroup) -> None:
    thinking = group.add_mutually_exclusive_group()
    thinking.add_argument("--no-think", action="store_true", help="answer without thinking first")
    thinking.add_argument(
        "--effort",
        type=_effort,
        choices=tuple(_EFFORTS.values()),
        metavar="E",
        help="how hard to think: low, high, max or, for V4.1, 1 to 100 (high)",
    )


def _effort(text: str) -> object:
    """Parse an effort. For a wrong one, argparse would list a hundred choices."""
    if text not in _EFFORTS:
        raise argparse.ArgumentTypeError(f"must be low or high or max, or 1 to 100, not {text!r}")
    return _EFFORTS[text]
