"""CPU-assisted offload: cold experts that the CPU computes."""

import pytest
import torch

from finback.ops.operands import PADDING_END, Experts, Matrix, Routing, Step
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton.handover import NO_BUS, BusPart, hand_over, take_back
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.residency import Residency
from finback.stage.loading.reader import open_reader
from finback.weights.checkpoint import open_checkpoint
from support.golden import LOW_PRECISION, against_golden, load_golden
from support.stages import logits_of, open_stage, text
from support.twins import error

assisted = pytest.importorskip("finback.stage.offload.assisted", reason="needs llvmlite")

GPU = "cuda:0"
CHOSEN = [[9, 0, 8, 1, 7, 6], [0, 1, 2, 7, 3, 4], [9, 8, 7, 6, 5, 4]]  # the last token is padding
DEVICE = GPU if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == GPU))]
)
@pytest.mark.parametrize(
    ("bus", "handed"),
    [
        (NO_BUS, [{9, 8, 7, 6}, {7}]),
        (BusPart(0.0, 0.4), [{7, 6}, {7}]),
        (BusPart(0.0, 0.7), [{6}, set()]),
        (BusPart(1.0, 0.25), [{7, 6}, set()]),
    ],
)
def test_the_cpu_computes_the_last_misses_of_each_token(mini_q2, device, bus, handed):
    def integers(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    checkpoint, host = open_checkpoint(mini_q2), torch.device("cpu")
    config, tensors = checkpoint.config, checkpoint.routed_experts(3)
    assistant = assisted.Assistant(config, pinned=device == GPU)
    with open_reader(host) as read:
        data = [read(tensor) for tensor in tensors]
    compute = assistant.adopt(3, tensors, data)
    matrices = (
        Matrix(t.format, t.shape, d.view(16, -1)) for t, d in zip(tensors, data, strict=True)
    )
    experts = Experts(*matrices, config.expert_limits[3])
    source = {"generator": torch.Generator().manual_seed(0), "device": host}
    x, weights = torch.randn(3, config.hidden_size, **source).half(), torch.rand(3, 6, **source)
    routing = Routing(integers(CHOSEN), weights.to(device))
    step = Step(None, integers([[0, 0, 0, 2], [1, 0, 0, 2], [0, 0, 0, PADDING_END]]), None, 2)
    uses, lookups = integers([0] * 16, torch.int64), integers([0, 0], torch.int64)
    residency = Residency(integers([*range(5), *[-1] * 11]), None, uses, lookups, *[None] * 5)
    launch = Launcher(Target.of(torch.device(device)), torch.device(device))

    kept = hand_over(launch, assistant.handover, x.to(device), routing, residency, step, bus)
    on_cpu = kept.cpu() < 0
    compute(3)
    outputs = torch.full((3, 6, config.hidden_size), 5.0, device=device)
    take_back(launch, assistant.handover, kept, outputs)

    chosen, outputs = routing.experts.cpu(), outputs.cpu()
    assert [set(chosen[token, on_cpu[token]].tolist()) for token in range(3)] == [*handed, set()]
    assert torch.equal(kept.cpu()[~on_cpu], chosen[~on_cpu])
    expected = ReferenceOps(config, host).moe(x.float(), experts, Routing(chosen, weights))
    assert error(outputs[on_cpu], expected[on_cpu]) < 0.03
    assert (outputs[~on_cpu] == 5).all()
    assert lookups.tolist() == [7, 5]
    assert uses.tolist() == [2, 2, 1, 1, 1, 0, 1, 2, 1, 1, *[0] * 6]


@pytest.mark.parametrize(
    "micros",
    [(200, 100, 1100), (175, 694, 1559), (100, 3000, 18000), (5000, 100, 600), (175, 400, 390)],
    ids=["even", "slow-to-start", "slow-cpu", "slow-bus", "noisy"],
)
def test_the_cpu_takes_no_job_that_the_bus_alone_would_finish_sooner(micros):
    fetching, one_job, all_jobs = (each / 1e6 for each in micros)
    bus = assisted.balanced(fetching, one_job, all_jobs, 6)

    def seconds(misses, fetched):
        jobs = misses - fetched
        on_cpu = assisted.WAKING_SECONDS + one_job + (jobs - 1) * (all_jobs - one_job) / 5
        return max(fetched * fetching, on_cpu if jobs else 0)

    for misses in range(1, 7):
        taken = seconds(misses, min(int(bus.lead + bus.share * misses + 0.5), misses))
        assert taken <= misses * fetching
        assert taken <= 1.1 * min(seconds(misses, fetched) for fetched in range(misses + 1))


def test_timing_the_cpu_gives_it_so_many_jobs_and_new_experts_each_round(mini_q2):
    assistant, seen = assisted.Assistant(open_checkpoint(mini_q2).config, pinned=False), []
    assistant.seconds_for(
        lambda num_tokens: seen.append(assistant.handover.experts[:num_tokens].tolist()), 3, 2, 2
    )
    assert seen == [[[0, 1, -1, -1, -1, -1]], [[2, 0, -1, -1, -1, -1]]]


@pytest.fixture(params=[2**40, 3_600_000, 0], ids=["pinned", "partly", "unpinned"])
def stage(request, mini_q2, monkeypatch):
    """The CPU takes half of a pinned layer's misses, however fast this machine's is."""
    monkeypatch.setattr(assisted, "balanced", lambda *timings: BusPart(0.0, 0.5))
    ctx = max(1280, len(load_golden("mini-q2")["tokens"]))
    with open_stage(mini_q2, GPU, ctx=ctx, cold=70, pinned=request.param, assists=True) as opened:
        yield opened


@pytest.mark.gpu
def test_logits_meet_the_limits_and_depend_on_no_other_token_or_request(stage):
    first = logits_of(stage, text(21), 1)
    golden = load_golden("mini-q2")
    for chunk in (7, 40, 1100):
        found = against_golden(
            logits_of(stage, golden["tokens"].tolist(), chunk), golden, "rounded"
        )
        assert found.within(LOW_PRECISION), f"chunks of {chunk}"
    logits_of(stage, text(1200, seed=1), 1100)
    assert torch.equal(logits_of(stage, text(21), 5), first)
    assert stage.expert_report().misses > stage.expert_report().hits > 0


@pytest.mark.gpu
def test_only_small_steps_change_their_bits(mini_q2):
    """The split between the CPU and the bus is the one that this machine measures."""
    with open_stage(mini_q2, GPU) as whole:
        expected = logits_of(whole, text(100))
    with open_stage(mini_q2, GPU, cold=70, assists=True) as hybrid:
        logits_of(hybrid, text(9), 1)
        assert torch.equal(logits_of(hybrid, text(100)), expected)
