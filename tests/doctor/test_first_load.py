"""What a load and `finback doctor --kernels` do about a wrong kernel, with the CPU as the card."""

import logging
from dataclasses import replace

import pytest
import triton
import triton.language as tl

import finback
from finback.api.private import take_stage
from finback.cli.main import main
from finback.core.errors import DeviceError
from finback.core.placement import KernelChoice, Placement
from finback.core.progress import no_progress
from finback.doctor import examine, examine_kernels, kernel_check, random_model, targets
from finback.doctor.card_record import Card, Record, read_record, write_record
from finback.doctor.first_load import with_proven_kernels
from finback.doctor.kernel_check import Coverage
from finback.doctor.random_model import Blueprint, RandomWeights
from finback.ops.triton import kernel_sets, kv_entries
from finback.ops.triton.launcher import Target
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import open_checkpoint
from support import interpreter
from support.planting import CARD, QuickOps, quick_to_interpret, spoil
from support.stages import capacity_for, place_layers
from support.twins import INTERPRETED

pytestmark = INTERPRETED
TUNED = KernelChoice("native", {"gemv": {"DEPTH": 1}})


@pytest.fixture
def card(monkeypatch):
    """Makes the CPU a card, of which a test may change any fact."""
    cards = [CARD]
    monkeypatch.setattr(Card, "of", lambda device: cards[0])
    monkeypatch.setattr(targets, "usable_cards", lambda named=(): [(cards[0], "cpu")])
    monkeypatch.setattr(examine, "examine", lambda: iter(()))
    return cards


@pytest.fixture
def opened(card, monkeypatch, decode_once):
    """Gives the card Hopper's three sets of kernels, all quick. Lists each check's choice."""
    choices = []

    def open_to_check(config, device, choice):
        choices.append(choice)
        return QuickOps(config, device, choice)

    monkeypatch.setattr(Target, "of", lambda device: Target.named("cuda", 90))
    monkeypatch.setattr(kernel_sets, "open_ops", QuickOps)
    monkeypatch.setattr(kernel_check, "open_ops", open_to_check)
    monkeypatch.setattr(kernel_check, "Coverage", lambda **fields: Coverage(depth=1, **fields))
    monkeypatch.setattr(examine_kernels, "FULL_COVERAGE", Coverage(chunk=2, depth=1))
    monkeypatch.setattr(RandomWeights, "_fetched", RandomWeights._resident)
    monkeypatch.setattr(examine_kernels, "offload_faults", lambda *_: [("gpu", None)])
    return choices


def load(path, **options):
    """Loads a model, and returns its stage's placement and the ops that it runs on."""
    options = {"devices": ["cpu"], "backend": "triton", "ctx": 128, "chunk": 2} | options
    with finback.load(path, **options) as model:
        stage = take_stage(model).stages[0]
        return model.placement.stages[0], stage.runner.model.ops


def plant(monkeypatch, wrong):
    spoil(monkeypatch, QuickOps, "attend", lambda out, *_: -out, lambda ops: wrong(ops.choice))


@pytest.mark.long
def test_the_check_runs_once_for_a_card_with_its_software(tiny, card, opened):
    load(tiny)
    assert load(tiny)[1].choice == KernelChoice()
    assert len(opened) == 1
    for count, fact in enumerate(["name", "driver", "triton", "source"], start=2):
        card[0] = replace(CARD, **{fact: "other"})
        load(tiny)
        assert len(opened) == count


@pytest.mark.long
def test_a_model_with_other_kernels_is_checked_too(tiny, opened):
    load(tiny)
    load("demo")
    assert len(opened) == 2


def test_the_check_can_be_skipped(tiny, opened):
    load(tiny, kernel_check=False)
    assert not opened


def test_wrong_kernels_give_way_to_plainer_ones_for_good(tiny, opened, monkeypatch, caplog):
    plant(monkeypatch, lambda choice: choice.kernels != "portable")
    assert load(tiny)[1].choice.kernels == "portable"
    assert "attend differs from its reference by 2 in a step" in caplog.text
    assert "Trying the generic kernels" in caplog.text

    caplog.clear()
    assert load(tiny)[1].choice.kernels == "portable"
    assert [each.kernels for each in opened] == ["native", "generic", "portable"]
    (warning,) = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert "Running the portable kernels" in warning.message


def test_tuned_settings_are_used_unless_they_fail_the_check(tiny, opened, monkeypatch):
    write_record(CARD, Record(TUNED))
    assert load(tiny)[1].choice == TUNED

    write_record(CARD, Record(TUNED))
    plant(monkeypatch, lambda choice: choice.settings)
    assert load(tiny)[1].choice == read_record(CARD).choice == KernelChoice()


def test_with_no_right_kernels_nothing_loads_and_nothing_is_remembered(tiny, opened, monkeypatch):
    plant(monkeypatch, lambda choice: True)
    with pytest.raises(DeviceError, match="No kernels give right results on Test card: attend"):
        load(tiny)
    assert read_record(CARD) == Record()


def test_wrong_graphs_are_turned_off_until_they_pass(tiny, opened, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "wrong_graphs", lambda runner: [1, 2])
        assert [load(tiny)[0].graphs for _ in range(2)] == ["off", "off"]
    assert "for steps of 1, 2 tokens. Running as with --no-graphs" in caplog.text
    assert load(tiny)[0].graphs == "on"


def test_on_hip_every_load_checks_its_own_graphs(tiny, card, opened, monkeypatch, caplog):
    card[0] = replace(CARD, hip=True)
    load(tiny)
    monkeypatch.setattr(ModelRunner, "wrong_graphs", lambda runner: [2])
    assert load(tiny)[0].graphs == "checked"
    assert len(opened) == 1
    assert "for steps of 2 tokens. Running as with --no-graphs" in caplog.text
    assert load(tiny, graphs=False)[0].graphs == "off"


@pytest.mark.parametrize("text", [b"", b"\xff{", b"[]", b'{"kernels": "native", "settings": 3}'])
def test_a_damaged_record_costs_only_a_new_check(tiny, opened, caplog, text):
    CARD.path.parent.mkdir(parents=True)
    CARD.path.write_bytes(text)
    load(tiny)
    assert f"Ignoring {CARD.path}" in caplog.text
    assert read_record(CARD).passed


def test_a_cache_that_cannot_be_written_stops_no_load(tiny, opened, monkeypatch, caplog):
    CARD.path.parents[1].write_text("a file")
    plant(monkeypatch, lambda choice: choice.kernels == "native")
    assert load(tiny)[1].choice.kernels == "generic"
    assert "will not be remembered" in caplog.text


def test_doctor_moves_a_card_to_its_fallback_and_back(tiny, opened, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        plant(patch, lambda choice: choice.kernels == "native")
        assert main(["doctor", "--kernels", str(tiny)]) == 1
    out = capsys.readouterr().out
    assert "PROBLEM  cpu (Test card), with the native kernels: attend differs" in out
    assert "ok  cpu (Test card): the generic kernels match" in out
    assert read_record(CARD).choice.kernels == "generic"

    assert main(["doctor", "--kernels", str(tiny)]) == 0
    assert read_record(CARD).choice.kernels == "native"


def test_loads_stop_after_a_fault_that_only_doctor_reaches(tiny, opened, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, lambda choice: True)
        assert main(["doctor", "--kernels", str(tiny)]) == 1
    with pytest.raises(DeviceError, match="found no right kernels on Test card: attend differs"):
        load(tiny)

    assert main(["doctor", "--kernels", str(tiny)]) == 0
    assert read_record(CARD) == Record()


def doctor_finds(monkeypatch, tiny, *on_each_gpu):
    """Runs `doctor --kernels` on like GPUs whose kernels pass, and whose offload has faults."""
    faults = iter(on_each_gpu)
    monkeypatch.setattr(targets, "usable_cards", lambda: [(CARD, "cpu")] * len(on_each_gpu))
    monkeypatch.setattr(examine_kernels, "offload_faults", lambda *_: next(faults).items())
    for module in (examine_kernels, kernel_check):
        monkeypatch.setattr(module, "check_kernels", lambda *_: kernel_check.Diagnosis())
    return main(["doctor", "--kernels", str(tiny)])


def proven(tiny, check=True, **fields):
    checkpoint = open_checkpoint(tiny)
    stage = place_layers(checkpoint, "cpu", range(4), "triton", **fields)
    placement = Placement(stages=(stage,), capacity=capacity_for(128), reason="")
    return with_proven_kernels(checkpoint, placement, no_progress, check=check).stages[0]


def test_loads_that_offload_stop_while_doctor_finds_offload_wrong(tiny, opened, monkeypatch):
    assert doctor_finds(monkeypatch, tiny, {"gpu": "it differs"}, {"gpu": None}) == 1
    write_record(CARD, read_record(CARD).choosing(TUNED))  # as `finback tune` does
    assert not proven(tiny).hybrid
    with pytest.raises(DeviceError, match="on Test card expert offload goes wrong: it differs"):
        proven(tiny, cold_experts=8)
    assert proven(tiny, check=False, cold_experts=8).hybrid

    assert doctor_finds(monkeypatch, tiny, {"gpu": None}) == 0
    assert proven(tiny, cold_experts=8).hybrid


def test_loads_do_without_the_cpus_help_if_doctor_finds_it_wrong(tiny, opened, monkeypatch, caplog):
    assisted = {"cold_experts": 8, "cpu_assists": True}
    assert doctor_finds(monkeypatch, tiny, {"gpu": None, "cpu": "it differs"}) == 1
    assert not proven(tiny, **assisted).cpu_assists
    assert "it differs. Running as with --cold-experts gpu" in caplog.text
    with pytest.raises(DeviceError, match="Leave out --cold-experts cpu"):
        proven(tiny, **assisted, exact_assist=False)

    assert doctor_finds(monkeypatch, tiny, {"gpu": None, "cpu": None}) == 0
    assert proven(tiny, **assisted).cpu_assists


def test_a_like_gpu_that_passes_undoes_no_fallback(tiny, opened, monkeypatch):
    monkeypatch.setattr(targets, "usable_cards", lambda: [(CARD, "cpu")] * 2)
    plant(monkeypatch, lambda choice: len(opened) == 1)
    assert main(["doctor", "--kernels", str(tiny)]) == 1
    assert read_record(CARD).choice.kernels == "generic"


@pytest.mark.long
def test_doctor_makes_loads_check_graphs_that_it_found_wrong(tiny, opened, monkeypatch, capsys):
    load(tiny)
    monkeypatch.setattr(ModelRunner, "wrong_graphs", lambda runner: [2])
    assert main(["doctor", "--kernels", str(tiny)]) == 1
    assert "fix  Pass --no-graphs" in capsys.readouterr().out
    assert load(tiny)[0].graphs == "off"


def test_doctor_says_so_if_there_is_no_gpu(capsys, monkeypatch):
    monkeypatch.setattr(examine, "examine", lambda: iter(()))
    assert main(["doctor", "--kernels"]) == 0
    assert "none were compared" in capsys.readouterr().out


@triton.jit
def copying_kernel(
    x,
    gain,
    cos_sin,
    out,
    stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
):
    column = tl.arange(0, 128)
    for first in range(0, WIDTH, 128):
        values = tl.load(x + tl.program_id(0) * stride + first + column)
        tl.store(out + tl.program_id(0) * WIDTH + first + column, values.to(tl.float16))


@pytest.mark.long
def test_doctor_finds_a_wrong_triton_kernel(tiny, card, monkeypatch, capsys):
    interpreter.repair(monkeypatch)
    checkpoint = quick_to_interpret(targets.shapes_of(str(tiny)))
    monkeypatch.setattr(targets, "shapes_of", lambda model: checkpoint)
    monkeypatch.setattr(examine_kernels, "FULL_COVERAGE", Coverage(chunk=1, depth=1))
    monkeypatch.setattr(Blueprint, "whole", lambda model: Blueprint(model, range(1), head=False))
    monkeypatch.setattr(random_model, "DISTINCT_EXPERTS", 1)
    monkeypatch.setattr(kv_entries, "rms_norm_kernel", copying_kernel)
    assert main(["doctor", "--kernels"]) == 1
    out = capsys.readouterr().out
    assert "rms_norm differs from its reference" in out
    assert "has no right kernels" in out
