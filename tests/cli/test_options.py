"""The table of options, and all that must agree with it: `load`, the docs and a worker's hello."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import get_type_hints

import pytest

import finback
from finback.cli.dispatch import build_parser
from finback.cli.flags import load_options
from finback.core.errors import LinkError
from finback.core.units import GIB
from finback.hardware.assumed import assume
from finback.planner.options import OPTIONS, Options, flag_of
from finback.remote.messages import Hello, decode, encode

USAGE = Path(__file__).parents[2] / "docs" / "usage.md"
WORKER = """
    worker demo --devices hip:1,hip:0,cpu,cpu --split 2,1 --gpu-vram 24,auto --host-ram 48
    --pinned-ram 8 --tensor-parallel 2 --cold-experts cpu --backend reference --layers 3:output
    --expert-profile hot --draft mtp.gguf --secret-file key --ctx 512 --chunk 64 --no-graphs
    --no-kernel-check
"""


def test_load_has_a_keyword_for_each_option_with_its_default():
    parameters = dict(inspect.signature(finback.load).parameters)
    del parameters["model"], parameters["progress"]
    defaults = {name: getattr(Options(), name) for name in OPTIONS}
    assert {name: each.default for name, each in parameters.items()} == defaults
    keywords, table = get_type_hints(finback.load), get_type_hints(Options)
    assert {name: keywords[name] for name in OPTIONS} == {name: table[name] for name in OPTIONS}


def documented(name):
    """The line that docs/usage.md must have for an option."""
    option = OPTIONS[name]
    words = [flag_of(name)]
    if option.choices:
        words.append("{" + ",".join(map(str, option.choices)) + "}")
    elif option.metavar:
        words += [option.metavar] if isinstance(option.metavar, str) else option.metavar
    spellings = ", ".join(f"`{each}`" for each in [" ".join(words), *option.aliases])
    return f"| {spellings} | {option.help} | {option.default_help} | {option.scope} |"


def test_the_docs_list_every_flag_as_the_table_has_it():
    section = USAGE.read_text("utf-8").split("## Flags for loading")[1].split("\n## ")[0]
    listed = [line for line in section.splitlines() if line.startswith("| `--")]
    assert listed == [documented(name) for name, option in OPTIONS.items() if option.has_flag]


def test_values_are_parsed_on_construction_and_again_only_for_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    devices = ["hip:1"]
    options = Options(devices=devices, expert_profile="hot", spawn_worker="a,b")
    devices.append("mps")
    monkeypatch.chdir("/")
    assert options.named_devices == ("cuda:1",)
    assert options.profile_path == tmp_path / "hot"
    assert options.worker_programs == ("a,b",)
    assert replace(options, devices=None, host_ram="2").host_limit == 2 * GIB


@pytest.fixture
def hello():
    options = Options(**load_options(build_parser().parse_args(WORKER.split())))
    return Hello(
        host="halo",
        sid=1,
        instance="a",
        drafter=None,
        weights={},
        hardware=assume(["cpu=8"]),
        options=options,
        layer_range=None,
        loaded=None,
    )


def test_a_hello_carries_every_node_option_but_paths_and_nothing_else(hello):
    arrived = decode(encode(hello)).options
    for name, option in OPTIONS.items():
        given, default = getattr(hello.options, name), getattr(Options(), name)
        if option.scope == "node":
            assert given != default, f"Add {flag_of(name)} to WORKER."
        sent = option.scope == "node" and not option.is_path
        assert getattr(arrived, name) == (given if sent else default), name
    assert arrived.gpu_limits == (24 * GIB, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"host_ram": "lots"}, "--host-ram takes"), ({"ctx": 512}, "not the options of a worker")],
)
def test_a_hello_with_wrong_options_is_refused_on_arrival(hello, change, cause):
    message = json.loads(encode(hello))
    message["options"] |= change
    with pytest.raises(LinkError, match=cause):
        decode(json.dumps(message).encode())
