"""The estimates of speed: against what was measured, and on hardware that is only described."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from finback.core.placement import LOCAL
from finback.hardware.assumed import assume, assume_nodes
from finback.planner.cluster import plan_assumed
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.preflight import place_on
from finback.planner.report import calibration
from finback.planner.report.estimate import estimate_speed, format_speed
from finback.weights.hub.sketch import sketch

EVEN = ((0, 0.0), (1, 1.0))  # how the default synthetic file routes
SKEWED = calibration.ROUTING
EXPERTS = 43 * 256


class Run(NamedTuple):
    """What `bench --depth 8192` measured, and the placement that it had then."""

    card: str
    decode: float | None
    prefill: float | None
    hot: int = EXPERTS
    chunk: int = 8192
    devices: str = "cuda:0"
    routing: tuple = EVEN
    kernels: tuple = calibration.PORTABLE  # fitted to the runs with older kernels


MEASURED = {
    "whole": Run("h200", 279, 16_093, kernels=calibration.HOPPER),
    "whole, older kernels": Run("h200", 212, 11_269),
    "two stages": Run("h200", 210, 11_335, devices="cuda:0,cuda:0"),
    "h100": Run("h100", 107, 10_384, hot=9_700),
    "24": Run("h200", 29.2, 5_363, hot=948),
    "24, skewed": Run("h200", 35, 5_310, hot=948, routing=SKEWED),
    "15.4": Run("h100", None, 299, hot=258, chunk=512),
}


@pytest.fixture(scope="module")
def q2():
    return sketch("q2")


def report(checkpoint, entries, **options):
    return place_on(checkpoint, assume(entries.split()), Options(**options))


def assert_near(estimate, decode, prefill):
    for speed, measured in [(estimate.decode, decode), (estimate.prefill, prefill)]:
        assert measured is None or speed.rate == pytest.approx(measured, rel=0.25)


def estimate_run(checkpoint, run):
    """Estimate a run from its own counts, whatever the planner would choose now."""
    options = Options(devices=run.devices, chunk=run.chunk)
    placement = plan(checkpoint, assume(["cuda:0=200"]), options)
    if run.hot < EXPERTS:
        stage = replace(
            placement.stages[0],
            hot_experts=run.hot,
            cold_experts=EXPERTS - run.hot,
        )
        placement = replace(placement, stages=(stage,))
    return estimate_speed(
        checkpoint, {LOCAL: assume([f"cuda:0={run.card}", "cores=16"])}, placement
    )


@pytest.mark.parametrize("run", MEASURED.values(), ids=MEASURED)
def test_the_estimates_are_within_a_quarter_of_the_measurements(q2, monkeypatch, run):
    monkeypatch.setattr(calibration, "ROUTING", run.routing)
    monkeypatch.setattr(calibration, "HOPPER", run.kernels)
    assert_near(estimate_run(q2, run), run.decode, run.prefill)


@pytest.mark.parametrize(
    ("options", "disk", "decode", "prefill"),
    [
        ({"gpu_vram": 24}, 3.03, 56.4, 5_923),
        ({"gpu_vram": 24}, 3.03, 66.3, 5_852),
        ({"gpu_vram": 11}, 3.03, 37.6, 1_705),
        ({"gpu_vram": 11}, 3.03, 45.0, 1_719),
        ({"gpu_vram": 24, "host_ram": 28}, 3.03, 8.44, 589),
        ({"gpu_vram": 24, "host_ram": 28}, 2.47, 6.43, 400),
        ({"gpu_vram": 24, "host_ram": 57}, 2.11, 35.2, 1_527),
    ],
    ids=["24", "24, a quicker CPU", "11", "11, a quicker CPU", "24,28", "a slower disk", "24,57"],
)
def test_a_desktops_own_plan_is_estimated_within_a_quarter(q2, options, disk, decode, prefill):
    """From `benchmarks/placements.py`, on skewed routing."""
    estimate = report(q2, f"cuda:0=h200 cores=16 disk={disk}", **options).estimate
    assert_near(estimate, decode, prefill)


def test_only_hopper_is_credited_with_its_own_kernels(q2, monkeypatch):
    def prefill_rates():
        runs = [Run(card, None, None) for card in ("h200", "rtxpro6000")]
        return [estimate_run(q2, run).prefill.rate for run in runs]

    hopper, other = prefill_rates()
    monkeypatch.setattr(calibration, "HOPPER", calibration.PORTABLE)
    assert prefill_rates() == [pytest.approx(hopper * 0.7, rel=0.05), other]


def test_a_worker_costs_what_was_measured(q2, monkeypatch):
    monkeypatch.setattr(calibration, "HOPPER", calibration.PORTABLE)
    nodes = assume_nodes(["cuda:0=h200", "far/cuda:0=h200"])
    estimate = plan_assumed(q2, nodes, Options(), "0:21").estimate
    assert_near(estimate, 159, 7_332)
    halved = plan_assumed(q2, nodes, Options(dist_activation_bits=16), "0:21").estimate
    assert halved.prefill.rate > estimate.prefill.rate


def test_both_speeds_fall_as_experts_move_away_from_the_gpu(q2):
    machines = ["cuda:0=139", "cuda:0=24", "cuda:0=24 cpu=24", "cuda:0=24 cpu=16"]
    estimates = [report(q2, f"{entries} bus=6").estimate for entries in machines]
    for rates in ([e.decode.rate for e in estimates], [e.prefill.rate for e in estimates]):
        assert rates == sorted(set(rates), reverse=True)


@pytest.mark.parametrize("disk", [0.5, 3.5])
@pytest.mark.parametrize("cold_experts", ["gpu", "cpu"])
def test_no_estimate_passes_the_disks_bound(q2, monkeypatch, disk, cold_experts):
    monkeypatch.setattr(calibration, "ROUTING", EVEN)
    found = report(q2, f"cuda:0=rtx5090 cpu=32 disk={disk}", cold_experts=cold_experts)
    estimate, (stage,) = found.estimate, found.placement.stages
    seconds = stage.disk_experts * q2.expert_bytes(0) / (disk * 1e9)
    assert 0.5 < estimate.decode.rate * seconds * 6 / 256 < 1
    assert 0.5 < estimate.prefill.rate * seconds / found.placement.capacity.chunk < 1.001
    assert (estimate.decode.bottleneck, estimate.prefill.bottleneck) == ("disk", "disk")
    assert f"a disk of {disk} GB/s" in estimate.assumptions


def test_a_disk_that_holds_no_expert_does_not_matter(q2):
    slow, fast = (report(q2, f"cuda:0=24 disk={disk}").estimate for disk in (0.1, 7))
    assert slow == fast


def test_experts_on_the_disk_are_the_least_used_where_no_layer_is_unpinned(q2):
    hardware = assume(["cuda:0=h200", "disk=2"])
    placement = plan(q2, hardware, Options(gpu_vram=24))

    def seconds(disk_experts):
        stages = (replace(placement.stages[0], disk_experts=disk_experts),)
        found = estimate_speed(q2, {LOCAL: hardware}, replace(placement, stages=stages))
        return 1 / found.decode.rate

    missed_bytes = (1 - 0.83) * 258 * q2.expert_bytes(0)
    assert seconds(43 * (256 - 112)) - seconds(0) == pytest.approx(missed_bytes / 2e9)


def test_cards_of_one_size_differ_by_their_own_figures(q2):
    older, newer = (report(q2, f"cuda:0={card}").estimate for card in ("rtx3090", "rtx4090"))
    assert newer.prefill.rate > 1.5 * older.prefill.rate
    assert report(q2, "cuda:0=24").estimate == older
    narrow, wide = (report(q2, f"cuda:0={card}").estimate for card in ("rtx4060ti", "rtx5080"))
    assert wide.decode.rate > 2 * narrow.decode.rate


def test_a_prompts_chunks_overlap_on_separate_devices_only(q2):
    def prefill(devices):
        found = report(q2, "cuda:0=h200 cuda:1=h200", devices=devices, chunk=1024)
        return found.estimate.prefill.rate

    assert 1.6 < prefill("cuda:0,cuda:1") / prefill("cuda:0,cuda:0") < 2


@pytest.mark.parametrize(
    ("entries", "options", "bottleneck", "change"),
    [
        ("cuda:0=rtx3090 cpu=40 disk=0.5", {}, "disk", "twice the RAM"),
        ("cuda:0=rtx3090", {}, "bus", "twice the GPU memory"),
        ("cuda:0=rtx3090 bus=12", {}, "cpu", "twice the GPU memory"),
        ("cuda:0=h200", {"gpu_vram": 24}, "bus", "leaving out --gpu-vram"),
        ("cuda:0=rtx5090", {"pinned_ram": 1}, "page_cache", "leaving out --pinned-ram"),
        ("cuda:0=dgxspark", {}, "gpu", "GPU memory twice as fast"),
    ],
)
def test_the_bottleneck_and_the_best_upgrade_are_named(q2, entries, options, bottleneck, change):
    found = report(q2, entries, **options)
    assert (found.estimate.decode.bottleneck, found.upgrades[0].change) == (bottleneck, change)
    assert f"What would help most is {change}" in " ".join(found.as_text().split())


def test_an_upgrade_promises_what_its_own_plan_does(q2):
    upgrade = report(q2, "cuda:0=rtx3090 cpu=40 disk=0.5").upgrades[0]
    assert upgrade.estimate == report(q2, "cuda:0=rtx3090 cpu=80 disk=0.5").estimate


@pytest.mark.parametrize(("card", "offered"), [("rtx4080", True), ("rtx5080", False)])
def test_a_faster_bus_is_suggested_only_if_one_exists(q2, card, offered):
    changes = [each.change for each in report(q2, f"cuda:0={card}").upgrades]
    assert ("a bus twice as fast" in changes) == offered


def test_the_cpu_alone_has_no_estimate(q2):
    found = report(q2, "cpu=128")
    assert (found.estimate, found.upgrades) == (None, ())
    assert found.as_json()["estimated_prefill_tok_s"] is None


def test_a_speed_is_written_with_two_digits():
    rates = (0.0432, 4.26, 9.97, 35.4, 216, 11_269)
    assert [format_speed(rate) for rate in rates] == ["0.043", "4.3", "10", "35", "220", "11,000"]


def test_the_readmes_desktops_are_what_the_plan_estimates(q2):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = re.findall(r"^\| (Two )?RTX (\d+)( Ti)?.* \| (\d+) \| (.*) \| (.*) \|$", readme, re.M)
    assert len(rows) > 5
    for two, number, ti, ram, *speeds in rows:
        cards = [f"cuda:{n}=rtx{number}{ti.strip().lower()}" for n in range(2 if two else 1)]
        estimate = report(q2, f"{' '.join(cards)} cpu={int(ram) - 4}").estimate
        assert speeds == [format_speed(each.rate) for each in (estimate.decode, estimate.prefill)]
