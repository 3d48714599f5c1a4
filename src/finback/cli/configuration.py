"""A command's long flags, as `FINBACK_*` variables and as the keys of a TOML file.

The names, types and choices are read from the command's parser, so a new flag needs nothing here.
A flag wins over a variable, and a variable over the file. Lists are replaced and not joined.
"""

import argparse
import difflib
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from finback.cli.inputs import file_text
from finback.core.errors import OptionError
from finback.core.units import MIB
from finback.core.user_input import path_name

log = logging.getLogger(__name__)

PREFIX = "FINBACK_"
MAX_FILE_BYTES = MIB

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_KEY_OPTIONS = ("api_key", "api_key_file")
# Kubernetes sets these for each service whose name starts with "finback".
_SERVICE_NAME = re.compile(r".*_(SERVICE_(HOST|PORT).*|PORT_\d+_(TCP|UDP).*)")
_SERVICE_ADDRESS = ("tcp://", "udp://")


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=path_name,
        metavar="FILE",
        help=f"a TOML file whose keys are the long flags; so are the {PREFIX}* variables",
    )


@dataclass(frozen=True)
class _Setting:
    """One flag's value from a variable or the file, before it is parsed."""

    action: argparse.Action
    value: object
    source: str  # how a message names it


class Configuration:
    """Completes one command's arguments from the environment and from its `--config` file.

    The variables of `others`, which may run in the same environment, are not taken for mistakes.
    """

    def __init__(
        self, parser: argparse.ArgumentParser, others: Sequence[argparse.ArgumentParser]
    ) -> None:
        self._command = parser.prog
        self._actions = _long_flags(parser)
        self._all_keys = {key for each in (parser, *others) for key in _long_flags(each)}
        self._defaults = {
            action.dest: action.default
            for action in parser._actions
            if action.default != argparse.SUPPRESS
        }
        self._rivals: dict[str, set[str]] = {}
        for group in parser._mutually_exclusive_groups:
            group.required = False  # the value may come from elsewhere
            names = {action.dest for action in group._group_actions}
            self._rivals |= {name: names - {name} for name in names}

    def blank_arguments(self) -> argparse.Namespace:
        """Return a namespace to parse into, in which None stays where no flag is given."""
        return argparse.Namespace(**dict.fromkeys(self._defaults))

    def complete(self, args: argparse.Namespace) -> None:
        """Fill in what no flag gave. `args.from_variables` then names what variables gave."""
        variables = list(self._variables(os.environ))
        if getattr(args, "until_stdin_closes", None):
            # A spawned worker inherits the variables of its coordinator, such as its devices.
            variables = [each for each in variables if each.action.dest == "log_format"]
        args.from_variables = self._apply(variables, args)
        if args.config is not None:
            self._apply(list(self._file(args.config)), args)
        for name, default in self._defaults.items():
            if getattr(args, name) is None:
                setattr(args, name, default)

    def _apply(self, settings: Sequence[_Setting], args: argparse.Namespace) -> set[str]:
        """Take the settings that no stronger source has settled, and return their names."""
        settled = {name for name in self._defaults if getattr(args, name) is not None}
        chosen = {name for name in settled if getattr(args, name) is not False}
        sources: dict[str, str] = {}
        for setting in settings:
            name = setting.action.dest
            rivals = self._rivals.get(name, set())
            if name in settled or rivals & chosen:
                continue
            value = _parsed(setting)
            for other in sources:
                both_on = value is not False and getattr(args, other) is not False
                if other == name or (other in rivals and both_on):
                    raise OptionError(f"Give {sources[other]} or {setting.source}, not both.")
            setattr(args, name, value)
            sources[name] = setting.source
        return set(sources)

    def _variables(self, environment: Mapping[str, str]) -> Iterator[_Setting]:
        for name, text in sorted(environment.items()):
            if not name.startswith(PREFIX) or _SERVICE_NAME.fullmatch(name):
                continue
            key, text = _key(name.removeprefix(PREFIX)), text.strip()
            if text.startswith(_SERVICE_ADDRESS):
                continue
            if key not in self._all_keys:
                close = _closest(key, self._all_keys)
                hint = f" Did you mean {variable_of(close)}?" if close else ""
                log.warning("Warning: %s names no flag, and is ignored.%s", name, hint)
            elif action := self._actions.get(key):
                if text:
                    yield _Setting(action, text, name)
                elif action.dest in _KEY_OPTIONS:
                    # A secret that failed to arrive must not leave the server open.
                    yield _Setting(action, [], name)

    def _file(self, name: str) -> Iterator[_Setting]:
        try:
            document = tomllib.loads(file_text("--config", name, MAX_FILE_BYTES))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise OptionError(f"--config {name} is not TOML: {error}.") from None
        for written, value in document.items():
            key, source = _key(written), f"{written!r} in {name}"
            if isinstance(value, dict):
                raise OptionError(f"{source} is a table. Put its keys at the top level.")
            if key == "config":
                raise OptionError(f"{source}: one file cannot name another.")
            if key in self._actions:
                yield _Setting(self._actions[key], value, source)
            elif key in self._all_keys:
                raise OptionError(f"{source} is not for `{self._command}`.")
            else:
                close = _closest(key, self._actions)
                hint = f" Did you mean {close!r}?" if close else ""
                raise OptionError(f"{source} names no flag of `{self._command}`.{hint}")


def variable_of(key: str) -> str:
    return PREFIX + key.upper().replace("-", "_")


def _long_flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {
        _key(flag): action
        for flag, action in parser._option_string_actions.items()
        if flag.startswith("--") and argparse.SUPPRESS not in (action.default, action.help)
    }


def _key(spelling: str) -> str:
    return spelling.lower().replace("_", "-").removeprefix("--")


def _closest(key: str, keys: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key, keys, n=1, cutoff=0.7)), None)


def _parsed(setting: _Setting) -> object:
    """Return what argparse would store for the setting's flag."""
    action, value = setting.action, setting.value
    if action.nargs == 0:
        word = str(value).lower()
        if word not in _YES + _NO:
            raise OptionError(f"{setting.source} must be true or false, not {value!r}.")
        return action.const if word in _YES else action.default
    words = _words(setting)
    if isinstance(action, argparse._AppendAction):
        return [_converted(setting, word) for word in words]
    if action.nargs == 2:
        if len(words) != 2:
            raise OptionError(f"{setting.source} takes a host and a port, not {value!r}.")
        return words
    if isinstance(value, list) and "," not in str(action.metavar):
        raise OptionError(f"{setting.source} takes one value, not a list.")
    return _converted(setting, ",".join(words))


def _words(setting: _Setting) -> list[str]:
    """Return the setting's values as they would be typed."""
    action, value = setting.action, setting.value
    if isinstance(value, str) and action.nargs == 2:
        host, _, port = value.rpartition(":")
        return value.split() if " " in value or not host else [host.strip("[]"), port]
    if isinstance(value, str) and isinstance(action, argparse._AppendAction):
        if action.type is path_name:
            return value.split(os.pathsep)
        if action.dest != "api_key":
            value = value.replace(",", " ").split()
        elif setting.source.startswith(PREFIX) or not value:
            # A comma may be part of a key. A file has lists, so its text is one key.
            value = value.split()
    values = value if isinstance(value, list) else [value]
    if not values and action.dest in _KEY_OPTIONS:
        raise OptionError(f"{setting.source} is empty. Remove it to serve without a key.")
    for each in values:
        if type(each) not in (str, int, float):
            raise OptionError(f"{setting.source} takes text or numbers, not {each!r}.")
    return [str(each) for each in values]


def _converted(setting: _Setting, word: str) -> object:
    action = setting.action
    try:
        value = action.type(word) if callable(action.type) else word
    except argparse.ArgumentTypeError as error:
        raise OptionError(f"{setting.source}: {error}.") from None
    except ValueError:
        kind = "a whole number" if action.type is int else "a number"
        raise OptionError(f"{setting.source} must be {kind}, not {word!r}.") from None
    if action.choices is not None and value not in action.choices:
        choices = " or ".join(map(str, action.choices))
        raise OptionError(f"{setting.source} must be {choices}, not {word!r}.")
    return value
