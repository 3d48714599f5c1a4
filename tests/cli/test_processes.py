"""The commands, and scripts that load a model, as real processes."""

import json
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import replace

import pytest

from finback.engine.benchmark.rates import process_age
from finback.weights.synth import PRESETS, write_synthetic

FINBACK = [sys.executable, "-m", "finback"]
PATIENCE = 120
# Greedy, so that it does not end by chance.
ENDLESS = ["-p", "Hi", "--no-think", "--temp", "0", "--devices", "cpu"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Steps several times faster than `mini`, since a benchmark takes 128 of them."""
    path = tmp_path_factory.mktemp("models") / "tiny é.gguf"
    write_synthetic(path, replace(PRESETS["mini"], layers=1, hidden_size=256, heads=4))
    return path


def run(*command):
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
    )


def imported_by(*arguments):
    done = run(sys.executable, "-X", "importtime", *arguments)
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE)), done.stdout


@contextmanager
def running(*arguments):
    with subprocess.Popen(
        [*FINBACK, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job, such as a test run, would hand on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "arguments", [["-m", "finback", "--help"], ["-c", "import finback; finback.load"]]
)
def test_help_and_import_do_not_wait_for_the_heavy_libraries(arguments):
    modules, _ = imported_by(*arguments)
    assert "finback" in modules
    assert not modules & {"torch", "fastapi"}


@pytest.mark.long
def test_bench_reports_every_run_without_the_server(tiny):
    flags = ["--json", "--depth", "20", "--streams", "2", "--devices", "cpu"]
    modules, out = imported_by("-m", "finback", "bench", tiny, *flags)
    assert "torch" in modules
    assert "fastapi" not in modules
    report = json.loads(out)
    (only,) = report.pop("runs")
    assert (report.pop("device"), only.pop("depth"), only.pop("streams")) == ("cpu", 20, 2)
    assert report.pop("hot_experts") > report.pop("cold_experts") == 0
    assert (report.pop("hit_rate"), report.pop("device_name")) == (None, "")
    first_token_s = report.pop("first_token_s")
    assert first_token_s > report["load_s"] if process_age() else first_token_s is None
    assert report.keys() | only.keys() == {"load_s", "peak_bytes", "prefill_tok_s", "decode_tok_s"}
    assert min((report | only).values()) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run {folder}/absent.gguf -p Hi", "does not exist"),
        ("run {folder}/cut.gguf -p Hi", "truncated"),
        ("serve {folder}/page.gguf --port 0", "page.gguf"),
        ("run {tiny}", "no prompt"),
        ("chat {tiny} --temp -1", "temperature"),
        ("run {tiny} -p Hi --devices tpu", "no device 'tpu'"),
        ("bench {tiny} --profile --workers 1", "without workers"),
        ("bench {tiny} --streams 4 --chunk 2", "--chunk 2"),
        ("run {tiny} -p Hi --ctx 64 --devices cpu", "maximum context length is 64"),
    ],
)
def test_a_users_mistake_gets_one_message(tiny, tmp_path, arguments, cause):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-1000])
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    done = run(*FINBACK, *(word.format(folder=tmp_path, tiny=tiny) for word in arguments.split()))
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr
    assert re.fullmatch(f"finback: .*{cause}.*", done.stderr.splitlines()[-1])


def test_ctrl_c_ends_a_run_quietly(tiny):
    with running("run", tiny, *ENDLESS) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    assert "Traceback" not in err


def test_ctrl_c_during_the_first_imports_is_quiet():
    script = """
import runpy, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] in ("argparse", "logging", "numpy", "rich"):
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
runpy.run_module("finback", run_name="__main__")
"""
    done = run(sys.executable, "-c", script, "--help")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "\n")


def test_a_reader_that_leaves_ends_a_run_quietly(tiny):
    with running("run", tiny, *ENDLESS) as process:
        process.stdout.close()
        assert process.wait(PATIENCE) == 141
        assert "Error" not in process.stderr.read()


def test_serve_answers_until_ctrl_c(tiny):
    with running("serve", "-m", tiny, "--port", "0", "--ctx", "300", "--devices", "cpu") as process:
        url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        body = {"model": "any", "prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}/v1/completions", json.dumps(body).encode(), PATIENCE) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 2
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        assert "Traceback" not in process.stderr.read()


def test_python_exits_cleanly_with_a_model_still_at_work(tiny):
    script = """
import sys, finback
model = finback.load(sys.argv[1], devices=["cpu"])
generation = model.submit([5, 6], ignore_eos=True)
next(generation)
"""
    done = run(sys.executable, "-c", script, tiny)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.long
def test_the_demo_answers():
    done = run(*FINBACK, "run", "demo", "-p", "What is the capital of France?", "--temp", "0")
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")
