"""The API keys that a server takes, each with a name.

A name stands for one client in the log and the metrics, and stored responses are kept apart by it.
So a name that the server makes up is never given to another key.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence

from finback.core.errors import OptionError

MAX_KEY_LENGTH = 4096

_KEY = re.compile(r"[!-~]+")
_NAME = re.compile(r"(?!key-\d+$)\w[\w.@+-]{0,63}")
_NAMED_KEY = re.compile(r"(\S+?)(?::|\s+=)?\s+([^\s#]\S*)")
_COMMENT = re.compile(r"^#.*|\s+#(\s.*)?$")

_Entry = tuple[str | None, str]  # a name, if it has one, and a key


class Keys:
    """The keys of `--api-key` and `--api-key-file`. Any thread may look one up during a reload."""

    def __init__(
        self, given: Sequence[str] = (), read_file: Callable[[], str] | None = None
    ) -> None:
        self._given = [(None, _checked(key, "--api-key")) for key in given]
        self._read_file = read_file
        self._made_up: dict[str, str] = {}
        self._names: dict[bytes, str] = {}
        self.reload()

    def __len__(self) -> int:
        return len(self._names)

    @property
    def has_file(self) -> bool:
        return self._read_file is not None

    def reload(self) -> None:
        """Read the file again. A bad one raises `OptionError`, and leaves the keys as they were."""
        listed = _entries(self._read_file()) if self._read_file else []
        if any(name is None and self._is_leftover(key) for name, key in listed):
            raise OptionError("--api-key-file has a name without its key, or only a comment.")
        self._names = {
            _digest(key): name or self._make_up_name(key) for name, key in [*self._given, *listed]
        }

    def name_of(self, offered: Iterable[str]) -> str | None:
        """Return the name of the first offered key that is right, or None."""
        for key in offered:
            if name := self._names.get(_digest(key)):
                return name
        return None

    def _is_leftover(self, word: str) -> bool:
        """Return whether a new key without a name is what remains of a key that was taken out."""
        if not self._names or _digest(word) in self._names:
            return False
        bare = word.lstrip("#")
        return not bare or bare in self._names.values() or _digest(bare) in self._names

    def _make_up_name(self, key: str) -> str:
        return self._made_up.setdefault(key, f"key-{len(self._made_up) + 1}")


def _digest(key: str) -> bytes:
    """Hash a key, so that the time of a lookup tells nothing about the right ones."""
    return hashlib.sha256(key.encode()).digest()


def _entries(text: str) -> list[_Entry]:
    """Parse a file of keys. No error quotes it, since any word in it may be a key."""
    if len(text.split()) <= 1:  # a lone key may even start with "#"
        return [(None, _checked(text.strip(), "--api-key-file"))]
    names: dict[str, str | None] = {}
    for number, whole in enumerate(text.splitlines(), start=1):
        if not (line := _COMMENT.sub("", whole.strip())):
            continue
        place = f"line {number} of --api-key-file"
        name, key = _entry(line, place)
        # A name whose key was forgotten would otherwise be a key that anyone could think of.
        if names and (name is None) != (None in names.values()):
            raise OptionError(f"Either every key has a name or none has, and {place} differs.")
        if names.setdefault(key, name) != name:
            raise OptionError(f"The key on {place} already has another name.")
    if not names:
        raise OptionError("--api-key-file holds no key.")
    return [(name, key) for key, name in names.items()]


def _entry(line: str, place: str) -> _Entry:
    if len(line.split()) == 1:
        return None, _checked(line, place)
    match = _NAMED_KEY.fullmatch(line)
    if not match or match[2] == "=":
        raise OptionError(f"Expected a name and a key on {place}, and before a comment '# '.")
    name, key = match.groups()
    if not _NAME.fullmatch(name):
        raise OptionError(
            f"The name on {place} must be up to 64 letters, digits or _.@+-, and not key-N, "
            "which is what keys without a name are called."
        )
    return name, _checked(key, place)


def _checked(key: str, place: str) -> str:
    if not _KEY.fullmatch(key):
        raise OptionError(
            f"The key of {place} must be printable ASCII without spaces, and not empty."
        )
    if len(key) > MAX_KEY_LENGTH:
        raise OptionError(f"The key of {place} is longer than {MAX_KEY_LENGTH:,} characters.")
    return key
