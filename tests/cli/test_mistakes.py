"""Ordinary slips at the command line, and standard files that are closed, full or left unread."""

import io
import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import finback
from finback.cli.main import main
from finback.cli.terminal import LogHandler
from finback.core.errors import OptionError
from finback.server import run
from finback.weights.checkpoint import DEMO_PATH, open_checkpoint


@pytest.fixture(autouse=True)
def no_load(monkeypatch):
    def refuse(*_, **__):
        raise OptionError("The weights were asked for.")

    monkeypatch.setattr(finback, "load", refuse)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run demo 'Why so?'", "-p TEXT [options]\nfinback run: error: unrecognized arguments: 'W"),
        ("plan demo --devices cpu --gpu-devices 0", "not allowed with"),
        ("bench demo --draft d.gguf", "unrecognized arguments: --draft"),
        ("worker absent.gguf --no-speculation", "unrecognized arguments: --no-speculation"),
        ("worker absent.gguf --max-streams 2", "unrecognized arguments: --max-streams"),
        ("eval demo --text a --no-speculation", "unrecognized arguments: --no-speculation"),
        ("synth mini unwritten.gguf --mix q4 --drafter mtp", "not allowed with"),
        ("synth mini ''", "FILE: the name is empty"),
        ("serve ''", "MODEL: the name is empty"),
        ("serve -m ''", "--model: the name is empty"),
        *(
            (f"check demo --{flag} ''", "the name is empty")
            for flag in ("draft", "kv-disk-dir", "expert-profile", "secret-file", "answers")
        ),
    ],
)
def test_a_malformed_line_gets_its_commands_usage_and_the_cause(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(line))
    err = capsys.readouterr().err
    assert cause in err
    assert err.startswith(f"usage: finback {line.split()[0]} ")
    assert err.count("\n") <= 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run demo -p caf\udce9", "-p is not UTF-8, at character 3."),
        ("chat demo --system caf\udce9", "--system is not UTF-8, at character 3."),
        ("run demo -p ' '", "There is no prompt."),
        ("check demo --min-agreement 90", "--min-agreement needs --answers."),
        ("check demo --devices cpu", "--devices needs --run or --answers."),
        ("check demo --layers 0:2", "--layers needs --run or --answers."),
        ("check demo --no-prefix-cache", "--no-prefix-cache needs --run or --answers."),
        ("serve absent.gguf --role worker --max-streams 2", "A worker has no --max-streams."),
        ("serve demo --coordinator localhost 9", "--coordinator is for a worker."),
        (
            "serve absent.gguf --role worker --api-key k --no-prefix-cache --no-speculation",
            "A worker has no --no-speculation or --no-prefix-cache or --api-key.",
        ),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused_before_the_load(capsys, line, cause):
    assert main(shlex.split(line)) == 1
    assert capsys.readouterr().err.startswith(f"finback: {cause}")


@pytest.mark.parametrize("command", ["worker", "serve --role worker"])
@pytest.mark.parametrize("flag", ["--ctx", "--prefill-chunk"])
def test_a_worker_takes_ds4s_sizes_and_says_whose_count(capsys, command, flag):
    assert main([*command.split(), "absent.gguf", flag, "512"]) == 1
    noted, refused = capsys.readouterr().err.splitlines()
    assert noted.startswith("A worker takes --ctx and --chunk from its coordinator.")
    assert "absent.gguf" in refused


def test_no_command_shows_the_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert "To try it" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_as_any_shell_writes_it(tmp_path, monkeypatch, encoding):
    served = []
    monkeypatch.setattr(run, "serve", lambda load, settings, **_: served.append(settings.keys))
    (tmp_path / "key").write_bytes("sesame\r\n".encode(encoding))
    assert main(["serve", "demo", "--api-key-file", str(tmp_path / "key")]) == 0
    assert served[0].name_of(["sesame"]) == "key-1"


@pytest.mark.parametrize("content", [DEMO_PATH.read_bytes(), b"notes"], ids=["model", "text"])
def test_synth_replaces_nothing_but_its_own_files(tmp_path, capsys, content):
    (path := tmp_path / "q2.gguf").write_bytes(content)
    assert main(["synth", "mini", str(path), "--drafter", "mtp"]) == 1
    assert "is not a synthetic model" in capsys.readouterr().err
    assert path.read_bytes() == content


def test_a_models_name_is_text_whatever_its_files_is(tmp_path):
    path = shutil.copy(DEMO_PATH, tmp_path / os.fsdecode(b"caf\xe9 \xc3\xa9.gguf"))
    assert open_checkpoint(path).name == "caf\ufffd é"


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("finback run demo <&-", 1, ["finback: There is no prompt."]),
        ("finback --version >&-", 0, []),
        ("finback --version >/dev/full", 1, ["finback: Cannot write to stdout: No space left"]),
        ("echo text | finback run absent.gguf -p Hi", 1, ["The prompt is -p alone", "finback: "]),
    ],
)
def test_redirected_standard_files(line, status, said):
    line = line.replace("finback", f"{shlex.quote(sys.executable)} -m finback")
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=120)
    assert done.returncode == status
    for text, start in zip(done.stderr.splitlines(), said, strict=True):
        assert text.startswith(start)


@pytest.mark.parametrize("full", [True, False], ids=["full disk", "closed pipe"])
def test_a_log_that_cannot_be_written_stops_nothing(monkeypatch, capfd, full):
    reader, writer = os.pipe()
    os.close(reader)
    with (
        io.FileIO(writer, "w") as pipe,
        Path("/dev/full").open("wb", buffering=0) as disk,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", io.TextIOWrapper(disk if full else pipe, write_through=True))
        LogHandler().handle(logging.makeLogRecord({"msg": "lost", "levelno": logging.INFO}))
    print("kept")
    assert capfd.readouterr().out == "kept\n"
