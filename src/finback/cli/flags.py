"""The flags that load a model, and their meaning as arguments of the Python API."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

import finback
from finback.cli.terminal import progress_bars
from finback.core.placement import BackendName, ColdExperts
from finback.planner.options import DEFAULT_DISK_SPACE_MB, LoadOptions
from finback.remote.secret import DEFAULT_SECRET_FILE
from finback.remote.settings import (
    DEFAULT_ADDRESS,
    DEFAULT_GRACE_SECONDS,
    ClusterSettings,
    check_address,
)

if TYPE_CHECKING:
    from finback.api import Model


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def path_name(text: str) -> str:
    """An empty one, as an unset variable leaves it, would mean the working directory."""
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def _gpu_numbers(text: str) -> str:
    return ",".join(f"cuda:{number.strip()}" for number in text.split(","))


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_node_flags(parser)
    add_draft_flag(parser)
    add_speculation_switch(parser)
    add_coordinating_flags(parser)


def add_speculation_switch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-speculation",
        dest="speculation",
        action="store_false",
        default=None,
        help="verify no drafts, not even those of prompt lookup",
    )


def add_draft_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        "--mtp",
        type=path_name,
        metavar="FILE",
        help="a DSpark or MTP drafter: a file, a pulled name, or a checkpoint that includes one",
    )


def add_coordinating_flags(parser: argparse.ArgumentParser) -> None:
    """Those of the process that runs the engine, with or without workers."""
    parser.add_argument(
        "--max-streams", type=positive, metavar="N", help="most sequences running at once"
    )
    _add_cache_flags(parser)
    group = parser.add_argument_group("coordinator of a cluster")
    group.add_argument(
        "--listen",
        nargs=2,
        metavar=("HOST", "PORT"),
        help="where workers join (default: {} {})".format(*DEFAULT_ADDRESS),
    )
    group.add_argument(
        "--workers",
        type=positive,
        metavar="N",
        help="how many to wait for (default: enough to cover the layers, or 1 without --layers)",
    )
    group.add_argument(
        "--spawn-worker",
        "--target-shard-ipc-bin",
        type=path_name,
        action="append",
        default=[],
        metavar="PATH",
        help="start a worker with another environment's finback; may be repeated",
    )
    group.add_argument(
        "--worker-grace",
        type=float,
        default=DEFAULT_GRACE_SECONDS,
        metavar="S",
        help="seconds that open requests wait for a lost worker's replacement (%(default)g)",
    )
    group.add_argument(
        "--dist-activation-bits",
        type=int,
        choices=(32, 16),
        default=32,
        help="16 halves the traffic between nodes, and changes results slightly (32)",
    )


def _add_cache_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prefix cache")
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="read every prompt from its start",
    )
    group.add_argument(
        "--kv-ram",
        metavar="GIB",
        help="most RAM for the cache, within --host-ram (auto: half of what is spare, up to 32)",
    )
    group.add_argument(
        "--kv-disk-dir",
        "--kv-cache-dir",
        type=path_name,
        metavar="DIR",
        help="also keep it here, across restarts",
    )
    group.add_argument(
        "--kv-disk-space-mb",
        type=positive,
        metavar="N",
        help=f"most MiB that it takes there ({DEFAULT_DISK_SPACE_MB})",
    )


def add_coordinator_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--coordinator",
        nargs=2,
        metavar=("HOST", "PORT"),
        help="for a worker: its coordinator's --listen (default: {} {})".format(*DEFAULT_ADDRESS),
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "model", nargs="?", type=path_name, metavar="MODEL", help="a path, a pulled name or 'demo'"
    )
    which.add_argument(
        "-m", "--model", dest="model_flag", type=path_name, metavar="MODEL", help="the same"
    )


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    """Those that a worker has too."""
    group = parser.add_argument_group("placement")
    group.add_argument(
        "--ctx",
        "--max-ctx",
        type=positive,
        metavar="N",
        help="longest sequence (default: 131072, or less if that is all that fits)",
    )
    group.add_argument(
        "--chunk", "--prefill-chunk", type=positive, metavar="N", help="most tokens in a step"
    )
    devices = group.add_mutually_exclusive_group()
    devices.add_argument(
        "--devices",
        "--target-device",
        "--target-devices",
        metavar="D,D",
        help="cuda:N, hip:N or cpu, in layer order "
        "(default: the best GPU if it holds the model, else all GPUs, else the CPU)",
    )
    devices.add_argument(
        "--gpu-devices", dest="devices", type=_gpu_numbers, metavar="N,N", help="GPUs by number"
    )
    group.add_argument(
        "--split",
        "--target-layer-split",
        metavar="S,S",
        help="each device's share of the layers (default: by memory)",
    )
    group.add_argument(
        "--gpu-vram",
        metavar="GIB[,GIB]",
        help="most memory that the process takes on each GPU (auto: what is free)",
    )
    group.add_argument(
        "--host-ram",
        metavar="GIB",
        help="most RAM that the process holds (auto: what is free, less some for other programs)",
    )
    group.add_argument(
        "--pinned-ram", metavar="GIB", help="most RAM that is pinned for cold experts (auto)"
    )
    group.add_argument(
        "--cold-experts",
        choices=get_args(ColdExperts),
        help="cpu: the CPU computes some while the GPU fetches the rest; changes results slightly "
        "(gpu)",
    )
    group.add_argument(
        "--expert-profile",
        type=path_name,
        metavar="FILE",
        help="remembers the hot experts: read at the start if it exists, written at the end",
    )
    group.add_argument(
        "--backend",
        choices=get_args(BackendName),
        help="default: triton on a GPU and cpu on the CPU; reference is plain torch",
    )

    group = parser.add_argument_group("node of a cluster")
    group.add_argument(
        "--layers",
        metavar="FIRST:LAST",
        help="this node's layers, inclusive, such as 0:21 or 22:output (default: by speed)",
    )
    group.add_argument(
        "--secret-file",
        type=path_name,
        metavar="FILE",
        help="the secret that nodes share; a coordinator generates a missing one "
        f"(default: none on loopback, and beyond it {DEFAULT_SECRET_FILE})",
    )


def given_flags(
    args: argparse.Namespace, *adders: Callable[[argparse.ArgumentParser], None]
) -> list[str]:
    """Of the flags that `adders` declare, those that are not at their defaults."""
    parser = argparse.ArgumentParser()
    for add in adders:
        add(parser)
    return [
        ("--no-" if getattr(args, name) is False else "--") + name.replace("_", "-")
        for name, default in vars(parser.parse_args([])).items()
        if getattr(args, name) != default
    ]


def model_path(args: argparse.Namespace) -> str:
    path: str = args.model if args.model_flag is None else args.model_flag
    return path


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        field.name: getattr(args, field.name) for field in fields(LoadOptions) if field.name in args
    }


def cluster_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {field.name: getattr(args, field.name) for field in fields(ClusterSettings)}
    if args.listen:
        options["listen"] = check_address("--listen", args.listen)
    return options


def load_model(args: argparse.Namespace) -> Model:
    with progress_bars() as progress:
        return finback.load(
            model_path(args),
            **load_options(args),
            **cluster_options(args),
            expert_profile=args.expert_profile,
            progress=progress,
        )
