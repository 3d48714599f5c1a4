"""`finback bench` on a small model: what its profile counts, and that nothing is cached."""

import json
from dataclasses import replace

import pytest
import torch

import finback
from finback.chat.prompt import encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.cli.main import main
from finback.core.errors import DeviceMemoryError, EngineError
from finback.engine.benchmark import agents, rates, turns
from finback.ops.interface import Ops, V41Ops
from finback.profiling import steps
from finback.profiling.report import Limits, OpTime
from finback.stage.runner.results import FinalStep
from finback.weights.checkpoint import open_checkpoint
from finback.weights.synth import write_synthetic
from finback.weights.synth.presets import PRESETS

STEP_OPS = {name for name in vars(Ops) if name[0] != "_"} - {"pack", "fork_join", "sum_parts"}
SMALL = replace(PRESETS["mini"], layers=4, hidden_size=256, heads=4, index_heads=4, index_top_k=8)
ON_CPU = {"devices": ["cpu"], "backend": "reference", "ctx": 1024}
FLAGS = ["--devices", "cpu", "--backend", "reference", "--ctx", "1024"]
DEPTH, CHUNK = 140, 96


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "small.gguf"
    write_synthetic(path, SMALL)
    return path


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(rates, "DECODE_TOKENS", 2)
    monkeypatch.setattr(rates, "WARM_UP_TOKENS", 1)
    monkeypatch.setattr(steps, "DECODE_STEPS", 1)
    monkeypatch.setattr("finback.hardware.bandwidth.DEVICE_BYTES", 2**22)
    monkeypatch.setattr("finback.profiling.limits.CPU_MATRIX", 128)


def bench(capsys, *argv):
    assert main(["bench", *map(str, argv)]) == 0
    return capsys.readouterr().out


def ops_of(step):
    return [op for stage in step["stages"] for op in stage["ops"]]


def total(step, key, op, variant=""):
    named = [each for each in ops_of(step) if each["op"] == op]
    return sum(each[key] for each in named if each["variant"].startswith(variant))


def check_profile(profile, path, num_seqs):
    checkpoint = open_checkpoint(path)
    config = checkpoint.config

    def stored(*endings):
        return sum(t.nbytes for name, t in checkpoint.tensors.items() if name.endswith(endings))

    assert [(s["kind"], s["depth"], s["streams"], s["tokens"]) for s in profile["steps"]] == [
        ("prefill", DEPTH, 1, CHUNK),
        ("decode", DEPTH, 1, 1),
        ("decode", DEPTH, num_seqs, num_seqs),
    ]
    for step in profile["steps"]:
        assert {op["method"] for op in ops_of(step)} == STEP_OPS
        assert min(step["step_s"], *(op["seconds"] for op in ops_of(step))) > 0
        assert step["ops_s"] == pytest.approx(sum(op["seconds"] for op in ops_of(step)))
        assert total(step, "calls", "attend") == config.layers
        assert total(step, "weight_bytes", "project", "output_b") == stored("attn_output_b.weight")
        values = config.layers * config.q_rank * config.heads * config.head_dim
        assert total(step, "flops", "project", "q_b") == 2 * step["tokens"] * values

    routed = stored("_exps.weight")
    chunk, one, several = (
        total(step, "weight_bytes", "apply_experts", "routed") for step in profile["steps"]
    )
    assert one == routed * config.experts_used // config.experts
    assert one < several <= chunk <= routed

    decode, per_entry = profile["steps"][1], 4 * config.heads * config.head_dim
    entries = {0: 0, 4: config.index_top_k, 128: 1}
    seen = sum(config.window + entries[ratio] for ratio in config.ratios)
    assert total(decode, "flops", "attend") == seen * per_entry


@pytest.mark.usefixtures("decode_once")
def test_a_profile_counts_every_op_of_a_split_model(small, capsys):
    shape = ["--depth", DEPTH, "--chunk", CHUNK, "--streams", "1,2", "--devices", "cpu,cpu"]
    profile = json.loads(bench(capsys, small, *FLAGS, *shape, "--profile", "--json"))["profile"]
    check_profile(profile, small, num_seqs=2)
    assert min(profile["limits"]["cpu"].values()) > 0
    assert "the copies between stages" in profile["left_out"]
    assert [stage["layers"] for stage in profile["steps"][0]["stages"]] == [[0, 1], [2, 3]]


@pytest.mark.long
def test_a_profile_counts_every_op_of_v41(v41_tiny, capsys):
    report = json.loads(bench(capsys, v41_tiny, *FLAGS, "--depth", 50, "--profile", "--json"))
    own = {name for name in vars(V41Ops) if name[0] != "_"}
    expected = (STEP_OPS | own) - {"compress_kv", "compress_keys", "sum_parts"}
    decode, config = report["profile"]["steps"][-1], open_checkpoint(v41_tiny).config
    assert {op["method"] for op in ops_of(decode)} == expected
    keys = 8 * config.sharing.candidate_blocks
    per_key = 2 * config.index_heads * config.index_dim
    assert total(decode, "flops", "indexer_topk_among") == keys * per_key


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cuda:0"])
def test_a_profile_counts_every_op_on_a_gpu(mini_q2, capsys, devices):
    shape = ["--depth", DEPTH, "--chunk", CHUNK, "--streams", "1,4", "--devices", devices]
    report = json.loads(bench(capsys, mini_q2, *shape, "--ctx", 2048, "--profile", "--json"))
    check_profile(report["profile"], mini_q2, num_seqs=4)


@pytest.mark.usefixtures("decode_once")
def test_the_table_follows_the_rates(small, capsys):
    out = bench(capsys, small, *FLAGS, "--depth", 3, "--profile")
    marks = ["decode tokens/s", "Limits of cpu", "Prefill of 3 tokens", "Decode of 1 stream at"]
    assert sorted(marks, key=out.index) == marks
    assert out.count("  linear q_b ") == 2


@pytest.mark.usefixtures("decode_once")
def test_every_profiled_sequence_decodes_from_the_prefilled_kv_cache(small, monkeypatch):
    logits, launch = [], FinalStep.__init__

    def note_logits(self, batch, outputs, *rest):
        logits.append(outputs.logits)
        launch(self, batch, outputs, *rest)

    def same_tokens(self, population, k):
        return list(range(k))

    monkeypatch.setattr(FinalStep, "__init__", note_logits)
    monkeypatch.setattr("random.Random.choices", same_tokens)
    steps.profile_and_close(finback.load(small, max_streams=2, **ON_CPU), [DEPTH], [2])
    torch.testing.assert_close(*logits[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("flops", "expected"), [(0, (0.25, "memory")), (300, (0.75, "compute"))])
def test_a_share_is_of_the_nearer_limit(flops, expected):
    op = OpTime(op="", variant="", calls=1, seconds=4, bytes=10, weight_bytes=0, flops=flops)
    assert op.share(Limits(bytes_s=10, flops_s=100)) == expected


def test_a_failed_profile_leaves_the_rates(small, capsys, monkeypatch):
    def fail(*arguments):
        raise DeviceMemoryError("Memory ran out.")

    monkeypatch.setattr(steps, "profile_and_close", fail)
    assert main(["bench", str(small), *FLAGS, "--depth", "3", "--profile", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["runs"][0]["decode_tok_s"] > 0


@pytest.mark.usefixtures("decode_once")
def test_no_run_finds_its_prompt_in_the_cache(small, tmp_path, monkeypatch):
    def cached_after_a_run():
        with finback.load(small, kv_disk_dir=tmp_path, **ON_CPU) as model:
            rates.measure(model.submit, model.placement.capacity, SMALL.vocab, DEPTH, 1)
            return model.stats().cached_tokens

    assert [cached_after_a_run(), cached_after_a_run()] == [0, 0]
    monkeypatch.setattr("random.Random.choices", lambda self, population, k: list(range(k)))
    with pytest.raises(EngineError, match="from the prefix cache"):
        cached_after_a_run()


@pytest.fixture
def short_sessions(monkeypatch):
    monkeypatch.setattr(turns, "TIMED_TURNS", 1)
    monkeypatch.setattr(agents, "TURNS", 2)
    monkeypatch.setattr(agents, "HISTORY_TOKENS", (130, 300))
    monkeypatch.setattr(agents, "RESULT_TOKENS", (5, 40))
    monkeypatch.setattr(agents, "REPLY_TOKENS", (2, 5))


@pytest.mark.usefixtures("decode_once")
def test_turns_and_agents_are_reported(short_sessions, capsys):
    flags = ["demo", "--devices", "cpu", "--ctx", 512, "--depth", "8,128", "--turn", "3,70"]
    report = json.loads(bench(capsys, *flags, "--agents", 2, "--json"))
    shapes = [(turn["depth"], turn["tokens"]) for turn in report["turns"]]
    assert shapes == [(8, 3), (8, 70), (128, 3), (128, 70)]
    assert min(turn["ttft_s"] for turn in report["turns"]) > 0
    run = report["agents"]
    assert list(run) == ["agents", "ttft_p50_s", "ttft_p95_s", "itl_p99_s", "output_tok_s"]
    assert run["agents"] == 2
    assert 0 < run["ttft_p50_s"] <= run["ttft_p95_s"]
    text = bench(capsys, *flags, "--agents", 1)
    assert "first token ms" in text
    assert "1 agent: " in text


def test_agents_get_a_slot_each_and_a_pool_for_all(monkeypatch):
    asked = {}

    def note_options(path, **options):
        asked.update(options)
        raise EngineError("Nothing is loaded.")

    monkeypatch.setattr(finback, "load", note_options)
    assert main(["bench", "demo", "--agents", "8"]) == 1
    assert asked["max_streams"] == 8
    assert asked["ctx"] > sum(script.length for script in agents.scripts_for(8))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--turn 5 --no-prefix-cache", "need the prefix cache"),
        ("--agents 2 --no-prefix-cache", "need the prefix cache"),
        ("--depth 8 --turn 5,504", "needs a context of 513 tokens"),
        ("--depth 8 --agents 2", "--agents 2 needs a context of"),
    ],
)
def test_turns_that_cannot_be_measured_are_refused(capsys, flags, cause):
    assert main(["bench", "demo", "--devices", "cpu", "--ctx", "512", *flags.split()]) != 0
    assert cause in capsys.readouterr().err


def test_turns_sample_as_a_chat_with_tools_does():
    tokenizer = Tokenizer(open_checkpoint("demo").vocabulary)
    tool = {"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}
    prompt = encode_chat(tokenizer, [{"role": "user", "content": "Hi"}], tools=[tool])
    assert prompt.top_p == turns.CHAT_TOP_P
