"""The commands, their flags and defaults, and what they print for programs."""

import argparse
import errno
import inspect
import io
import json
import re
import socket
from unittest import mock

import pytest

import finback
from release.pins import assert_kept, command, key_paths

COMMANDS = "run chat serve worker plan bench pull check synth doctor"
LOADING = """
    --ctx 512; --max-ctx 512; --chunk 64; --prefill-chunk 64; --max-streams 2; --devices cpu,cpu;
    --target-device cpu; --target-devices cpu,cpu; --gpu-devices 1,0; --backend reference;
    --devices cpu,cpu --split 2,1; --devices cpu,cpu --target-layer-split 2,1; --gpu-vram 24,12;
    --host-ram 48; --pinned-ram 8; --cold-experts cpu; --expert-profile hot; --draft a; --mtp a;
    --no-speculation; --no-prefix-cache; --kv-ram 2; --kv-disk-dir kv; --kv-cache-dir kv;
    --kv-disk-dir kv --kv-disk-space-mb 9; --layers 0:2; --listen 127.0.0.1 0; --workers 2;
    --spawn-worker a --spawn-worker b; --target-shard-ipc-bin a; --secret-file key;
    --worker-grace 5; --dist-activation-bits 16
"""
ANSWERING = """
    -n 5; --max-tokens 5; --temp 0.5; --temperature 0.5; --top-k 4; --top-p 0.9; --min-p 0.1;
    --seed 3
"""
STATED_DEFAULTS = [
    ("serve", "--max-queue", "256"),
    ("serve", "--drain-timeout", "30"),
    ("serve", "--kv-disk-space-mb", "32768"),
    ("serve", "--listen", "127.0.0.1 8100"),
    ("worker", "--coordinator", "127.0.0.1 8100"),
    ("check", "--min-agreement", "50"),
    ("bench", "--depth", "2048"),
    ("bench", "--streams", "1"),
    ("run", "--effort", "high"),
]


class Reached(BaseException):
    """Ends a command at the call that a test waits for."""


def parser_of(*names):
    """The parser that answers `--help`, wherever and however it is built."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        assert command(*names, "--help") == 0
    return print_help.call_args.args[0]


def spelled(value):
    """As on a command line, so that "2,1" and [2.0, 1.0] are the same."""
    if isinstance(value, list | tuple):
        return ",".join(map(spelled, value)) or "None"
    return f"{value:g}" if isinstance(value, float) else str(value)


def arguments_of(owner, name, line):
    """What a command line passes to a public function, with that function's defaults."""
    signature = inspect.signature(getattr(owner, name))
    with (
        mock.patch.object(owner, name, autospec=True, side_effect=Reached) as function,
        pytest.raises(Reached),
    ):
        command(*line.split())
    bound = signature.bind(*function.call_args.args, **function.call_args.kwargs)
    bound.apply_defaults()
    given = bound.arguments.items()
    return {f"{key}={spelled(value)}" for key, value in given if key not in ("self", "progress")}


def effects(owner, name, line, variants=""):
    defaults = arguments_of(owner, name, line)
    yield from (f"{line} -> {each}" for each in defaults)
    for flags in filter(None, map(str.strip, variants.split(";"))):
        changed = arguments_of(owner, name, f"{line} {flags}") - defaults
        yield from (f"{line} {flags} -> {each}" for each in changed)


def printed(capsys, line):
    assert command(*line.split()) == 0
    return json.loads(capsys.readouterr().out)


def test_the_flags():
    facts = []
    for names in [[], *([name] for name in COMMANDS.split())]:
        for action in parser_of(*names)._actions:
            for flag in action.option_strings:
                start = " ".join(["finback", *names, flag])
                facts.append(f"{start} takes {1 if action.nargs is None else action.nargs}")
                facts += [f"{start} accepts {choice}" for choice in action.choices or ()]
    assert_kept("flags", facts)


def test_what_the_flags_load():
    facts = [*effects(finback, "load", "run demo -p Hi", LOADING)]
    for line in ("chat -m demo", "serve --model demo --port 0", "bench demo"):
        facts += effects(finback, "load", line)
    assert_kept("flags-loading", facts)


def test_what_the_flags_ask(monkeypatch):
    line = "run demo -p Hi"
    with finback.load("demo", devices=["cpu"], ctx=256) as model:
        monkeypatch.setattr(finback, "load", lambda *_, **__: model)
        monkeypatch.setattr(finback.Model, "close", lambda _: None)

        def asked(line):
            return arguments_of(finback.Model, "submit", line)

        facts = [*effects(finback.Model, "submit", line, ANSWERING)]
        plain = asked(line)
        assert plain == asked("run demo --prompt Hi") == asked(f"{line} --effort high")
        for flags in ("--no-think", "--effort low", "--effort max", "--system Brief."):
            assert asked(f"{line} {flags}") != plain
        for reading in ("run demo", "chat demo"):
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi"), "utf-8"))
            assert asked(reading) == plain
        monkeypatch.undo()
    assert_kept("flags-answering", facts)


def test_the_default_address_of_the_server():
    busy = OSError(errno.EADDRINUSE, "in use")
    with mock.patch.object(socket.socket, "bind", side_effect=busy) as bind:
        assert command("serve", "demo") == 1
    bind.assert_called_once_with(("127.0.0.1", 8000))


@pytest.mark.parametrize(("name", "flag", "default"), STATED_DEFAULTS)
def test_the_defaults_that_the_help_states(name, flag, default):
    entries = re.split(r"\n  (?=-)", re.sub(r"\x1b\[[\d;]*m", "", parser_of(name).format_help()))
    (entry,) = (" ".join(each.split()) for each in entries if each.startswith(f"{flag} "))
    assert re.search(rf"\b{re.escape(default)}\)", entry)


def test_the_exit_statuses(tmp_path):
    assert command("--version") == command("check", "demo") == 0
    assert command("check", tmp_path / "absent.gguf") == 1
    assert command("check", "demo", "--ctx", "many") == 2


def test_the_plan_and_its_default_sizes(capsys):
    facts = []
    for assumed in ("cpu=64", "cuda:0=24 --assume cpu=64", "cuda:0=24 --assume halo/hip:0=120"):
        plan = printed(capsys, f"plan demo --json --assume {assumed}")
        facts += key_paths(plan, "plan")
        sizes = {key: plan["capacity"][key] for key in ("ctx", "chunk", "slots")}
        sizes |= {"mode": plan["mode"], "backend": plan["stages"][0]["backend"]}
        facts += [f"--assume {assumed} -> {key}={value}" for key, value in sizes.items()]
    assert_kept("plan", facts)


@pytest.mark.long
def test_the_report_of_bench(capsys):
    report = printed(capsys, "bench demo --devices cpu --ctx 512 --depth 8 --profile --json")
    report["first_token_s"] = report["first_token_s"] and None  # not every system tells it
    assert_kept("bench", key_paths(report, "bench"))
