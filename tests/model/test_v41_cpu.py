"""V4.1 on the CPU's kernels: against the golden logits, and the same bits however it is run."""

import pytest
import torch

import finback
from finback.core.sampling import Sampling
from finback.ops.cpu import launcher
from finback.ops.cpu.compiler import Compiler
from finback.weights.checkpoint import open_checkpoint
from finback.weights.synth.drafters import write_synthetic_drafter
from support.golden import V41_LOW_PRECISION, against_golden, load_golden
from support.speculating import Steered, speculate
from support.stages import logits_of, open_split, open_stage, span, text
from support.v41_layouts import llama_cpp_keys, llama_cpp_tensors, write_tensors

LONG, SLOW = pytest.mark.long, pytest.mark.slow


@pytest.fixture(scope="module")
def stage(v41_mini):
    with torch.device("meta"), open_stage(v41_mini, ctx=700, backend="cpu") as stage:
        yield stage


@pytest.fixture(scope="module")
def llama_cpp_stage(v41_mini, tmp_path_factory):
    checkpoint, path = open_checkpoint(v41_mini), tmp_path_factory.mktemp("models") / "llama.gguf"
    write_tensors(path, llama_cpp_keys(checkpoint), llama_cpp_tensors(checkpoint))
    with torch.device("meta"), open_stage(path, ctx=700, backend="cpu") as stage:
        yield stage


@pytest.mark.parametrize(
    ("layout", "chunk"),
    [
        ("stage", None),
        *(pytest.param("stage", chunk, marks=LONG) for chunk in (128, 7)),
        pytest.param("llama_cpp_stage", None, marks=LONG),
        pytest.param("stage", 1, marks=SLOW),
        *(pytest.param("llama_cpp_stage", chunk, marks=SLOW) for chunk in (128, 7, 1)),
    ],
)
def test_it_has_the_goldens_logits(request, layout, chunk):
    golden = load_golden("v41-mini")
    logits = logits_of(request.getfixturevalue(layout), golden["tokens"].tolist(), chunk)
    found = against_golden(logits, golden, "rounded")
    print(found)
    assert found.within(V41_LOW_PRECISION)


@pytest.mark.long
def test_in_small_steps_a_token_has_the_same_bits_whatever_the_other_tokens(stage):
    """The tokens pass where the encoder's indexers, and then the candidates, start to drop some."""
    prompt, rest = text(61), text(64, seed=1)
    stage.step([span(prompt)]).result()
    alone = logits_of(stage, rest, 1, start=61)
    for size in (7, 64):
        stage.step([span(prompt)]).result()
        assert torch.equal(logits_of(stage, rest, size, start=61), alone)
    stage.step([span(prompt + rest[:3])]).result()
    for i in range(3, 7):
        other = span(text(81 - 6 * i, seed=i), slot=3)
        results = stage.step([other, span([rest[i]], 61 + i, wants_logits=True)]).result()
        assert torch.equal(results[1].logits[0], alone[i])


@LONG
def test_neither_threads_nor_cuts_change_a_bit(stage, v41_mini, monkeypatch):
    tokens = text(121)
    expected = logits_of(stage, tokens, 120)
    monkeypatch.setattr(launcher, "MIN_TEAM_WORK", 0)
    with open_split(v41_mini, ["cpu"] * 5, [1, 3, 7, 8], backend="cpu") as split:
        before = torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            assert torch.equal(logits_of(split, tokens, 120), expected)
        finally:
            torch.set_num_threads(before)


def test_no_step_waits_for_a_compilation(v41_mini, monkeypatch):
    with open_stage(v41_mini, backend="cpu") as stage:
        monkeypatch.delattr(Compiler, "load")
        for num_tokens in (1, 140):
            (result,) = stage.step([span(text(num_tokens), sampling=Sampling(top_p=0.9))]).result()
            assert len(result.tokens) == 1


def test_a_cpu_gets_its_own_kernels_by_default(v41_mini):
    with finback.load(v41_mini, devices=["cpu"], ctx=256) as model:
        assert [each.backend for each in model.placement.stages] == ["cpu"]
        assert len(list(model.submit(text(5), max_tokens=3, ignore_eos=True))) == 3


@LONG
def test_its_drafter_changes_no_bit_of_an_answer(v41_mini, tmp_path):
    write_synthetic_drafter(dspark := tmp_path / "dspark.gguf", "v41-mini", "dspark")
    with finback.load(v41_mini, devices=["cpu"], ctx=256, draft=dspark) as model:

        def answer(speculation):
            speculate(model, speculation)
            generation = model.submit(text(100), max_tokens=5, temperature=0, logprobs=0)
            return [(token.id, token.logprob) for token in generation]

        drafted = answer(Steered(proposed=5, forced=5))
        assert model.stats().drafted_tokens > 0
        assert answer(None) == drafted
