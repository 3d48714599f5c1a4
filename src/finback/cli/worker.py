"""Run some of a model's layers for a coordinator."""

import argparse
import os
import signal
import sys
import threading

from finback.cli.configuration import add_config_flag
from finback.cli.flags import (
    NODE_FLAGS,
    add_coordinator_flag,
    add_model_flags,
    load_options,
    model_path,
)
from finback.cli.log_format import add_log_format_flag
from finback.cli.terminal import note, progress_bars
from finback.core.user_input import check_address
from finback.planner.options import DEFAULT_ADDRESS, Options

EXIT_SECONDS = 3.0
# ds4 sizes each node by its own flags, so a worker accepts those two, which it does not obey.
FLAGS = NODE_FLAGS | {"ctx", "chunk"}
_SIZES = "A worker takes --ctx and --chunk from its coordinator. Those given here have no effect."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _SIZES
    add_model_flags(parser, FLAGS)
    add_coordinator_flag(parser)
    add_config_flag(parser)
    add_log_format_flag(parser)
    parser.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)


def execute(args: argparse.Namespace) -> int:
    from finback.weights.checkpoint import open_checkpoint
    from finback.weights.drafters.opening import with_drafter
    from finback.weights.watch import open_watched

    address = check_address("--coordinator", args.coordinator or DEFAULT_ADDRESS)
    options = Options(
        **{name: value for name, value in load_options(args).items() if name in FLAGS}
    )
    if args.ctx or args.chunk:
        note(_SIZES, style="yellow")
    checkpoint, watch = open_watched(
        lambda: with_drafter(open_checkpoint(model_path(args)), options.draft)
    )
    if getattr(args, "until_stdin_closes", False):
        threading.Thread(target=_terminate_after_stdin, daemon=True).start()

    from finback.remote.node import ThisNode
    from finback.remote.worker import Worker

    node = ThisNode(checkpoint, options)
    worker = Worker(node, address, watch)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit_in_order)
    with progress_bars() as progress:
        worker.run(progress)


def _exit_in_order(number: int, _: object) -> None:
    """Exit by unwinding, which closes the link and saves the expert profile.

    A running step may hold that up, so a timer ends the process after `EXIT_SECONDS`.
    """
    status = 130 if number == signal.SIGINT else 0
    signal.signal(number, signal.SIG_DFL)
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    sys.exit(status)


def _terminate_after_stdin() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
