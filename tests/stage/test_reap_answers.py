"""A REAP-compact model answers as the whole model does when its pruned experts are never chosen."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch

import finback
from finback.cli.main import main
from finback.engine.benchmark import rates
from finback.profiling import steps
from finback.weights.checkpoint import open_checkpoint
from finback.weights.synth import write_synthetic
from support.cluster import Nodes
from support.pruning import write_compact, write_masked
from support.speculating import Steered, speculate
from support.stages import logits_of, open_split, open_stage, sampled_after, text

REPORT = Path(__file__).parents[1] / "data" / "reports" / "reap-compact.json"
KEEP = (16, 9, 16, 6, 13, 12)  # with a pruned hash layer, odd counts, and a layer with no choice
TOKENS = text(24)
SIZES = {"ctx": 256, "chunk": 128}


@pytest.fixture(scope="module")
def compact(mini_q2, tmp_path_factory):
    return write_compact(mini_q2, tmp_path_factory.mktemp("models") / "compact.gguf", KEEP)


@pytest.fixture(scope="module")
def masked(mini_q2, tmp_path_factory):
    return write_masked(mini_q2, tmp_path_factory.mktemp("models") / "masked.gguf", KEEP)


@pytest.fixture(scope="module")
def expected(masked):
    with open_stage(masked, backend="cpu", ctx=256) as stage:
        return logits_of(stage, TOKENS)


def test_the_reported_file_loads_and_gives_the_masked_files_logits(tmp_path):
    case = json.loads(REPORT.read_text())
    recipe, source, logits = case["gguf"], tmp_path / "mini.gguf", []
    write_synthetic(source, "mini", recipe["mix"], seed=recipe["seed"])
    for write in (write_masked, write_compact):
        path = write(source, tmp_path / f"{write.__name__}.gguf", recipe["keep"])
        with finback.load(path, devices=["cpu"], ctx=512) as model:
            logits.append(model.logits(list(range(300, 340))))
    assert (logits[0] - logits[1]).abs().mean() <= case["expect"]["mean_logit_gap"]


def test_the_reference_backend(mini_q2, compact, masked):
    def logits(path):
        with open_stage(path, backend="reference", ctx=256, roundings=False) as stage:
            return logits_of(stage, TOKENS[:6])

    found = logits(compact)
    torch.testing.assert_close(found, logits(masked), rtol=0, atol=1e-4)
    assert (found - logits(mini_q2)).abs().mean() > 0.05


def test_the_cpu_backend_whole_and_split(compact, expected, monkeypatch):
    with (
        open_stage(compact, backend="cpu", ctx=256) as whole,
        open_split(compact, ["cpu"] * 3, [2, 4], backend="cpu", ctx=256) as split,
    ):
        monkeypatch.delattr("finback.ops.cpu.compiler.Compiler.load")  # every kernel is ready
        assert torch.equal(logits_of(whole, TOKENS), expected)
        assert torch.equal(logits_of(split, TOKENS), expected)


def test_a_worker(compact, expected, tmp_path):
    with closing(Nodes(tmp_path)) as nodes:
        nodes.worker(compact, "4:output")
        with nodes.load(compact, "0:3", **SIZES) as model:
            assert torch.equal(model.logits(TOKENS), expected)
    assert [stage.hot_experts for stage in model.placement.stages] == [47, 25]


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_an_unpruned_drafter(compact, masked, mini_drafters, kind):
    def answer(path):
        with finback.load(path, devices=["cpu"], draft=mini_drafters[kind], **SIZES) as model:
            speculate(model, Steered(proposed=3, forced=3))
            tokens = list(model.submit(TOKENS, max_tokens=8, seed=2, logprobs=1, ignore_eos=True))
            assert model.stats().drafted_tokens > 8
            return tokens

    assert answer(compact) == answer(masked)


def test_a_profile_counts_the_experts_that_a_token_reads(compact, capsys, monkeypatch):
    monkeypatch.setattr(rates, "DECODE_TOKENS", 2)
    monkeypatch.setattr(rates, "WARM_UP_TOKENS", 1)
    monkeypatch.setattr(steps, "DECODE_STEPS", 1)
    monkeypatch.setattr("finback.hardware.bandwidth.DEVICE_BYTES", 2**22)
    monkeypatch.setattr("finback.profiling.limits.CPU_MATRIX", 128)
    flags = ["--devices", "cpu", "--ctx", "256", "--chunk", "32", "--depth", "8"]
    assert main(["bench", str(compact), *flags, "--profile", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (stage,) = report["profile"]["steps"][1]["stages"]
    read = sum(op["weight_bytes"] for op in stage["ops"] if op["variant"].startswith("routed"))
    checkpoint = open_checkpoint(compact)
    assert read == 6 * len(KEEP) * checkpoint.expert_bytes(0)
    assert report["hot_experts"] == sum(KEEP)


@pytest.mark.gpu
def test_a_gpu_whole_and_offloaded(compact, masked):
    def run(path, **options):
        """Small, medium and large steps, which differ in their kernels and in their fetches."""
        with open_stage(path, "cuda:0", ctx=1280, **options) as stage:
            logits = [logits_of(stage, text(14), 5), logits_of(stage, text(1200, 1), 1100)]
            return torch.cat(logits), sampled_after(stage, TOKENS, 20), stage.expert_report()

    (whole, sampled, _), (wanted, *_) = run(compact), run(masked)
    # The number of experts chooses among the GEMMs of a prompt, which add in different orders.
    errors = (whole - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors[:14].max() < 1e-3
    assert errors.median() < 0.03
    # With up to 36 cold experts, the layer that kept only six is resident among offloaded ones.
    for cold, pinned in [(20, 2**40), (36, 2**40), (36, 0), (60, 2**40)]:
        logits, tokens, report = run(compact, cold=cold, pinned=pinned)
        assert torch.equal(logits, whole), (cold, pinned)
        assert tokens == sampled, (cold, pinned)
        assert report.misses > 0
    assert torch.equal(run(compact, cold=36, assists=True)[0], whole)
