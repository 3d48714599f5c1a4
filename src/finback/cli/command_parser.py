"""A command's parser, which settles every flag before argparse gives out the positions.

Left to itself, argparse takes the value of an unknown flag for the model, and reads `-mg 0` as
`-m g`. So unknown flags are refused first, and those of ds4 and lucebox are rewritten as ours.
"""

import argparse
import difflib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finback.cli.configuration import Configuration
from finback.cli.foreign_flags import BACKEND_DEVICES, COUNTERPARTS, PAIRED_GPUS, advice_for

# To argparse, a negative number or a word with a space in it is a value.
_FLAG = re.compile(r"(?!-[\d.]+$)(-[^\s=]+)(?:=(.*))?", re.DOTALL)
_DS4_BACKENDS = ("cuda", "rocm")  # as values of `--backend`, where "cpu" is ours too


class CommandParser(argparse.ArgumentParser):
    """An `ArgumentParser` that names each unknown flag, and takes ds4's and lucebox's spellings."""

    configuration: Configuration | None = None  # for a command that also reads variables and a file

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.configuration:
            namespace = self.configuration.blank_arguments()
        words, backends = self._rewritten(args or ())
        parsed, strays = super().parse_known_args(words, namespace)
        if strays:
            self.error(f"unrecognized arguments: {shlex.join(strays)}")
        for flag in backends:
            self._choose_backend(parsed, flag)
        if PAIRED_GPUS in (args or ()) and not any(word.startswith("--devices") for word in words):
            parsed.devices, parsed.gpu_vram = map(_in_pairs, (parsed.devices, parsed.gpu_vram))
        if self.configuration:
            self.configuration.complete(parsed)
            if parsed.model is None and parsed.model_flag is None:
                self.error("one of the arguments MODEL -m/--model is required")
        return parsed, []

    def _rewritten(self, args: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the line in our spelling, and apart from it ds4's choices of backend."""
        words: list[str] = []
        backends, unknown, rest = [], [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            match = _FLAG.fullmatch(word)
            if not match:
                words.append(word)
                continue
            flag, value = match.groups()
            ours = COUNTERPARTS.get(flag, ())
            if flag == "--backend" and self._takes("--devices"):
                named = value or next(iter(rest), None)
                if named in _DS4_BACKENDS:
                    rest = [f"--{named}", *(rest if value else rest[1:])]
                    continue
            if self._takes(flag):
                words.append(word)
            elif ours and self._takes(ours[0]) and value is None:
                words += ours
            elif len(ours) == 1 and self._takes(ours[0]):
                words.append(f"{ours[0]}={value}")
            elif word in BACKEND_DEVICES and self._takes("--devices"):
                backends.append(word)
            elif word == "--dspark" and self._names_drafter(args):
                continue  # a drafter's file says which kind it is
            elif self._has_value_attached(word):
                words.append(word)
            else:
                unknown.append(flag)
        if unknown and not {"-h", "--help"} & set(words):
            hints = filter(None, map(self._hint, unknown))
            self.error(" ".join([f"unrecognized arguments: {' '.join(unknown)}.", *hints]))
        return words + rest, backends

    def _takes(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def _names_drafter(self, args: Sequence[str]) -> bool:
        flags = {word.partition("=")[0] for word in args}
        return self._takes("--draft") and bool(flags & {"--draft", "--mtp", "--mtp-model"})

    def _has_value_attached(self, word: str) -> bool:
        """Whether a word is one of our short flags and its value, as `-n64` is and `-ngl` isn't."""
        flag, value = word[:2], word[2:]
        if not self._takes(flag) or self._takes(f"-{word}"):
            return False
        if flag == "-m":
            return not value.isalpha() or value == "demo" or Path(value).exists()
        return flag == "-p" or value.isdecimal()

    def _hint(self, flag: str) -> str | None:
        if flag in COUNTERPARTS:
            ours = COUNTERPARTS[flag]
            if self._takes(ours[0]):
                return f"{flag} takes no value."
            return f"Our {flag} is {shlex.join(ours)}, which `{self.prog}` does not take."
        if advice := advice_for(flag):
            return advice
        known = [each for each in self._option_string_actions if each.startswith("--")]
        close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        return f"Did you mean {close[0]}?" if close else None

    def _choose_backend(self, parsed: argparse.Namespace, flag: str) -> None:
        """Obey `--cuda`, `--rocm` or `--cpu`, which ds4 also takes beside a list of GPUs."""
        if parsed.devices is None:
            limits = (getattr(parsed, "gpu_vram", None) or "").split(",")
            ranks = getattr(parsed, "tensor_parallel", None) or 1
            count = max(len(limits), ranks)
            gpus = ",".join(f"cuda:{number}" for number in range(count))
            several = flag != "--cpu" and count > 1
            parsed.devices = gpus if several else ",".join([BACKEND_DEVICES[flag]] * ranks)
        on_cpu = all(name.strip().lower() == "cpu" for name in parsed.devices.split(","))
        if on_cpu != (flag == "--cpu"):
            self.error(f"argument {flag}: not allowed with the devices {parsed.devices}")


def _in_pairs(listed: str | None) -> str | None:
    """Reorder a list of ds4's, which has each pair's first GPU and only then their partners."""
    items = listed.split(",") if listed else []
    if not items or len(items) % 2:
        return listed
    half = len(items) // 2
    return ",".join(item for index in range(half) for item in items[index::half])
