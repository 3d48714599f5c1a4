"""Parses `--assume`, which describes a machine to plan for in place of this one."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from finback.core.errors import OptionError
from finback.core.placement import LOCAL
from finback.core.units import GB, GIB
from finback.core.user_input import parse_number, size_in_bytes, torch_spelling
from finback.hardware.cards import CARDS, find_card
from finback.hardware.devices import Gpu, Hardware

ASSUMED_HOST_BYTES = 128 * GIB
_RATES = {"disk": "GB/s, such as 3.5", "bus": "GB/s, such as 12", "cores": "cores, such as 8"}


def assume(entries: Sequence[str]) -> Hardware:
    """Describe a machine from entries such as "cuda:0=rtx3090", "cpu=128" and "disk=3.5"."""
    values = {name: value for name, value in _parse(entries).items() if name not in _RATES}
    ram = values.pop("cpu", None)
    host_free = ASSUMED_HOST_BYTES
    if ram is not None:
        host_free = size_in_bytes("--assume cpu", ram.removesuffix(":unified"))
    gpus = tuple(_assumed_gpu(device, value) for device, value in values.items())
    return with_assumed_rates(Hardware(gpus=gpus, host_free=host_free), entries)


def names_devices(entries: Sequence[str]) -> bool:
    """Return whether the entries describe another machine, and not only the rates of this one."""
    return any(name not in _RATES for name in _parse(entries))


def with_assumed_rates(hardware: Hardware, entries: Sequence[str]) -> Hardware:
    """Give a machine the rates that entries such as "disk=3.5", "bus=12" and "cores=8" name."""
    rates = {name: _rate(name, value) for name, value in _parse(entries).items() if name in _RATES}
    if "bus" in rates:
        gpus = tuple(replace(gpu, host_bandwidth=rates["bus"] * GB) for gpu in hardware.gpus)
        hardware = replace(hardware, gpus=gpus)
    if "disk" in rates:
        hardware = replace(hardware, disk_bandwidth=rates["disk"] * GB)
    return replace(hardware, cores=int(rates.get("cores", hardware.cores)))


def assume_nodes(entries: Sequence[str]) -> dict[str, Hardware]:
    """Describe the coordinator, then each worker that an entry such as "halo/hip:0=120" names."""
    nodes: dict[str, list[str]] = {LOCAL: []}
    for entry in entries:
        name, equals, value = entry.partition("=")
        node, _, device = name.rpartition("/")
        nodes.setdefault(node.strip() or LOCAL, []).append(device + equals + value)
    return {node: assume(devices) for node, devices in nodes.items()}


def _parse(entries: Sequence[str]) -> dict[str, str]:
    """Return each entry's value under its name, with devices as torch spells them."""
    values: dict[str, str] = {}
    for entry in entries:
        if not (match := re.fullmatch(r"([^=]+)=([^:]+(?::unified)?)", entry.strip())):
            raise OptionError(
                "--assume takes NAME=GIB, a card or a rate, such as cuda:0=24, cuda:0=rtx3090, "
                f"hip:0=120:unified, cpu=64 or disk=3.5, not {entry!r}."
            )
        name = match[1].strip().lower()
        try:
            name = name if name in _RATES else torch_spelling(match[1])
        except OptionError as error:
            raise OptionError(f"{error} --assume also takes disk, bus and cores.") from None
        if name in values:
            raise OptionError(f"--assume describes {name} twice. Give each name once for a node.")
        values[name] = match[2]
    return values


def _rate(name: str, value: str) -> float:
    rate = parse_number(value)
    if not 1e-3 <= rate <= 1e6 or (name == "cores" and not rate.is_integer()):
        raise OptionError(f"--assume {name} takes a number of {_RATES[name]}, not {value!r}.")
    return rate


def _assumed_gpu(device: str, value: str) -> Gpu:
    what, _, unified = value.partition(":")
    if card := find_card(what):
        if unified and card.bus:
            raise OptionError(f"The {card.name} has memory of its own. Leave out :unified.")
        name, architecture, size = card.name, card.architecture, card.memory
    elif math.isnan(parse_number(what)):
        raise OptionError(
            f"--assume {device} takes a number of GiB, such as 24, or a known card, not {what!r}. "
            f"The cards are {', '.join(CARDS)}."
        )
    else:
        name, architecture, size = "assumed", "", size_in_bytes(f"--assume {device}", what)
    return Gpu(
        device=device,
        name=name,
        architecture=architecture,
        free=size,
        total=size,
        integrated=card.bus is None if card else bool(unified),
    )
