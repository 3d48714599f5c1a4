"""`serve` and `worker` take their flags from variables and from a TOML file too."""

import json
import os
import re
import shlex
import sys
import tomllib
import warnings
from pathlib import Path

import pytest

from finback.cli.configuration import variable_of
from finback.cli.dispatch import build_parser
from finback.cli.main import main
from finback.core.errors import OptionError
from finback.planner.options import OPTIONS, flag_of
from finback.server import run
from finback.server.settings import Defaults


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def parse(line, toml=None, **variables):
        with monkeypatch.context() as patch:
            if toml is not None:
                Path("f.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
                line += " --config f.toml"
            for name, value in variables.items():
                patch.setenv(variable_of(name), value)
            args = vars(build_parser().parse_args(shlex.split(line)))
        return {
            key: value for key, value in args.items() if key not in ("config", "from_variables")
        }

    return parse


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.has_flag])
def test_each_loading_option_is_a_key_and_a_variable(parse, name):
    option, flag = OPTIONS[name], flag_of(name)
    words = [str(option.choices[-1])] if option.choices else ["7"]
    if isinstance(option.metavar, tuple):
        words = ["localhost", "7"]
    typed = parse(f"serve demo {flag} {'' if option.is_switch else shlex.join(words)}")
    text = "true" if option.is_switch else " ".join(words)
    assert typed != parse("serve demo")
    assert typed == parse("serve demo", f"{flag[2:]} = '{text}'")
    assert typed == parse("serve demo", **{flag[2:]: text})


@pytest.mark.parametrize(
    ("toml", "flags"),
    [
        ("port = 1\nmax_queue = 2\nmax-ctx = 64", "--port 1 --max-queue 2 --ctx 64"),
        ("devices = ['cpu', 'cpu']\nsplit = [2, 1.5]", "--devices cpu,cpu --split 2,1.5"),
        ("gpu-devices = [1, 0]\ngpu-vram = 24", "--gpu-devices 1,0 --gpu-vram 24"),
        ("listen = ['localhost', 9]", "--listen localhost 9"),
        ("listen = '[::1]:9'", "--listen ::1 9"),
        ("api-key = ['a,b', '-c']", "--api-key a,b --api-key=-c"),
        ("allowed-host = 'a, b'", "--allowed-host a --allowed-host b"),
        ("no-think = false\neffort = 'low'\ntemp = 0", "--effort low --temp 0"),
        ("", ""),
    ],
)
def test_toml_values_mean_what_the_flags_do(parse, toml, flags):
    assert parse("serve demo", toml) == parse(f"serve demo {flags}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_any_editor_saves_it(parse, encoding):
    toml = "# café\r\nmodel = 'demo'\r\n\r\nport = 1".encode(encoding)
    assert parse("serve", toml) == parse("serve -m demo --port 1")


def test_a_flag_wins_over_a_variable_and_a_variable_over_the_file(parse):
    toml = "port = 1\nhost = 'a'\nalias = 'a'\ncors-origin = ['*']\nno-prefix-cache = true"
    variables = {"port": "2", "host": "b", "alias": "", "no_prefix_cache": "0"}
    mixed = parse("serve demo --port 8000 --cors-origin http://c", toml, **variables)
    assert mixed == parse("serve demo --host b --alias a --cors-origin http://c")


def test_a_stronger_source_also_displaces_a_flags_rival(parse):
    line = "serve demo --think --api-key-file keys --cpu"
    toml = "model = 'other'\nno-think = true\ngpu-devices = [0]"
    assert parse(line, toml, api_key="none") == parse(line)


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("max-stream = 2", r"'max-stream' in f.toml names no flag .* Did you mean 'max-streams'\?"),
        ("prefix-cache = false", "Did you mean 'no-prefix-cache'"),
        ("port = 'http'", "'port' in f.toml must be a whole number, not 'http'"),
        ("port = [1, 2]", "takes one value"),
        ("host = true", "takes text or numbers"),
        ("ctx = 0", "'ctx' in f.toml: expected a whole number, 1 or more"),
        ("effort = 'some'", "must be low or high or max"),
        ("no-think = 'maybe'", "must be true or false"),
        ("listen = 9", "takes a host and a port"),
        ("ctx = 8\nmax-ctx = 9", "not both"),
        ("no-think = true\neffort = 'low'", "not both"),
        ("api-key = []", "is empty"),
        ("api-key = ''", "is empty"),
        ("[server]\nport = 1", "is a table"),
        ("config = 'g.toml'", "cannot name another"),
        ("port: 1", "f.toml is not TOML: .*line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(parse, toml, cause):
    with pytest.raises(OptionError, match=cause):
        parse("serve demo", toml)


@pytest.mark.parametrize(("name", "value"), [("port", "x"), ("api_key", ""), ("api_key_file", " ")])
def test_a_bad_variable_is_named(parse, name, value):
    with pytest.raises(OptionError, match=f"^{variable_of(name)} "):
        parse("serve demo", **{name: value})


def test_a_misspelt_variable_is_named_and_those_of_kubernetes_are_not(parse, caplog):
    theirs = {"port": "tcp://10.0.0.1:80", "service_host": "10.0.0.1", "port_80_tcp_port": "80"}
    assert parse("serve demo", max_stream="2", **theirs) == parse("serve demo")
    assert caplog.messages == [
        "Warning: FINBACK_MAX_STREAM names no flag, and is ignored. "
        "Did you mean FINBACK_MAX_STREAMS?"
    ]


def test_a_worker_skips_the_servers_variables_but_not_its_keys(parse, caplog, capsys, monkeypatch):
    assert parse("worker demo", port="1", layers="3:4") == parse("worker demo --layers 3:4")
    assert not caplog.messages
    with pytest.raises(OptionError, match="is not for `finback worker`"):
        parse("worker demo", "port = 1")
    monkeypatch.setenv("FINBACK_PORT", "1")
    assert main(["serve", "absent.gguf", "--role", "worker"]) == 1
    assert "absent.gguf" in capsys.readouterr().err


def test_a_spawned_worker_inherits_only_the_logs_format(parse):
    line = "worker demo --until-stdin-closes"
    spawned = parse(line, devices="cuda:0", config="absent", log_format="json")
    assert spawned == parse(f"{line} --log-format json")


def test_other_commands_read_no_variables(parse):
    assert parse("plan demo", ctx="64") == parse("plan demo")


def test_a_model_must_come_from_somewhere(parse, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse("serve", "port = 1")
    assert "MODEL -m/--model is required" in capsys.readouterr().err


@pytest.mark.parametrize(
    "limit", ["--max-tokens 9", "--tokens 9", "-n 9", "--default-max-tokens 9"]
)
def test_the_servers_defaults_reach_its_settings(monkeypatch, limit):
    served = []
    monkeypatch.setattr(run, "serve", lambda load, settings, **_: served.append(settings))
    line = f"serve demo --nothink --temp 0 --top-p 0.5 --min-p 0.1 {limit} --api-key a --api-key b"
    assert main(line.split()) == main(["serve", "demo"]) == 0
    assert [each.defaults for each in served] == [
        Defaults(thinking=False, temperature=0, top_p=0.5, min_p=0.1, max_tokens=9),
        Defaults(),
    ]
    assert [served[0].keys.name_of([key]) for key in "abc"] == ["key-1", "key-2", None]


def test_a_json_log_holds_nothing_but_json(monkeypatch, capsys):
    def serve(*_, **__):
        print("Loading", "weights ...", file=sys.stderr)
        sys.stderr.write(warnings.formatwarning("two\nlines", UserWarning, "library.py", 1))
        raise OptionError(f"Workers would log {os.environ['FINBACK_LOG_FORMAT']}.")

    monkeypatch.setattr(run, "serve", serve)
    assert main(["serve", "demo", "--log-format", "json"]) == 1
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [(line["level"], line["message"]) for line in lines] == [
        ("info", "Loading weights ..."),
        ("info", "library.py:1: UserWarning: two\nlines"),
        ("error", "finback: Workers would log json."),
    ]
    assert "FINBACK_LOG_FORMAT" not in os.environ


def test_the_docs_example_works(parse):
    page = (Path(__file__).parents[2] / "docs" / "usage.md").read_text("utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert parse("serve", example)["port"] == tomllib.loads(example)["port"]
