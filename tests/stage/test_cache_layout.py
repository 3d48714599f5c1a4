"""The expert cache's buffer: no two users of it overlap, whatever the experts' sizes."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from finback.stage.offload import arena
from finback.stage.offload.footprint import CacheLayout, OffloadedLayer
from finback.stage.offload.loans import Loans
from finback.stage.offload.tiers import divide, least_pinned_bytes


@st.composite
def layouts(draw):
    sizes = st.sampled_from(draw(st.lists(st.integers(3, 40), min_size=1, max_size=3)))
    layers = []
    for number in range(draw(st.integers(1, 6))):
        experts = draw(st.integers(2, 70))
        hot = draw(st.integers(0, experts - 1))
        layers.append(OffloadedLayer(number, experts, hot, draw(sizes)))
    scratch = draw(st.integers(0, 3000))
    return CacheLayout(layers, draw(st.integers(1, 2)), scratch, draw(st.booleans()))


def bytes_of(layer, slot):
    return range(slot * layer.expert_bytes, (slot + 1) * layer.expert_bytes)


def assert_apart(areas, layout):
    ordered = sorted(filter(None, areas), key=lambda area: area.start)
    assert all(first.stop <= second.start for first, second in itertools.pairwise(ordered))
    assert ordered[-1].stop <= layout.nbytes


@given(layouts())
def test_staging_scratch_and_hot_slots_do_not_overlap(layout):
    small = [layout.prefetch_area(0), layout.prefetch_area(1), layout.small_area]
    hot = [bytes_of(each, slot) for each in layout.layers for slot in layout.hot_slots[each.number]]
    kept = [bytes_of(each, slot) for each in layout.layers for slot in layout.kept_slots(each)]
    assert len(hot) == sum(layer.hot for layer in layout.layers)
    assert_apart(small + hot, layout)
    assert_apart([*small, layout.scratch_area], layout)
    for fetches_all in (False, True):
        large = [layout.large_area(turn, fetches_all=fetches_all) for turn in (0, 1)]
        assert_apart([*large, layout.scratch_area, *kept], layout)
        assert all(layer.slots_within(area) for layer in layout.layers for area in small + large)


@given(layouts(), st.booleans(), st.integers(0, 3000))
def test_a_loan_empties_just_the_slots_that_it_covers_and_returns_them(layout, fetches_all, size):
    loans = Loans(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device="cpu"))
    for row, layer in zip(loans.hot_slot, layout.layers, strict=True):
        row[: layer.hot] = torch.tensor(layout.hot_slots[layer.number], device="cpu")
    staging = range(layout.large_area(1, fetches_all=fetches_all).stop)

    def listed(table):
        rows = zip(layout.layers, table.tolist(), strict=True)
        return [(layer, slot) for layer, row in rows for slot in row if slot >= 0]

    before = listed(loans.hot_slot)
    with loans.lending(staging.stop, size):
        loans.take_back()
        left = listed(loans.hot_slot)
        assert_apart([staging, loans.arena.area, *itertools.starmap(bytes_of, left)], layout)
        assert all((each, s) in left for each in layout.layers for s in layout.kept_slots(each))
        assert not listed(loans.vacant)
    loans.take_back()
    assert sorted(left + listed(loans.vacant)) == sorted(before)


@given(layouts(), st.integers(0, 9000))
def test_the_tiers_add_up_within_the_pinned_bytes(layout, allowed):
    tiers = divide(layout, allowed)
    pairs = list(zip(layout.layers, tiers, strict=True))
    pinned = sum(each.pinned * layer.expert_bytes for layer, each in pairs)
    assert pinned <= allowed
    assert divide(layout, pinned) == tiers  # a stage divides what the plan has rounded down
    assert all(sum(each) == layer.experts and min(each) >= 0 for layer, each in pairs)
    assert all(each.anchored <= len(layout.kept_slots(layer)) for layer, each in pairs)
    assert any(each.on_disk for each in tiers) == (allowed < least_pinned_bytes(layout))


def test_an_arena_reuses_a_part_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr(arena, "MIN_BYTES", 16)
    memory = torch.empty(4096, dtype=torch.uint8, device="cpu")
    parts = arena.Arena(memory)
    parts.area = range(100, 2100)

    def offset(tensor):
        return tensor.data_ptr() - memory.data_ptr()

    first, second = parts.empty((2, 64), torch.float32), parts.empty((600,), torch.uint8)
    assert (offset(first), offset(second), first.shape) == (512, 1024, (2, 64))
    view = first[1].view(torch.int32)
    del first
    assert parts.empty((100,), torch.uint8) is None
    assert parts.empty((15,), torch.uint8) is None
    del view
    assert offset(parts.empty((512,), torch.uint8)) == 512
    assert parts.empty((513,), torch.uint8) is None
    assert not parts.idle
    del second
    assert parts.idle


def test_an_arena_warns_once_and_only_of_a_large_tensor_that_finds_no_room(caplog):
    parts = arena.Arena(torch.empty(4096, dtype=torch.uint8, device="cpu"))
    parts.area = range(4096)
    # The largest that `mini` pushes out on Hopper: the split-K sums of 128 tokens' queries.
    assert parts.empty((128, 2, 8192), torch.float32) is None
    assert not caplog.text
    for _ in range(2):  # Flash's queries in a chunk of 512
        assert parts.empty((512, 64 * 512), torch.float16) is None
    assert caplog.text.count("needs more scratch than it has borrowed") == 1
