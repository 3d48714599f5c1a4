"""The benchmarks reach into the engine, so they must keep up with it. No speed is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"

pytestmark = pytest.mark.long


def run(script, *arguments, status=0):
    command = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


def results(output, kind):
    return [line for line in map(json.loads, output.splitlines()) if line["kind"] == kind]


def test_long_context_resumes_from_each_tier():
    sizes = "--depths", "256,512", "--cached-at", 512, "--decode", 8
    cached = results(run("long_context.py", "demo", *sizes), "cached")
    assert [(each["tier"], each["cached_tokens"], each["same_tokens"]) for each in cached] == [
        (tier, 384, True) for tier in ("device", "host", "disk")
    ]


def test_engram_rows_are_read(v41_mini):
    assert "That allows a prefill of" in run("engram_rows.py", v41_mini, "--tokens", 64)


def test_speculation_verifies_each_length_and_copies_alike():
    output = run("speculation.py", "demo", "--depth", 64)
    assert [each["tokens"] for each in results(output, "verify")] == list(range(1, 9))
    (copying,) = results(output, "copying")
    assert copying["same_answers"]
    assert copying["accepted"] > 0
    busy = results(output, "busy")
    assert [each["forced"] for each in busy] == [1, 3, 5]
    assert all(each["mean_drafts"] > 0.8 * each["forced"] for each in busy)


def test_speculation_simulates_three_and_four_tokens_a_step(mini_q2, mini_drafters):
    parts = ("--only", "verify", "simulated")
    output = run(
        "speculation.py", mini_q2, "--draft", mini_drafters["dspark"], "--depth", 8, *parts
    )
    assert [each["tokens"] for each in results(output, "verify")] == [6]
    simulated = results(output, "simulated")
    assert [each["tokens_a_step"] for each in simulated] == pytest.approx([3, 4], abs=0.1)
    assert all(each["same_answer"] for each in simulated)


def test_agents_takes_every_measurement():
    output = run("agents.py", "demo", "--depth", 256, "--turn", "5,65", "--tokens", 4)
    sampling = results(output, "sampling")
    assert [each["beside_another"] for each in sampling] == [False, True]
    assert min(each[key] for each in sampling for key in ("top_p", "mask", "penalty")) > 0
    (long_prompt,) = results(output, "long-prompt")
    assert long_prompt["max_gap_ms"] > 0
    assert [each["tokens"] for each in results(output, "turn-busy")] == [5, 65]


def test_busy_time_counts_overlaps_once_and_only_inside_the_window(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_time import Trace

    trace = Trace([(0, 2), (1.5, 4), (2, 3), (6, 7), (8, 20)])
    assert trace.busy_seconds((1, 9)) == 5
    shares = trace.shares([(1, 11)], untraced_s=8)
    assert (shares["busy"], shares["busy_traced"]) == (7 / 8, 7 / 10)
    assert Trace().shares([(1, 11)], untraced_s=8)["busy"] is None


def test_rounding_repeats_itself_and_tells_two_prompts_apart():
    demo = BENCHMARKS.parent / "src/finback/weights/demo.gguf"
    lines = list(map(json.loads, run("rounding.py", demo).splitlines()))
    assert [each["short again"] for each in lines] == [0, 0, 0]
    assert all(each["another prompt"] > each["short in two steps"] for each in lines)


def test_tensor_parallel_times_a_lone_rank(mini_q2):
    output = run("tensor_parallel.py", mini_q2, "--device", "cpu", "--depth", 80, "--tokens", 4)
    assert 0.25 < results(output, "bytes")[0]["share"] < 1
    assert results(output, "measured")[0]["step_ms"] > 0


def test_http_stream_gets_every_token():
    assert "decode tokens/s" in run("http_stream.py", "demo", "--depth", 64, "--runs", 1)


def test_prefix_cache_reads_from_both_tiers(tmp_path):
    output = run("prefix_cache.py", tmp_path, "--tokens", 4096, "--segments", 4)
    assert "4096 tokens from disk" in output
    assert "4096 tokens from memory" in output


@pytest.mark.parametrize("script", ["formats.py", "refusals.py", "llama_cpp.py", "placements.py"])
def test_those_that_need_more_than_is_here_still_start(script):
    assert run(script, "--help").startswith(f"usage: {script}")


def test_figures_go_on_after_one_that_overruns(tmp_path, mini_q2):
    (model := tmp_path / "flash.gguf").symlink_to(mini_q2)
    flags = "--ram", tmp_path, "--seconds", 0.01
    output = run("figures.py", tmp_path, "agents", "depth", *flags, status=1)
    assert [line.split()[:2] for line in output.splitlines()] == [
        ["agents:", "overran"],
        ["depth:", "overran"],
    ]
    assert (tmp_path / "depth.txt").read_text() == f"$ long_context.py {model}\n"
    assert model.exists()  # since this run did not write it
