"""How the server starts and how it ends, with real signals and exit statuses."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from finback.cli import serve
from finback.cli.main import main
from finback.core.errors import OptionError
from finback.server import run
from support.serving import Clients
from support.waiting import PATIENCE, eventually

TEXT, REQUEST = "/v1/completions", {"prompt": "Hi", "max_tokens": 100}


@contextmanager
def mid_answer(*flags, key=None, **fields):
    """Yields the process, clients, and the future events of a stream that is held midway."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "support.stepped_server", *flags]
    with (
        subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            with closing(Clients(url)) as clients:
                clients.http.headers.update({"x-api-key": key} if key else {})
                events = pool.submit(clients.events, TEXT, REQUEST | fields)
                assert process.stdout.readline() == "held\n"
                yield process, clients, events
        finally:
            process.kill()


def test_sigterm_refuses_new_work_and_lets_open_work_end(tmp_path):
    (tmp_path / "key").write_text("sesame\r\n")
    flags = "--api-key-file", tmp_path / "key", "--drain-timeout", "600"
    with mid_answer(*flags, key="sesame") as (process, clients, events):
        assert clients.http.get("/status", headers={"x-api-key": "wrong"}).status_code == 401
        process.terminate()
        eventually(lambda: clients.http.get("/health").status_code == 503)
        assert clients.http.get("/status").json()["health"] == "draining"
        refused = clients.http.post(TEXT, json=REQUEST)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")

        _, log = process.communicate("go on\n", PATIENCE)
        *chunks, last = events.result()
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "abcd"
    assert (last, process.returncode) == ("[DONE]", 0)
    assert "Traceback" not in log
    assert "sesame" not in log


def test_a_failed_step_ends_the_process_with_its_cause():
    with mid_answer() as (process, _, events):
        _, log = process.communicate("fail\n", PATIENCE)
        assert "the device fell off" in events.result()[-1]["error"]["message"]
    assert process.returncode == 1
    assert log.splitlines()[-1].startswith("finback: The engine stopped after a failed step")


def test_a_drain_that_runs_out_of_time_ends_streams_with_an_error():
    endless = {"ignore_eos": True, "max_tokens": 2**22}
    with mid_answer("--drain-timeout", "0", **endless) as (process, _, events):
        process.terminate()
        process.communicate("go on\n", PATIENCE)
        assert "closed" in events.result()[-1]["error"]["message"]
    assert process.returncode == 0


def refuse_to_load(*_):
    raise OptionError("The weights were asked for.")


@pytest.fixture
def start(monkeypatch, capsys):
    """Runs `finback serve` as far as the load, and returns what it printed."""
    monkeypatch.setattr(serve, "load_model", refuse_to_load)

    def start(*flags):
        assert main(["serve", "demo", "--port", "0", *map(str, flags)]) == 1
        return capsys.readouterr().err

    return start


def test_a_port_in_use_is_reported_before_the_load(start):
    with run.listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in start("--port", port)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", 65536),
        ("--api-key", ""),
        ("--api-key", "é"),
        ("--allowed-host", "https://llm.example"),
        ("--cors-origin", "https://chat.example/"),
        ("--max-queue", -1),
        ("--alias", " "),
        ("--temp", "nan"),
        ("--top-p", 2),
        ("--min-p", -1),
        ("--drain-timeout", "nan"),
    ],
)
def test_a_bad_flag_is_reported_before_the_load(start, flag, value):
    assert flag in start(flag, value)


@pytest.mark.parametrize("content", [None, b"\n", b"three more words", b"\xff", b"k" * 5000])
def test_a_bad_key_file_is_reported_before_the_load(start, tmp_path, content):
    if content is not None:
        (tmp_path / "key").write_bytes(content)
    assert "--api-key-file" in start("--api-key-file", tmp_path / "key")


def test_listening_beyond_loopback_without_a_key_warns(start, monkeypatch):
    assert "Warning" not in start()
    monkeypatch.setattr(run, "is_loopback", lambda host: False)
    assert "without --api-key" in start()
    assert "Warning" not in start("--api-key", "sesame")
