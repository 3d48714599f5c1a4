"""Plans for V4.1 Flash: where its Engram tables are held, and where its layers are cut."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.core.placement import LOCAL
from finback.core.units import GIB
from finback.hardware.devices import Gpu, Hardware
from finback.planner import cuts
from finback.planner.layer_counts import cheapest
from finback.planner.memory.budgets import HOST_OVERHEAD
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.report import estimate
from finback.planner.report.estimate import estimate_speed, skipped_tokens
from finback.stage.watched import needs_files
from finback.weights.hub.sketch import sketch
from support.caching import Cached, text

TABLES = 202_758_032_400


@pytest.fixture(scope="module")
def flash():
    return sketch("v41-q2")


def machine(host, *sizes):
    gpus = tuple(
        Gpu(device=f"cuda:{n}", name="Card", architecture="sm_90", free=gib * GIB, total=gib * GIB)
        for n, gib in enumerate(sizes)
    )
    return Hardware(gpus=gpus, host_free=host * GIB)


@pytest.mark.parametrize(
    ("gpus", "options", "in_ram"),
    [
        ((24,), Options(host_ram=64), False),
        ((24,), Options(host_ram=256), False),  # the experts come first
        ((24,), Options(host_ram=512), True),
        ((24,), Options(host_ram=512, pinned_ram=200), False),
        ((24,), Options(host_ram=512, kv_ram=200), False),
        ((96, 96), Options(host_ram=192), False),
        ((96, 96), Options(host_ram=300), True),
        ((), Options(host_ram=300), False),
        ((), Options(host_ram=512), True),
    ],
)
def test_tables_are_in_ram_only_where_the_budget_has_room(flash, gpus, options, in_ram):
    placement = plan(flash, machine(1024, *gpus), options)
    held = sum(stage.engram_bytes for stage in placement.stages)
    assert held == TABLES if in_ram else 0 < held < 5 * GIB
    assert ("are in RAM" if in_ram else "stay on the disk") in placement.reason
    pinned = sum(stage.pinned_bytes for stage in placement.stages)
    assert HOST_OVERHEAD + pinned + held + placement.cache_bytes <= options.host_ram * GIB
    assert needs_files(placement)


def test_tables_on_the_disk_slow_the_estimates_and_are_named_in_them(flash):
    hardware = machine(1024, 96, 96)
    on_disk, in_ram = (
        estimate_speed(flash, {LOCAL: hardware}, plan(flash, hardware, Options(host_ram=gib)))
        for gib in (64, 512)
    )
    assert on_disk.decode.rate < in_ram.decode.rate
    assert on_disk.prefill.rate < in_ram.prefill.rate
    assert ["disk" in " ".join(each.assumptions) for each in (on_disk, in_ram)] == [True, False]


@pytest.mark.parametrize(
    ("prompt", "chunk"), [(9000, 4096), (4096, 4096), (3900, 2048), (4097, 4096), (3500, 512)]
)
def test_the_estimate_skips_the_tokens_that_the_engine_does(flash, prompt, chunk):
    with Cached(chunk=chunk, decoder_lead=flash.config.decoder_lead) as cached:
        cached.ask(text(0, prompt))
    skipped = sum(len(span.tokens) for [span] in cached.stage.batches if span.skips_decoder)
    assert skipped_tokens(flash.config, prompt, chunk) == skipped


@pytest.mark.parametrize(
    ("gpus", "gain"),
    [((200,), 1.84), ((24,), 1.69), ((96, 96), 1.15)],
    ids=["whole", "offloaded", "a GPU for the decoder"],
)
def test_skipping_the_decoder_raises_the_estimate_of_prefill(flash, monkeypatch, gpus, gain):
    """Half of the layers for 92% of the tokens give 1.85. Idling a GPU gains little."""
    hardware = machine(1024, *gpus)
    placement = plan(flash, hardware, Options())
    skipping = estimate_speed(flash, {LOCAL: hardware}, placement)
    monkeypatch.setattr(estimate, "skipped_tokens", lambda *_: 0)
    full = estimate_speed(flash, {LOCAL: hardware}, placement)
    assert skipping.prefill.rate / full.prefill.rate == pytest.approx(gain, abs=0.05)
    assert skipping.assumptions[-1].endswith("32,768 tokens of which 30,080 skip the decoder")


def test_of_equally_even_cuts_the_lightest_is_taken(flash):
    def starts(*sizes, **options):
        placement = plan(flash, machine(256, *sizes), Options(**options))
        return [stage.layers.start for stage in placement.stages]

    assert starts(80, 80, 80) == [0, 14, 28]
    assert starts(80, 80, 80, devices=["cuda:0", "cuda:1", "cuda:2"], split=[1, 1, 1]) == [
        0,
        13,
        27,
    ]
    assert starts(60, 60, 60, 60) == [0, 10, 20, 30]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_a_lighter_cut_is_no_less_even(sizes, data):
    carried = data.draw(st.lists(st.integers(0, 3), min_size=len(sizes), max_size=20))
    fractions, layers = list(map(Fraction, sizes)), len(carried)
    even = cuts.none_empty(cuts.by_fractions(layers, fractions))
    light = cuts.lightest(even, fractions, carried)
    assert [layer for each in light for layer in each] == list(range(layers))
    for own, before, size in zip(light, even, sizes, strict=True):
        assert 0 < len(own) <= max(len(before), -(-layers * size // sum(sizes)))
    light_bytes, even_bytes = (sum(carried[each.start] for each in cut) for cut in (light, even))
    assert light_bytes < even_bytes or light == even


def test_nodes_that_are_equally_fast_either_way_take_the_lighter_cut():
    costs = [{1: 1.0, 2: 2.0, 3: 3.0}] * 2
    assert cheapest(costs, 4, crossings={1: 0.2, 2: 0.1, 3: 0.0}) == (4.0, [3, 1])
