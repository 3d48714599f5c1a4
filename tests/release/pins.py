"""What release 0.1 offered, one fact a line. Later releases may add, but not remove or change."""

import runpy
import sys
from pathlib import Path
from unittest import mock

DATA = Path(__file__).parents[1] / "data" / "release-0.1"
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list"}


def assert_kept(name, facts):
    """A recorded line also holds if a fact has more words after it."""
    facts = [f"{fact} " for fact in facts]
    recorded = (DATA / f"{name}.txt").read_text("utf-8").splitlines()
    lost = [line for line in recorded if not any(fact.startswith(f"{line} ") for fact in facts)]
    assert recorded
    assert not lost, "\n".join([f"These lines of {name}.txt no longer hold:", *lost])


def key_paths(value, path):
    """Each nested key with its JSON type. An object that names its `type` has it in its path."""
    if isinstance(value, dict):
        kind = value.get("type", value.get("object"))
        path += f"<{kind}>" if isinstance(kind, str) else ""
        if not value:
            yield path
        for key, each in value.items():
            yield from key_paths(each, f"{path}.{key}")
    elif isinstance(value, list) and value:
        yield f"{path} list"
        for each in value:
            yield from key_paths(each, f"{path}[]")
    else:
        yield path if value is None else f"{path} {JSON_TYPES[type(value)]}"


def command(*arguments):
    """The exit status of `python -m finback`, run in this process."""
    with mock.patch.object(sys, "argv", ["finback", *map(str, arguments)]):
        try:
            runpy.run_module("finback", run_name="__main__")
        except SystemExit as end:
            return end.code
    return 0
