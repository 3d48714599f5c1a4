"""Serve the OpenAI and Anthropic APIs, and a page to chat and watch."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

import finback
from finback.cli import worker
from finback.cli.answer_flags import add_thinking_flags
from finback.cli.configuration import add_config_flag
from finback.cli.flags import (
    LOADING_FLAGS,
    add_coordinator_flag,
    add_model_flags,
    add_option_flags,
    given_flags,
    load_options,
    model_path,
)
from finback.cli.inputs import file_text
from finback.cli.log_format import add_log_format_flag
from finback.cli.terminal import progress_bars
from finback.cli.tls import add_tls_flags, tls_context
from finback.core.errors import OptionError
from finback.core.progress import Progress
from finback.core.units import MIB
from finback.core.user_input import path_name, positive
from finback.planner.options import DEFAULT_ADDRESS, Options
from finback.server.keys import Keys
from finback.server.settings import Defaults, Settings

if TYPE_CHECKING:
    from finback.api import Model

MAX_KEY_FILE_BYTES = MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--role", choices=("coordinator", "worker"), help="`worker` is the same as `finback worker`"
    )
    add_coordinator_flag(parser)
    add_config_flag(parser)
    add_log_format_flag(parser)
    _add_server_flags(parser)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", metavar="H", help="address (127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, metavar="P", help="0 takes any (8000)")
    group.add_argument("--alias", metavar="NAME", help="the model's name in replies (its own)")
    key = group.add_mutually_exclusive_group()
    key.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="K",
        help="required of clients, except on /health; may be repeated",
    )
    key.add_argument(
        "--api-key-file",
        type=path_name,
        metavar="FILE",
        help="a key, or a name and a key on each line; read again on SIGHUP",
    )
    group.add_argument(
        "--allowed-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name under which a proxy offers this server; may be repeated",
    )
    group.add_argument(
        "--cors-origin",
        action="append",
        default=[],
        metavar="URL",
        help="a site whose pages may call the API, or *; may be repeated",
    )
    group.add_argument(
        "--max-queue",
        type=int,
        default=Settings.max_queue,
        metavar="N",
        help="requests that may wait for a slot before others get 429 (%(default)s)",
    )
    group.add_argument(
        "--drain-timeout",
        type=float,
        default=Settings.drain_s,
        metavar="S",
        help="seconds that open requests get after SIGTERM (%(default)s)",
    )
    add_tls_flags(parser)
    _add_default_flags(parser)


def _add_default_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("defaults for requests that give none")
    add_thinking_flags(group)
    group.add_argument("--temp", "--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="1 keeps all")
    group.add_argument("--min-p", type=float, metavar="P", help="0 keeps all")
    group.add_argument(
        "-n",
        "--max-tokens",
        type=positive,
        metavar="N",
        help="most tokens in an answer, thinking included",
    )


def _add_flags_that_workers_lack(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, LOADING_FLAGS - worker.FLAGS)
    _add_server_flags(parser)


def execute(args: argparse.Namespace) -> int:
    if args.role == "worker":
        if flags := given_flags(args, _add_flags_that_workers_lack):
            raise OptionError(f"A worker has no {' or '.join(flags)}. Only its coordinator does.")
        return worker.execute(args)
    if args.coordinator:
        raise OptionError("--coordinator is for a worker. Add --role worker, or use --listen.")
    if args.role and not args.spawn_worker:
        args.listen = args.listen or DEFAULT_ADDRESS

    from finback.server.run import serve

    serve(partial(load_model, args), _settings(args), host=args.host, port=args.port)
    return 0


def load_model(args: argparse.Namespace, watcher: Progress) -> Model:
    """Load the model, and show the progress both on stderr and to `watcher`."""
    options = load_options(args)
    if Options(**options).wants_workers:
        watcher("Waiting for workers", 0, 0)
    with progress_bars() as bars:

        def report(task: str, done: int, total: int) -> None:
            watcher(task, done, total)
            bars(task, done, total)

        return finback.load(model_path(args), **options, progress=report)


def _settings(args: argparse.Namespace) -> Settings:
    read_file = None
    if args.api_key_file is not None:
        read_file = partial(file_text, "--api-key-file", args.api_key_file, MAX_KEY_FILE_BYTES)
    return Settings(
        keys=Keys(args.api_key, read_file),
        tls=tls_context(args),
        alias=args.alias,
        defaults=Defaults(
            thinking=False if args.no_think else None,
            effort=args.effort,
            temperature=args.temp,
            top_p=args.top_p,
            min_p=args.min_p,
            max_tokens=args.max_tokens,
        ),
        allowed_hosts=tuple(args.allowed_host),
        cors_origins=tuple(args.cors_origin),
        max_queue=args.max_queue,
        drain_s=args.drain_timeout,
    )
