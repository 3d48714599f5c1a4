"""Whatever happens around a request, it gets the logits that it gets alone, and nothing leaks.

A seed picks the requests and the moves of a `Game`: arrivals, cancellations and the deaths of
workers. Every game has the prefix cache with salts, and a model drafter beside the host's.

`pytest tests/system --seeds 100` plays many more games.
"""

import gc
import math
import random
import threading
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path

import pytest

import finback
from benchmarks.internals import free_cached_pages, speculate
from finback.core.batch import BATCH_INVARIANT_TOKENS, PAGE_TOKENS
from finback.core.units import GIB, MIB
from finback.stage.kv_transfer.layout import SavedLayout
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import with_drafter
from finback.weights.synth.drafters import write_synthetic_drafter
from support.cluster import Nodes, Process, in_background
from support.game import Game
from support.game_parts import Ranks, Tiers, Workers
from support.scripts import (
    EXPERTS,
    FLOATS,
    PLAIN,
    draw_scripts,
    run_alone,
    scripts_for,
    write_drafter,
    write_model,
    write_v41_model,
)
from support.twins import INTERPRETED
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="counts what /proc lists")

TOLERANCE = 2e-4  # on a logit; f32 sums in another order move it by about 1e-5
HOST_SNAPSHOTS, DISK_SNAPSHOTS = 1.7, 6  # that the prefix cache has room for
WRITERS = {"v4": write_model, "v41": partial(write_v41_model, mix=FLOATS, experts=EXPERTS)}
CUTS = {"v4": ("0:1", "2:2", "3:output"), "v41": ("0:0", "1:2", "3:output")}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: WRITERS[name](tmp_path_factory.mktemp("models") / f"{name}.gguf"))


def game_options(rng, path, drafter, folder, *, roundings):
    """The options of a pool with no spare pages, and of caches that hold only a few segments."""
    checkpoint = with_drafter(open_checkpoint(path), drafter)
    layers = checkpoint.kv_cache_layers(range(checkpoint.config.layers), head=True)
    layout = SavedLayout(*layers, roundings=roundings)
    segment = layout.snapshot.total + layout.pages.total
    return {
        "draft": drafter,
        "max_streams": rng.randint(2, 4),
        "pool_tokens": PLAIN["ctx"],
        "kv_ram": HOST_SNAPSHOTS * segment / GIB,
        "kv_disk_dir": folder / "cache",
        "kv_disk_space_mb": math.ceil(DISK_SNAPSHOTS * segment / MIB),
    }


def play(rng, model, scripts, parts, options, patch, tolerance):
    """Plays a game, checks that the engine has everything back, and closes the model."""
    folder = options["kv_disk_dir"]
    with model:
        Game(rng, model, scripts, folder, parts, tolerance).play(patch)
        assert_all_given_back(model)
    stored = sum(file.stat().st_size for file in folder.iterdir())
    assert stored <= options["kv_disk_space_mb"] * MIB


def assert_all_given_back(model):
    cache = model._engine._scheduler.cache
    eventually(lambda: not cache._tenancies)  # a cancelled step may be running
    free_cached_pages(model)
    stats = model.stats()
    assert (stats.waiting, stats.used_slots, stats.used_pages, stats.cached_pages) == (0, 0, 0, 0)
    assert stats.pages * PAGE_TOKENS == model.ctx
    speculate(model, None)
    whole_pool = model.submit([7] * (model.ctx - 1), ignore_eos=True)
    assert len(in_background(list, whole_pool).result(PATIENCE)) == 1
    eventually(lambda: model.stats().cache_host_bytes <= model.placement.cache_bytes)


def play_on_the_cpu(path, architecture, kind, placement, seed, folder, patch):
    rng = random.Random(f"{architecture} {placement} {seed}")
    scripts, drafter = scripts_for(path, seed), write_drafter(folder / "draft.gguf", path, kind)
    options = game_options(rng, path, drafter, folder, roundings=False)
    options |= {"chunk": rng.choice([100, 192, 300]), **PLAIN}
    load = partial(finback.load, path, **options)
    with ExitStack() as stack:
        parts = [Tiers(patch, hot=3, pinned=2)] if placement in ("tiers", "cluster") else []
        if placement == "cluster":
            nodes = stack.enter_context(closing(Nodes(folder)))
            own, *others = CUTS[architecture]
            parts.append(Workers(patch, nodes, path, others, ["--draft", drafter]))
            model = nodes.load(path, own, replan=True, worker_grace=PATIENCE, **options)
        elif placement == "ranks":
            parts.append(Ranks(patch))
            model = load(devices=["cpu"] * 2, tensor_parallel=2)
        else:
            stages = {"monolithic": 1, "tiers": 2, "split": 3}[placement]
            model = load(devices=["cpu"] * stages)
            assert len(model.placement.stages) == stages
        play(rng, model, scripts, parts, options, patch, TOLERANCE)


def held():
    """This process's threads and descriptors."""
    gc.collect()
    descriptors = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own
            descriptors.add((link.name, link.readlink()))
    return {*threading.enumerate(), *descriptors}


@pytest.mark.parametrize(
    ("architecture", "drafter", "placement"),
    [
        ("v4", "mtp", "split"),
        pytest.param("v4", "dspark", "monolithic", marks=pytest.mark.long),
        # A coordinator with tiers, a worker and a worker with ranks, which are lost and return.
        pytest.param("v4", "mtp", "cluster", marks=[pytest.mark.faults, INTERPRETED]),
        pytest.param("v41", "dspark", "cluster", marks=[pytest.mark.faults, INTERPRETED]),
        pytest.param("v4", "dspark", "ranks", marks=pytest.mark.slow),
        pytest.param("v41", "dspark", "tiers", marks=[pytest.mark.slow, INTERPRETED]),
    ],
)
def test_each_request_is_answered_as_if_alone_and_nothing_leaks(
    architecture, drafter, placement, seed, tiny, tmp_path
):
    if placement == "cluster":  # the server that forks workers is here to stay
        Process(tmp_path / "first.log", ["--help"]).status()
    before = held()
    with pytest.MonkeyPatch.context() as patch:
        play_on_the_cpu(tiny(architecture), architecture, drafter, placement, seed, tmp_path, patch)
    with suppress(AssertionError):  # the next line says what is left
        eventually(lambda: held() <= before)
    assert held() - before == set()


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("fixture", "preset", "kind"), [("mini_q2", "mini", "mtp"), ("v41_mini", "v41-mini", "dspark")]
)
def test_with_the_real_kernels_each_request_has_the_bits_that_it_has_alone(
    fixture, preset, kind, device, seed, request, tmp_path, monkeypatch
):
    """Every step is small enough to be batch invariant. On a GPU the first stage has tiers."""
    rng, path, drafter = random.Random(seed), request.getfixturevalue(fixture), tmp_path / "d.gguf"
    write_synthetic_drafter(drafter, preset, kind)
    load = partial(finback.load, path, ctx=PLAIN["ctx"], chunk=BATCH_INVARIANT_TOKENS)
    with load(devices=[device], prefix_cache=False, speculation=False) as plain:
        scripts = draw_scripts(seed, partial(run_alone, plain))
    parts = [] if device == "cpu" else [Tiers(monkeypatch, hot=3, pinned=7)]
    options = game_options(rng, path, drafter, tmp_path, roundings=True)
    model = load(devices=[device] * 2, split=[2, 1], **options)
    play(rng, model, scripts, parts, options, monkeypatch, tolerance=0)
