"""The examples in deploy/ use only commands, flags, variables and keys that finback has."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from finback.cli.dispatch import build_parser

ROOT = Path(__file__).resolve().parents[1]
DEPLOY = ROOT / "deploy"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FINBACK_")]:
        monkeypatch.delenv(name)


def only(pattern, name):
    (found,) = re.findall(pattern, (DEPLOY / name).read_text().replace("\\\n", ""), re.MULTILINE)
    return found


def unit_command(name):
    return shlex.split(only(r"^ExecStart=\S+/finback (.*)", f"systemd/{name}"))


@pytest.mark.parametrize(
    ("name", "command", "variable"),
    [
        ("Dockerfile", r"^CMD (.*)", r"^ENV (FINBACK_\w+)=(.*)"),
        ("compose.yaml", r"^ +command: (.*)", r"^ +(FINBACK_\w+): (.*)"),
    ],
)
def test_every_variable_of_a_container_sets_a_flag(monkeypatch, name, command, variable):
    variables = dict(re.findall(variable, (DEPLOY / name).read_text(), re.MULTILINE))
    assert variables
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    args = build_parser().parse_args(json.loads(only(command, name)))
    assert args.from_variables == {key.removeprefix("FINBACK_").lower() for key in variables}


def test_the_image_gets_every_file_that_it_copies():
    lines = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(lines).split())
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)


def test_the_units_and_their_configuration_make_one_cluster(tmp_path):
    *command, installed = unit_command("finback.service")
    example = (DEPLOY / "systemd" / Path(installed).name).read_text()
    config = tmp_path / "serve.toml"
    config.write_text(re.sub(r"^# (?=\S+ = )", "", example, flags=re.MULTILINE))
    server = build_parser().parse_args([*command, str(config)])
    worker = build_parser().parse_args(unit_command("finback-worker.service"))
    assert list(map(str, server.listen)) == list(map(str, worker.coordinator))
    assert server.secret_file == worker.secret_file == "/etc/finback/secret"
