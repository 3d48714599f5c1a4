"""The flags that load a model, made from the table of options and passed on to `finback.load`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import finback
from finback.cli.terminal import progress_bars
from finback.core.user_input import path_name
from finback.planner.options import DEFAULT_ADDRESS, OPTIONS, Options, flag_of, is_off_by_default

if TYPE_CHECKING:
    from finback.api import Model

LOADING_FLAGS = frozenset(name for name, option in OPTIONS.items() if option.has_flag)
NODE_FLAGS = frozenset(name for name in LOADING_FLAGS if OPTIONS[name].scope == "node")


def add_model_flags(
    parser: argparse.ArgumentParser, names: Collection[str] = LOADING_FLAGS
) -> None:
    """Add MODEL and the flags of the named options."""
    _add_model_argument(parser)
    add_option_flags(parser, names)


def add_option_flags(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """Add the flags of the named options, under their headings and in the table's order."""
    groups = {}
    for name, option in OPTIONS.items():
        if name not in names:
            continue
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        group, spellings = groups[option.group], (flag_of(name), *option.aliases)
        if name == "devices":  # ds4's flag sets the same option, but in a syntax of its own
            either = group.add_mutually_exclusive_group()
            either.add_argument(*spellings, **_argparse_settings(name))
            either.add_argument(
                "--gpu-devices", dest=name, type=_gpu_numbers, metavar="N,N", help="GPUs by number"
            )
        else:
            group.add_argument(*spellings, **_argparse_settings(name))


def _argparse_settings(name: str) -> dict[str, Any]:
    option = OPTIONS[name]
    settings = {"dest": name, "default": getattr(Options, name), "help": option.help}
    if option.default_help:
        settings["help"] += f" (default: {option.default_help})"
    if option.is_switch:
        return settings | {"action": "store_true" if is_off_by_default(name) else "store_false"}
    settings |= {"type": option.from_text, "metavar": option.metavar, "choices": option.choices}
    if isinstance(option.metavar, tuple):
        settings["nargs"] = len(option.metavar)
    if option.repeatable:
        settings |= {"action": "append", "default": []}
    return settings


def _gpu_numbers(text: str) -> str:
    return ",".join(f"cuda:{number.strip()}" for number in text.split(","))


def _add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "model", nargs="?", type=path_name, metavar="MODEL", help="a path, a pulled name or 'demo'"
    )
    which.add_argument(
        "-m", "--model", dest="model_flag", type=path_name, metavar="MODEL", help="the same"
    )


def add_coordinator_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--coordinator",
        nargs=2,
        metavar=("HOST", "PORT"),
        help="for a worker: its coordinator's --listen (default: {} {})".format(*DEFAULT_ADDRESS),
    )


def given_flags(
    args: argparse.Namespace, add_flags: Callable[[argparse.ArgumentParser], None]
) -> list[str]:
    """List the flags that `add_flags` declares and that `args` has away from their defaults.

    Variables do not count, since one environment may serve several commands.
    """
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return [
        flag_of(name) if name in OPTIONS else "--" + name.replace("_", "-")
        for name, default in vars(parser.parse_args([])).items()
        if getattr(args, name) != default and name not in getattr(args, "from_variables", ())
    ]


def model_path(args: argparse.Namespace) -> str:
    path: str = args.model if args.model_flag is None else args.model_flag
    return path


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """Collect a command's loading flags, as keywords of `finback.load` or of `Options`."""
    return {name: getattr(args, name) for name in OPTIONS if name in args}


def load_model(args: argparse.Namespace, other: str | None = None) -> Model:
    """Load the command's model with its flags, or with the same flags an `other` one."""
    with progress_bars() as progress:
        return finback.load(other or model_path(args), **load_options(args), progress=progress)
