"""The expert profile: a file of how often each expert was used, so that offload restarts warm.

The file is JSON: {"format": "finback-expert-profile", "version": 1, "layers": {identity: counts}}.
A layer is named by the identity of its weights, so one file can serve several models and any
placement, and never misleads another checkpoint. The counts rank a layer's experts, and that order
fills every tier: the GPU, then RAM.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from finback.core.errors import OptionError
from finback.core.files import replacing
from finback.core.user_input import cache_folder

FORMAT = "finback-expert-profile"
VERSION = 1
MAX_BYTES = 2**24
MAX_USES = 2**20  # of a layer's experts together, as they are read; so old habits fade

_log = logging.getLogger(__name__)


def default_profile() -> Path | None:
    """The profile in the user's cache folder, or None after a warning if it cannot be used.

    Nobody has asked for this file, so it never stops a model from loading.
    """
    path = cache_folder() / "expert-profile.json"
    try:
        if not path.is_absolute():
            raise OptionError(f"{path.parent} is not an absolute path.")
        path.parent.mkdir(parents=True, exist_ok=True)
        read_profile(path)
    except (OSError, OptionError) as error:
        _log.warning("The use of experts will not be remembered: %s", error)
        return None
    return path


def faded(uses: list[int]) -> list[int]:
    """A layer's stored counts, scaled down to `MAX_USES` in all if they are more."""
    total = sum(uses)
    return uses if total <= MAX_USES else [use * MAX_USES // total for use in uses]


def read_profile(path: Path) -> dict[str, list[int]]:
    """The uses of each expert by layer identity, or none if there is no file yet.

    A file that is not a profile is refused, so that it is never overwritten.
    """
    try:
        if not path.exists() and path.parent.is_dir():
            return {}
        with path.open("rb") as file:
            document = json.loads(file.read(MAX_BYTES))
    except OSError as error:
        raise OptionError(f"Cannot use the expert profile {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise OptionError(f"{path} is not an expert profile. Name another file, or delete it.")
    if document.get("version") != VERSION:
        raise OptionError(f"The expert profile {path} was written by a newer finback.")
    layers = document.get("layers")
    if not isinstance(layers, dict) or not all(map(_are_counts, layers.values())):
        raise OptionError(f"The expert profile {path} is damaged. Delete it to start afresh.")
    return layers


def update_profile(path: Path, layers: Mapping[str, list[int]]) -> None:
    """Replace these layers' counts and keep the others'. A failure is only logged."""
    target = path.resolve()
    try:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "layers": {**read_profile(path), **layers},
        }
        with replacing(target) as partial:
            partial.write_text(json.dumps(document))
    except (OSError, OptionError) as error:
        _log.warning("The expert profile was not saved: %s", error)


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**62 for n in value)
