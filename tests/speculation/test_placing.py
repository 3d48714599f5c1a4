"""Where a drafter goes: in the plan, on workers, and in `finback check`."""

import pytest

import finback
from finback.cli.main import main
from finback.core.errors import ClusterError, OptionError
from finback.core.placement import LayerRange
from finback.core.units import GIB
from finback.hardware.devices import Gpu, Hardware
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.synth.drafters import write_synthetic_drafter
from support.cluster import Nodes
from support.speculating import Steered, check_every_drafter, speculate
from support.stages import text
from support.waiting import PATIENCE

CARD = {"name": "Card", "architecture": "sm_90", "free": 8 * GIB, "total": 8 * GIB}
GPUS = tuple(Gpu(device=f"cuda:{index}", integrated=False, **CARD) for index in range(3))
SIZES = {"ctx": 256, "chunk": 128, "max_streams": 2}


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path)
    yield nodes
    nodes.close()


@pytest.fixture
def planned(mini_q2, mini_drafters):
    def planned(kind, layer_range=None, devices="cuda:0,cuda:1,cuda:2", **options):
        checkpoint = with_drafter(open_checkpoint(mini_q2), mini_drafters.get(kind))
        hardware = Hardware(gpus=GPUS, host_free=8 * GIB)
        options = Options(devices=devices, **SIZES, **options)
        return checkpoint, plan(checkpoint, hardware, options, layer_range).stages

    return planned


def test_the_last_stage_pays_for_the_drafter_and_its_embedding(planned):
    (checkpoint, stages), (_, plain) = planned("mtp"), planned(None)
    assert stages[:2] == plain[:2]
    weights = checkpoint.drafter.nbytes + checkpoint.tensors["token_embd.weight"].nbytes
    assert weights < stages[2].bytes - plain[2].bytes < weights + 2**21


def test_the_planner_keeps_the_taps_with_the_head(planned):
    assert [stage.layers.start for stage in planned(None)[1]] == [0, 2, 4]
    assert [stage.layers.start for stage in planned("dspark")[1]] == [0, 2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "1,1,1"}, "--split starts the last device at layer 4"),
        (
            {"layer_range": LayerRange(4, 6, True), "devices": "cuda:0"},
            "a node has layers 4:5 and output",
        ),
        ({"layer_range": LayerRange(0, 4, False)}, "a node has layers 0:3"),
        ({"layer_range": LayerRange(2, 6, True)}, "too few for 3 devices"),
    ],
)
def test_a_cut_among_the_taps_is_refused(planned, options, cause):
    with pytest.raises(OptionError, match=f"reads layers 3, 4, 5, .*{cause}"):
        planned("dspark", **options)


def test_a_drafter_without_speculation_is_refused(mini_q2, mini_drafters):
    with pytest.raises(OptionError, match="turned off"):
        finback.load(mini_q2, draft=mini_drafters["mtp"], speculation=False)


def test_check_examines_a_drafter_too(mini_q2, mini_drafters, tmp_path, capsys):
    assert main(["check", str(mini_q2), "--mtp", str(mini_drafters["mtp"])]) == 0
    assert "mtp, which fits the model" in capsys.readouterr().out
    drafter = with_drafter(open_checkpoint(mini_q2), mini_drafters["mtp"]).drafter
    damaged = bytearray(mini_drafters["mtp"].read_bytes())
    _, offset, _ = drafter.checkpoint.tensors["enorm.weight"].extent
    damaged[offset : offset + 4] = b"\xff" * 4
    (tmp_path / "mtp.gguf").write_bytes(damaged)
    assert main(["check", str(mini_q2), "--draft", str(tmp_path / "mtp.gguf")]) == 1
    assert "enorm.weight has a NaN" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "own", "theirs"), [("dspark", "0:2", "3:output"), ("mtp", "0:2", "3:5")]
)
def test_across_a_link(mini_q2, mini_drafters, nodes, kind, own, theirs):
    """With the drafter on the worker, and beside a head that has no layers."""
    nodes.worker(mini_q2, theirs, "--draft", mini_drafters[kind])
    with nodes.load(mini_q2, own, draft=mini_drafters[kind], **SIZES) as model:
        drafter, prompt = Steered(proposed=model._engine.speculation.proposed, forced=7), text(117)
        plain = check_every_drafter(model, prompt, 18, temperature=0, logprobs=2)
        speculate(model, drafter)
        before, options = model.stats(), {"temperature": 0, "logprobs": 2, "ignore_eos": True}
        assert list(model.submit(prompt, max_tokens=18, **options)) == plain
        assert model.stats().drafted_tokens > before.drafted_tokens + 18
        resumed = model.submit(prompt + [token.id for token in plain[:13]], max_tokens=5, **options)
        assert list(resumed) == plain[13:]
        assert resumed.cached_tokens == 128


@pytest.mark.long
@pytest.mark.parametrize("seed", [None, 1])
def test_a_worker_with_another_drafter_is_named(mini_q2, mini_drafters, nodes, tmp_path, seed):
    flags = []
    if seed:
        write_synthetic_drafter(tmp_path / "other.gguf", "mini", "mtp", seed)
        flags = ["--draft", tmp_path / "other.gguf"]
    nodes.worker(mini_q2, "3:output", *flags)
    with pytest.raises(ClusterError, match="need the same --draft"):
        nodes.loading(mini_q2, "0:2", draft=mini_drafters["mtp"], **SIZES).result(PATIENCE)


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_drafter_reads_just_what_the_plan_counts(mini_q2, mini_drafters, kind):
    left = {}

    def progress(task, done, total):
        left[task] = total - done

    with finback.load(
        mini_q2, devices=["cpu"], draft=mini_drafters[kind], progress=progress, **SIZES
    ):
        assert left["Loading the drafter"] == 0
