"""`finback tune` on a card whose alternatives have known times, and known faults."""

import itertools

import pytest
import torch

from finback.cli.main import main
from finback.core.placement import KernelChoice
from finback.doctor import targets, timed_steps, tuner
from finback.doctor.card_record import Record, read_record, write_record
from finback.ops.triton import attention, experts, tuning
from finback.ops.triton.tunables import table
from support.planting import CARD, QuickOps

# What each alternative adds to a step's time. Some also have the fault that they are named after.
COSTS = {
    "slow": 0.5,
    "noise": -0.001,
    "quick": -0.1,
    "other bits": -0.5,
    "race": -0.4,
    "no room": -0.6,
    "quicker": -0.2,
    "other bits in a prompt": -0.3,
}
KINDS = list(COSTS)


class TunableOps(QuickOps):
    """The reference, with a tunable in each op that `alternatives` names."""

    def __init__(self, config, device, alternatives):
        super().__init__(config, device)
        self.alternatives, self.cost, self._calls = alternatives, {}, itertools.count()
        self.compiling = self.launch.compiling

    def attend(self, *operands, **options):
        return self._tuned("attend", super().attend(*operands, **options))

    def rms_norm(self, x, gain):
        return self._tuned("rms_norm", super().rms_norm(x, gain))

    def _tuned(self, op, out):
        rows = [[KINDS.index(kind)] for kind in self.alternatives[op]]
        settings = self.launch.tunables(op, table(["kind"], *rows))
        kind = KINDS[settings["kind"]] if settings else None
        self.cost[op] = COSTS.get(kind, 0)
        if kind == "no room" and not self.launch.compile_only:
            raise RuntimeError("out of resource: shared memory")
        wrong = kind == "other bits" or (kind == "other bits in a prompt" and len(out) > 1)
        if wrong or (kind == "race" and next(self._calls) % 13 == 12):
            return out * (1 + 2**-20)
        return out


@pytest.fixture
def tune(tiny, monkeypatch, decode_once):
    def run(*flags, **alternatives):
        ops = TunableOps(targets.shapes_of(str(tiny)).config, torch.device("cpu"), alternatives)

        def seconds(device, work, repeats):
            work()
            return 1 + sum(ops.cost.values())

        monkeypatch.setattr(timed_steps, "open_ops", lambda *_: ops)
        monkeypatch.setattr(timed_steps, "device_seconds", seconds)
        return main(["tune", str(tiny), *flags])

    monkeypatch.setattr(targets, "usable_cards", lambda named: [(CARD, "cpu")])
    monkeypatch.setattr(timed_steps, "STEP_SIZES", (1, 4))
    monkeypatch.setattr(timed_steps, "DEPTH", 0)
    return run


def stored():
    return {op: KINDS[each["kind"]] for op, each in read_record(CARD).choice.settings.items()}


@pytest.mark.long
def test_the_quickest_alternative_with_the_same_bits_is_stored(tune, capsys):
    assert tune(attend=KINDS[:-1], rms_norm=["slow", "noise"]) == 0
    assert stored() == {"attend": "quicker"}
    out = capsys.readouterr().out
    assert "1 tokens a step: 1.25 times as fast" in out
    assert "Changed 1 of 2 settings" in out


@pytest.mark.long
def test_a_choice_that_changes_another_size_of_step_is_not_stored(tune):
    assert tune(attend=["quick", "other bits in a prompt"], rms_norm=[]) == 0
    assert stored() == {}


@pytest.mark.long
def test_only_the_settings_that_were_tried_are_replaced(tune):
    earlier = {op: {"kind": KINDS.index("slow")} for op in ("attend", "another format")}
    write_record(CARD, Record(KernelChoice("generic", earlier), frozenset(["a check"])))
    assert tune(attend=["slow"], rms_norm=["quick"]) == 0
    assert stored() == {"another format": "slow", "rms_norm": "quick"}
    assert (read_record(CARD).choice.kernels, read_record(CARD).passed) == ("generic", frozenset())


def test_what_was_found_in_time_is_stored(tune, monkeypatch, capsys):
    clock = itertools.count(step=6)
    monkeypatch.setattr(tuner, "monotonic", lambda: next(clock))
    monkeypatch.setattr(tuner, "ALTERNATIVES_A_CORE", 0)
    assert tune("--seconds", "10", attend=["quick"], rms_norm=["quick"]) == 0
    assert len(stored()) == 1
    assert "no time for 1 more" in capsys.readouterr().out


def test_every_real_alternative_is_read_back_as_it_was_stored():
    tables = [
        value
        for module in (attention, experts, tuning)
        for name, value in vars(module).items()
        if name.endswith("_ALTERNATIVES")
    ]
    settings = {str(n): each for n, each in enumerate(itertools.chain(*tables))}
    write_record(CARD, Record(KernelChoice("native", settings)))
    assert read_record(CARD).choice.settings == settings != {}


def test_a_folder_that_cannot_be_written_is_refused_before_any_timing(tune, capsys):
    CARD.path.parents[1].write_text("a file")
    assert tune() == 1
    assert "Cannot store settings in" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    ("flags", "cause"), [([], "There is no GPU"), (["--devices", "cpu"], "cpu is not a GPU")]
)
def test_without_a_gpu_there_is_nothing_to_tune(capsys, flags, cause):
    assert main(["tune", *flags]) == 1
    assert cause in capsys.readouterr().err
