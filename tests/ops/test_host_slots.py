"""Which experts RAM keeps and which are read, against a model of what each host slot holds."""

from dataclasses import replace

import pytest

from finback.ops import doorbell
from finback.ops.triton.doorbell import await_answer
from finback.ops.triton.host_slots import ask, plan_swaps
from support.residency import EXPERTS, fresh_residency, integers, moves_of, reads_on
from support.twins import cases

GROUP = 4


def open_reads(twins):
    return reads_on(twins.device, EXPERTS, GROUP)


def asked(twins, reads, residency, experts, *, in_step=True):
    """Ask for some experts. Returns each one that is read, with its host slot."""
    moves = integers(twins, [1 + len(experts), 0, 0, *(n for e in experts for n in (e, 0))])
    rung, words = reads.bell.words[doorbell.RUNG].item(), reads.bell.words
    ask(twins.kernels.launch, reads, residency, moves, range(1, 1 + GROUP), 7, in_step=in_step)
    arriving = reads.arriving.tolist()
    if words[doorbell.RUNG] == rung:
        assert arriving == [-1] * EXPERTS
        return {}
    assert (words[doorbell.RUNG], words[doorbell.LAYER]) == (rung + 1, 7)
    read = dict(reads.requests[: words[doorbell.COUNT]].tolist())
    assert arriving == [read.get(expert, -1) for expert in range(EXPERTS)]
    return read


@pytest.mark.parametrize(("twins", "pinned"), cases([0, 5], [0, 5]), indirect=["twins"])
def test_every_moved_expert_is_found_and_none_in_use_is_overwritten(twins, pinned):
    residency, reads = fresh_residency(twins, 0), open_reads(twins)
    residency.host_slot[pinned:] = -1
    contents, admissions = {slot: slot for slot in range(pinned)}, 0
    for number in range(20):
        residency.recent.copy_(twins.normal(EXPERTS).abs())
        computed, prefetched, *moved = twins.normal(EXPERTS).topk(3 + number % GROUP)[1].tolist()
        before = residency.host_slot.tolist()
        residency.on_cpu.fill_(-1)[computed] = before[computed]
        residency.prefetch[1] = prefetched
        read = asked(twins, reads, residency, moved)
        contents |= {slot: expert for expert, slot in read.items()}

        assert set(read) == {expert for expert in moved if before[expert] < 0}
        assert all(contents[slot] == expert for expert, slot in read.items())
        assert reads.present.tolist() == before
        in_use = [expert for expert in (*moved, computed, prefetched) if before[expert] >= 0]
        assert all(contents[before[expert]] == expert for expert in in_use)
        now = {slot: n for n, slot in enumerate(residency.host_slot.tolist()) if slot >= 0}
        assert now == {slot: contents[slot] for slot in range(pinned)}
        for expert, slot in read.items():
            assert slot < 0 or residency.recent[expert] > residency.recent[before.index(slot)]
            admissions += slot >= 0
    assert (admissions > 0) == (pinned > 0)


@pytest.mark.parametrize(("twins", "hot"), cases([5], [5]), indirect=["twins"])
def test_cooled_anchors_are_swapped_and_take_the_host_slots_of_the_rising(twins, hot):
    residency, reads = replace(fresh_residency(twins, hot), anchors=2), open_reads(twins)
    residency.host_slot[2:hot] = -1
    residency.recent[:8] = integers(twins, [0, 90, 60, 1, 2, 0, 99, 95])
    residency.on_cpu[6], cooled = 6, integers(twins, [0] * 9)  # left by a step that is over
    plan_swaps(twins.kernels.launch, residency, cooled, GROUP)
    assert moves_of(residency.moves) == {6: 3, 7: 4}  # 90 is not clearly more than 60
    assert moves_of(cooled) == {3: -1, 4: -1}
    assert residency.hot_slot.tolist() == [0, 1, 2, -1, -1, -1, 3, 4, *[-1] * 4]
    assert asked(twins, reads, residency, [6, 7], in_step=False) == {}
    assert set(asked(twins, reads, residency, [3, 4], in_step=False).values()) == {6, 7}


@pytest.mark.parametrize(("twins", "hot"), cases([0], [0]), indirect=["twins"])
def test_a_wait_that_nobody_answers_ends_and_says_so(twins, hot, monkeypatch):
    monkeypatch.setattr("finback.ops.triton.doorbell.MAX_POLLS", 20)
    residency, reads = fresh_residency(twins, hot), open_reads(twins)
    residency.host_slot[3:5] = -1
    for expert, answered in ((3, True), (2, True), (4, False)):
        asked(twins, reads, residency, [expert])
        reads.bell.words[doorbell.ANSWERED] = 1
        await_answer(twins.kernels.launch, reads.bell)
        reads.bell.state.tolist()
        assert reads.bell.gave_up != answered
