"""The soak's checks must notice what they are for, and the soak must keep up with the server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize(
    ("tokens", "whole", "passes"),
    [
        ("abcd", True, True),
        ("ab", False, True),
        ("abc", True, False),
        ("acd", False, False),
        ("abbc", False, False),
        ("abcdd", True, False),
    ],
)
def test_a_probe_notices_a_lost_or_repeated_token(tokens, whole, passes):
    from soak_client import Answer, Client, Failure
    from soak_probes import Probe, Probes

    table = {"a": -1.0}
    chunks = [{"logprobs": {"tokens": [token], "top_logprobs": [table]}} for token in tokens]
    answer = Answer(0, chunks, {"cache_n": 0} if whole else {})
    client = Client("http://127.0.0.1", patience=1)
    probes, probe = Probes(client, same_bits=True), Probe({}, list("abcd"), [table] * 4)
    if passes:
        probes.compare(probe, answer)
        assert client.counts["probe tokens"] == len(tokens)
    else:
        with pytest.raises(Failure, match="tokens were"):
            probes.compare(probe, answer)


@pytest.mark.parametrize(
    ("on_cpu", "from_disk", "missing"),
    [(1, 1, []), (0, 1, ["that the CPU computed"]), (1, 0, ["read from the file"])],
)
def test_a_hybrid_with_too_little_ram_must_use_the_cpu_and_the_disk(on_cpu, from_disk, missing):
    from soak import parse_arguments
    from soak_evidence import Evidence

    from finback.core.placement import ExpertReport, StagePlacement
    from finback.engine.engine import Stats

    held = {"layers": range(3), "embedding": True, "head": True, "bytes": 1, "budget": 2}
    stage = StagePlacement(
        device="cuda:0", backend="triton", cold_experts=7, cpu_assists=True, **held
    )
    status = {
        "health": "ok",
        "engine": dict.fromkeys(Stats.__annotations__, 1),
        "experts": vars(ExpertReport(5, 7, 1, 2, on_cpu, from_disk)),
        "placement": {"stages": [vars(stage)]},
    }
    evidence = Evidence(parse_arguments(["model", "--host-ram", "28", "--clients", "0"]))
    evidence.note(1, status)
    expected = [f"It never exercised: misses {each}." for each in missing]
    assert evidence.problems({"probes": 1}) == expected


@pytest.mark.faults
def test_a_short_soak_deals_its_faults_and_gets_the_same_bits():
    sizes = "--minutes 0 --faults 3 --clients 1 --longest 200 --probes 2 --agents 1 --history 400"
    command = [sys.executable, BENCHMARKS / "soak.py", "demo", "--workers", "1", "--same-bits"]
    result = subprocess.run([*command, *sizes.split()], capture_output=True, text=True)
    assert "faults: 3\n" in result.stdout, result.stdout + result.stderr
    assert int(re.search(r"(\d+)\W+probes with the same bits", result.stdout)[1]) >= 3
    # So short a run need not reach every feature, or end its warm-up.
    failures = [line for line in result.stderr.splitlines() if line.strip()]
    assert all(re.search("never exercised| grew from ", line) for line in failures), result.stderr
