"""What finback remembers of a card: its choice of kernels, and the checks that it has passed.

A record is a JSON file in the user's cache folder. It holds for one model of card with one driver,
torch, Triton and source of the kernels, which its name sums up. Losing it costs only a new check.
"""

import hashlib
import json
import logging
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from finback import ops
from finback.core.files import replacing
from finback.core.placement import KernelChoice, KernelSet
from finback.core.user_input import cache_folder
from finback.doctor.install import probe_drivers

FORMAT = "finback-card"
VERSION = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Card:
    """A model of GPU, with all of the software that decides what its kernels compute."""

    name: str
    driver: str
    torch: str
    triton: str
    source: str  # a digest of the kernels
    hip: bool

    @classmethod
    def of(cls, device: str) -> "Card | None":
        """The card of a device, or None for the CPU."""
        if device == "cpu":
            return None
        import torch
        import triton

        hip = bool(torch.version.hip)
        files = sorted(Path(ops.__file__).parent.glob("triton/**/*.py"))
        return cls(
            name=torch.cuda.get_device_name(device),
            # AMD's driver comes with the kernel.
            driver=platform.release() if hip else probe_drivers().nvidia_version or "unknown",
            torch=str(torch.__version__),
            triton=triton.__version__,
            source=digest(*(file.read_bytes() for file in files)),
            hip=hip,
        )

    @property
    def path(self) -> Path:
        return cache_folder() / "cards" / f"{digest(self)}.json"


@dataclass(frozen=True)
class Record:
    """A card's choice of kernels, and a digest for each check that this choice has passed."""

    choice: KernelChoice = field(default_factory=KernelChoice)
    passed: frozenset[str] = frozenset()
    fault: str = ""  # of the last fallback, if the full check found no right kernels
    # What the full check found wrong with expert offload, by the value of `--cold-experts`.
    offload_faults: Mapping[str, str] = field(default_factory=dict)

    def choosing(self, choice: KernelChoice) -> "Record":
        return self if choice == self.choice else replace(self, choice=choice, passed=frozenset())

    def passing(self, *checks: str) -> "Record":
        return replace(self, passed=self.passed.union(checks))


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def read_record(card: Card) -> Record:
    """A card's record, or a blank one if it has none that can be read."""
    try:
        return _parse(json.loads(card.path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except (OSError, ValueError) as error:
        _log.warning("Ignoring %s: %s", card.path, error)
        return Record()


def write_record(card: Card, record: Record) -> None:
    """Replace a card's record in one step. Raises `OSError`."""
    fields = {"format": FORMAT, "version": VERSION, "card": asdict(card), **asdict(record.choice)}
    fields |= {"passed": sorted(record.passed), "fault": record.fault}
    fields["offload_faults"] = dict(record.offload_faults)
    card.path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(card.path) as partial:
        partial.write_text(json.dumps(fields, indent=1))


def remember(card: Card, record: Record) -> None:
    """Write a record if that is possible. Nobody has asked for it, so it never stops a load."""
    try:
        write_record(card, record)
    except OSError as error:
        _log.warning("The check of %s will not be remembered: %s", card.name, error)


def _parse(fields: Any) -> Record:
    match fields:
        case {"kernels": kernels, "settings": dict(settings), "passed": list(passed)} if (
            (fields.get("format"), fields.get("version")) == (FORMAT, VERSION)
            and kernels in get_args(KernelSet)
            and isinstance(fault := fields.get("fault", ""), str)
            and isinstance(offload_faults := fields.get("offload_faults", {}), dict)
            and all(isinstance(each, dict) for each in settings.values())
            and all(isinstance(n, int) for each in settings.values() for n in each.values())
        ):
            choice = KernelChoice(kernels, settings)
            return Record(choice, frozenset(map(str, passed)), fault, offload_faults)
    raise ValueError("it is not the record of a card")
