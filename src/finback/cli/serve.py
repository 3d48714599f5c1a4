"""Serve the OpenAI API over HTTP."""

import argparse

from finback.cli.flags import add_model_flags, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", metavar="H", help="address (127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, metavar="P", help="0 takes any (8000)")
    group.add_argument("--api-key", metavar="K", help="required of clients, except on /health")


def execute(args: argparse.Namespace) -> int:
    from finback.server.run import serve

    serve(lambda: load_model(args), host=args.host, port=args.port, api_key=args.api_key)
    return 0
