"""Picks a command, and turns errors into one message and an exit status.

Each command is a module with `add_arguments(parser)` and `execute(args) -> int`. The first line of
its docstring is its help. Commands import the heavy libraries in `execute`, so that `--help` does
not wait for them.
"""

import argparse
import logging
from collections.abc import Sequence
from contextlib import ExitStack

from finback.cli import (
    bench,
    chat,
    check,
    doctor,
    eval,
    plan,
    pull,
    run,
    serve,
    synth,
    tune,
    worker,
)
from finback.cli.command_parser import CommandParser
from finback.cli.configuration import Configuration
from finback.cli.log_format import service_log
from finback.cli.terminal import LogHandler, show
from finback.core.errors import FinbackError
from finback.core.version import installed_version

COMMANDS = (run, chat, serve, worker, plan, bench, pull, check, eval, synth, doctor, tune)


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        version = installed_version() or "unknown: running from a source tree that is not installed"
        show(f"{version}\n")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finback",
        description="An engine and server for DeepSeek V4 Flash.",
        epilog='To try it: finback run demo -p "What is the capital of France?"',
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=CommandParser
    )
    for module in COMMANDS:
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=summary,
            allow_abbrev=False,  # an abbreviation would break when a later flag shares it
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    services = [commands.choices["serve"], commands.choices["worker"]]
    for service in services:
        service.configuration = Configuration(service, services)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, argv = build_parser(), argv or ["--help"]
    first = argv[0]
    is_own = any(flag.startswith(first) for flag in ("-h", "--help", "--version"))
    if first.startswith("-") and not is_own:  # argparse would take its value for the command
        parser.error(f"a command, such as run, chat or serve, must come before {first}")
    return parser.parse_args(argv)


def dispatch(argv: Sequence[str]) -> int:
    log = logging.getLogger("finback")
    handler = LogHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with ExitStack() as stack:
        stack.callback(log.removeHandler, handler)
        try:
            args = _parse(argv)
            if "log_format" in args:
                stack.enter_context(service_log(handler, args.log_format))
            status: int = args.execute(args)
            return status
        except FinbackError as error:
            log.error("finback: %s", error)
            return 1
        except BrokenPipeError:  # the reader has left, as `head` does
            return 141
