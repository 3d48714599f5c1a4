"""The published figures of common GPUs, for planning without one and for estimating speed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from finback.core.units import GB, GIB

# What copies from pinned memory reach. PCIe 5.0 x16 is measured, and the others are in proportion.
PCIE_5_X16 = 51 * GB
PCIE_4_X16 = PCIE_5_X8 = PCIE_5_X16 / 2
PCIE_4_X8 = PCIE_5_X16 / 4

_BRANDS = re.compile(r"nvidia|geforce|amd|radeon|graphics|generation|workstation|edition|[^a-z0-9]")


@dataclass(frozen=True)
class CardSpec:
    """The published figures of a kind of GPU. One that is sold in two sizes has the larger."""

    name: str
    architecture: str
    gibibytes: int
    gigabytes_a_second: int  # of its memory
    teraflops: int  # of dense f16 products that are summed in f32
    bus: float | None  # bytes a second; None if its memory is the host's RAM
    aliases: tuple[str, ...] = ()  # what drivers call it, where that is not its name

    @property
    def memory(self) -> int:
        return self.gibibytes * GIB

    @property
    def bandwidth(self) -> float:
        return self.gigabytes_a_second * GB

    @property
    def flops(self) -> float:
        return self.teraflops * 1e12


_CARDS = (
    CardSpec("RTX 3060", "sm_86", 12, 360, 25, PCIE_4_X16),
    CardSpec("RTX 3080", "sm_86", 12, 912, 61, PCIE_4_X16),
    CardSpec("RTX 3080 Ti", "sm_86", 12, 912, 68, PCIE_4_X16),
    CardSpec("RTX 3090", "sm_86", 24, 936, 71, PCIE_4_X16),
    CardSpec("RTX 3090 Ti", "sm_86", 24, 1008, 80, PCIE_4_X16),
    CardSpec("RTX 4060 Ti", "sm_89", 16, 288, 44, PCIE_4_X8),
    CardSpec("RTX 4070", "sm_89", 12, 504, 58, PCIE_4_X16),
    CardSpec("RTX 4070 Super", "sm_89", 12, 504, 71, PCIE_4_X16),
    CardSpec("RTX 4070 Ti", "sm_89", 12, 504, 80, PCIE_4_X16),
    CardSpec("RTX 4070 Ti Super", "sm_89", 16, 672, 88, PCIE_4_X16),
    CardSpec("RTX 4080", "sm_89", 16, 717, 97, PCIE_4_X16),
    CardSpec("RTX 4080 Super", "sm_89", 16, 736, 104, PCIE_4_X16),
    CardSpec("RTX 4090", "sm_89", 24, 1008, 165, PCIE_4_X16),
    CardSpec("RTX 5060 Ti", "sm_120", 16, 448, 48, PCIE_5_X8),
    CardSpec("RTX 5070", "sm_120", 12, 672, 62, PCIE_5_X16),
    CardSpec("RTX 5070 Ti", "sm_120", 16, 896, 88, PCIE_5_X16),
    CardSpec("RTX 5080", "sm_120", 16, 960, 113, PCIE_5_X16),
    CardSpec("RTX 5090", "sm_120", 32, 1792, 210, PCIE_5_X16),
    CardSpec("RTX A6000", "sm_86", 48, 768, 155, PCIE_4_X16),
    CardSpec("RTX 6000 Ada", "sm_89", 48, 960, 364, PCIE_4_X16),
    CardSpec("RTX PRO 6000", "sm_120", 96, 1792, 504, PCIE_5_X16, ("RTX PRO 6000 Blackwell",)),
    CardSpec("L40S", "sm_89", 45, 864, 366, PCIE_4_X16),
    CardSpec("A100", "sm_80", 80, 2039, 312, PCIE_4_X16, ("A100-SXM4-80GB",)),
    CardSpec("H100", "sm_90", 79, 3352, 989, PCIE_5_X16, ("H100 80GB HBM3",)),
    CardSpec("H200", "sm_90", 139, 4800, 989, PCIE_5_X16),
    CardSpec("RX 7900 XTX", "gfx1100", 24, 960, 123, PCIE_4_X16),
    CardSpec("DGX Spark", "sm_121", 122, 273, 125, None, ("GB10",)),
    CardSpec("Strix Halo", "gfx1151", 120, 256, 59, None, ("8060S",)),
)


def _plain(name: str) -> str:
    return _BRANDS.sub("", name.lower())


CARDS: Mapping[str, CardSpec] = {_plain(card.name): card for card in _CARDS}
"""Each card by the name that `--assume` takes."""

_BY_ANY_NAME = {**CARDS, **{_plain(alias): card for card in _CARDS for alias in card.aliases}}


def find_card(name: str) -> CardSpec | None:
    """Return the card that a user or a driver names. A laptop's GPU is not its namesake."""
    return _BY_ANY_NAME.get(_plain(name))
