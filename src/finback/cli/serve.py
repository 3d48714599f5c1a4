"""Serve the OpenAI and Anthropic APIs, and a page to chat and watch."""

import argparse

from finback.cli import worker
from finback.cli.flags import add_model_flags, add_role_flags, load_model
from finback.core.errors import OptionError
from finback.core.paths import expand_home
from finback.server.settings import Settings

_LONGEST_KEY = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_role_flags(parser)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", metavar="H", help="address (127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, metavar="P", help="0 takes any (8000)")
    key = group.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="K", help="required of clients, except on /health")
    key.add_argument("--api-key-file", metavar="FILE", help="the same, and hidden from `ps`")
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


def execute(args: argparse.Namespace) -> int:
    if args.role == "worker":
        return worker.execute(args)

    from finback.server.run import serve

    serve(lambda: load_model(args), _settings(args), host=args.host, port=args.port)
    return 0


def _settings(args: argparse.Namespace) -> Settings:
    return Settings(
        api_key=args.api_key if args.api_key_file is None else _read_key(args.api_key_file),
        allowed_hosts=tuple(args.allowed_host),
        cors_origins=tuple(args.cors_origin),
        max_queue=args.max_queue,
        drain_s=args.drain_timeout,
    )


def _read_key(name: str) -> str:
    try:
        path = expand_home(name)
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_KEY + 1)
    except OSError as error:
        raise OptionError(f"Cannot read --api-key-file {name}: {error.strerror}.") from None
    if len(text) > _LONGEST_KEY:
        raise OptionError(f"--api-key-file {name} is too long. It should hold only the key.")
    return text.strip()
