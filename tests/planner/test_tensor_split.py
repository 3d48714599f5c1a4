"""Plans in which a stage spans several devices."""

import json

import pytest

from finback.cli.main import main
from finback.core.errors import DeviceError, OptionError
from finback.core.placement import LayerRange
from finback.core.units import GIB
from finback.hardware.assumed import assume
from finback.planner.cluster import plan_assumed
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.preflight import place_on
from finback.planner.report.rank_time import busiest_share
from finback.planner.report.stage_time import Workload
from finback.weights.checkpoint import open_checkpoint
from finback.weights.hub.sketch import sketch


@pytest.fixture(scope="module")
def q2():
    return sketch("q2")


def cards(*names):
    return assume([f"cuda:{index}={name}" for index, name in enumerate(names)])


def numbers(placement):
    return [[int(device[5:]) for device in stage.devices] for stage in placement.stages]


def test_one_of_four_ranks_reads_at_most_two_fifths_of_a_tokens_bytes(q2):
    def token_bytes(work):
        return 43 * (work.dense_bytes + work.used * work.routed_bytes) + work.head_bytes

    whole = Workload.of(q2)
    assert 0.25 < token_bytes(whole.of_rank(4)) / token_bytes(whole) <= 0.40


def test_a_tensor_split_is_not_promised_to_speed_up_an_h200(q2):
    """One of four ranks, timed alone and with no exchange, took nearly the whole model's step."""
    machine = cards(*["h200"] * 4)
    whole, split = (place_on(q2, machine, Options(tensor_parallel=n)).estimate for n in (1, 4))
    assert split.decode.rate < whole.decode.rate


def test_the_busiest_ranks_share_of_the_experts():
    assert busiest_share(6, 1) == 1
    assert busiest_share(2, 2) == 0.75  # both on one rank, or one on each
    assert busiest_share(6, 2) == pytest.approx(252 / 64 / 6)


def test_one_group_is_used_if_it_holds_the_model_and_else_all(q2):
    machine = cards("rtx3060", *["l40s"] * 5)
    four = plan(q2, machine, Options(tensor_parallel=4))
    assert (four.mode, numbers(four)) == ("split", [[1, 2, 3, 4]])
    assert 20 * GIB < four.stages[0].bytes <= four.stages[0].budget
    assert numbers(plan(q2, cards(*["rtx3090"] * 8), Options(tensor_parallel=4))) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]


def test_a_group_is_not_crowded_while_another_idles(q2):
    pairs = Options(tensor_parallel=2)
    crowded, roomy = (plan(q2, cards(*[name] * 4), pairs) for name in ("l40s", "h200"))
    assert (numbers(crowded), numbers(roomy)) == ([[0, 1], [2, 3]], [[0, 1]])
    assert crowded.capacity == roomy.capacity


@pytest.mark.parametrize("ranks", [1, 2])
def test_two_nodes_of_four_l40s_use_every_card_and_fill_the_pool(q2, ranks):
    machines = dict.fromkeys(("local", "b"), cards(*["l40s"] * 4))
    placement = plan_assumed(q2, machines, Options(tensor_parallel=ranks), "0:22").placement
    assert [number for stage in numbers(placement) for number in stage] == [0, 1, 2, 3] * 2
    assert placement.capacity.pages * 128 == 32 * 131072


def test_a_node_leaves_out_unlike_cards_and_busy_ones_and_has_no_more_stages_than_layers(q2):
    machine = cards("l40s", "rtx3060", "l40s", "l40s", "l40s")
    options = Options(gpu_vram="45,11,8,45,45")
    assert numbers(plan(q2, machine, options, LayerRange(23, 43, True))) == [[0], [3], [4]]
    assert numbers(plan(q2, machine, options, LayerRange(5, 7, False))) == [[0], [3]]


def test_the_poorest_rank_sets_the_budget_and_ranks_on_one_card_share_it(q2):
    options = {"devices": "cuda:0,cuda:1", "tensor_parallel": 2}
    [stage] = plan(q2, cards("h200", "h200"), Options(**options, gpu_vram="100,61")).stages
    assert stage.budget == 60 * GIB
    [stage] = plan(q2, cards("h200"), Options(**options | {"devices": "cuda:0,cuda:0"})).stages
    assert stage.budget == (139 - 2) * GIB // 2


def test_shares_are_for_whole_stages(q2):
    options = Options(devices="cuda:0,cuda:1,cuda:2,cuda:3", tensor_parallel=2, split="1,2")
    stages = plan(q2, cards(*["h100"] * 4), options).stages
    assert [len(stage.layers) for stage in stages] == [14, 29]


@pytest.mark.parametrize(
    ("names", "options", "error", "said"),
    [
        (["l40s"] * 2, {"tensor_parallel": 3}, OptionError, "one of 1, 2, 4, 8, not 3"),
        (["l40s"] * 2, {"devices": "cuda:0"}, OptionError, "needs 2 of --devices for each stage"),
        (["l40s", "h100"], {}, DeviceError, "needs 2 GPUs of one kind"),
        (["h200", "h100"], {"devices": "cuda:0,cuda:1"}, OptionError, "the same kind of device"),
        (["h200"], {"devices": "cuda:0,cpu"}, OptionError, "the same kind of device"),
        (["rtx3090"] * 2, {}, DeviceError, "short.*--tensor-parallel, which cannot leave experts"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(q2, names, options, error, said):
    with pytest.raises(error, match=said):
        plan(q2, cards(*names), Options(**{"tensor_parallel": 2} | options))


def test_a_model_too_small_for_the_gpus_tiles_is_refused():
    with pytest.raises(OptionError, match="would leave a rank 64 inputs"):
        plan(open_checkpoint("demo"), cards("l40s", "l40s"), Options(tensor_parallel=2))


def test_plan_compares_the_kinds_of_split_for_two_nodes_of_four_l40s(capsys):
    nodes = [f"--assume={node}cuda:{index}=l40s" for node in ("", "b/") for index in range(4)]
    assert main(["plan", "q4", *nodes, "--layers", "0:21", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    layers, pairs, fours = report["splits"]
    assert [each["tensor_parallel"] for each in report["splits"]] == [1, 2, 4]
    assert layers["stages"] == report["stages"]
    assert [(stage["node"], len(stage["devices"])) for stage in fours["stages"]] == [
        ("local", 4),
        ("b", 4),
    ]
    decode = [each["estimated_decode_tok_s"] for each in (layers, pairs, fours)]
    assert decode[0] < decode[1] < decode[2] < 2.8 * decode[0]
    assert fours["prefill_bottleneck"] == "exchange"
