"""Expert offload's kernels, against the packer and against the cache's invariants."""

from dataclasses import replace

import pytest
import torch

from finback.ops.doorbell import FIRST_SPARE
from finback.ops.operands import PADDING_END, Experts, Routing
from finback.ops.triton.host_rows import gather_rows
from finback.ops.triton.residency import (
    Costs,
    Staging,
    count_uses,
    plan_all,
    plan_moves,
    plan_prefetch,
)
from finback.ops.triton.transfers import experts_over, fetch, promote
from finback.weights import formats as stored_as
from support.residency import EXPERTS, fresh_residency, integers, moves_of
from support.twins import cases

STAGING, PREFETCH = 100, 99
ONE_TRANCHE = Staging(STAGING, STAGING, EXPERTS)


def plan(twins, residency, chosen, *, padding=0, likely=None, staging=ONE_TRANCHE, **options):
    step = twins.step([(0, len(chosen or [0]))])
    step.places[len(step.places) - padding :, 3] = PADDING_END
    chosen = chosen and integers(twins, chosen)
    launch = twins.kernels.launch
    if likely:
        plan_prefetch(launch, residency, integers(twins, [likely]), step, PREFETCH, 0.9)
    tranches = -(-EXPERTS // staging.room)
    options = {"adapts": True, "predicted": bool(likely), **options}
    if chosen is None:
        plan_all(launch, residency, step, staging, tranches)
    else:
        plan_moves(launch, residency, chosen, step, staging, tranches, **options)
    return moves_of(residency.moves)


@pytest.mark.parametrize(("twins", "hot"), cases([0, 5], [0, 5, 11]), indirect=["twins"])
def test_every_wanted_expert_is_in_the_slot_that_it_is_given(twins, hot):
    residency, contents, lookups = fresh_residency(twins, hot), {n: n for n in range(hot)}, [0, 0]
    for number in range(30):
        chosen = None if number % 7 == 6 else twins.integers(EXPERTS, 1 + number % 4, 2).tolist()
        wanted = {expert for row in chosen or [range(EXPERTS)] for expert in row}
        hot_slots, adapts = residency.hot_slot.tolist(), chosen is not None and number % 5 > 0
        moves = plan(twins, residency, chosen, adapts=adapts)
        contents |= {slot: expert for expert, slot in moves.items()}

        assert set(moves) == {expert for expert in wanted if hot_slots[expert] < 0}
        assert all(slot < hot or 0 <= slot - STAGING < EXPERTS - hot for slot in moves.values())
        assert all(contents[residency.slots[0, expert].item()] == expert for expert in wanted)
        now = {slot: expert for expert, slot in enumerate(residency.hot_slot.tolist()) if slot >= 0}
        assert now == {slot: contents[slot] for slot in range(hot)}
        if adapts:
            lookups = [lookups[0] + len(wanted) - len(moves), lookups[1] + len(moves)]
        else:
            assert residency.hot_slot.tolist() == hot_slots
    assert residency.lookups.tolist() == [*lookups, 0, 0]


@pytest.mark.parametrize(("twins", "hot"), cases([2], [2]), indirect=["twins"])
def test_a_miss_evicts_only_a_cooler_expert_and_padding_wants_none(twins, hot):
    residency = fresh_residency(twins, hot)
    for _ in range(3):
        assert plan(twins, residency, [[0, 0], [8, 9]], padding=1) == {}
    assert plan(twins, residency, [[5, 6]]) == {5: 1, 6: STAGING + 1}
    assert plan(twins, residency, None, padding=1) == {}


@pytest.mark.parametrize(("twins", "hot"), cases([0, 5], [0, 5, 11]), indirect=["twins"])
def test_a_prefetch_changes_only_how_its_expert_arrives(twins, hot):
    prefetching, plain = fresh_residency(twins, hot), fresh_residency(twins, hot)
    contents, saved = {n: n for n in range(hot)}, 0
    for number in range(16):
        chosen = [list(range(EXPERTS))] if number == 7 else twins.integers(EXPERTS, 2, 2).tolist()
        likely = twins.integers(EXPERTS, 2).tolist() if number % 3 == 2 else chosen[0][:2]
        prefetching.accuracy.fill_(number != 9)
        moves = plan(twins, prefetching, chosen, likely=None if number == 12 else likely)
        fetched, expert, staged, won = prefetching.prefetch.tolist()
        early = {expert: staged} if fetched and number != 12 else {}
        written = [*moves.values(), *early.values(), *[won] * (won >= 0)]
        contents |= {slot: expert for expert, slot in (moves | early).items()}
        contents |= {won: contents[staged]} if won >= 0 else {}

        assert len(set(written)) == len(written)
        assert all(slot < hot or -1 <= slot - STAGING < EXPERTS - hot for slot in written)
        assert all(contents[prefetching.slots[0, e].item()] == e for row in chosen for e in row)
        assert won not in prefetching.slots[0].tolist()[:-1] or won < 0
        misses = set(plan(twins, plain, chosen))
        assert set(moves) == misses - set(early)
        saved += len(misses) - len(moves)
        for part in ("hot_slot", "heat", "uses", "lookups"):
            assert torch.equal(getattr(prefetching, part), getattr(plain, part))
        assert all(
            contents[slot] == e for e, slot in enumerate(plain.hot_slot.tolist()) if slot >= 0
        )
    assert saved > 0


@pytest.mark.parametrize(("twins", "room"), cases([1, 3], [1, 3]), indirect=["twins"])
def test_each_wanted_expert_is_in_exactly_one_tranche(twins, room):
    residency, contents = fresh_residency(twins, 3), {n: n for n in range(3)}
    for number in range(8):
        chosen = twins.integers(EXPERTS, 1 + number, 2).tolist() if number % 3 else None
        staging = Staging(STAGING, STAGING + room * (number % 2), room)
        likely = chosen[0] if number % 3 == 1 else None
        moves = list(plan(twins, residency, chosen, staging=staging, likely=likely).items())
        fetched, early, staged, won = residency.prefetch.tolist()
        contents |= {staged: early, won: early} if fetched and likely else {}
        wanted, computed = {expert for row in chosen or [range(EXPERTS)] for expert in row}, []
        for tranche, slots in enumerate(residency.slots[: EXPERTS // room].tolist()):
            contents |= {slot: expert for expert, slot in moves[tranche * room :][:room]}
            computed += [expert for expert in wanted if slots[expert] >= 0]
            assert all(contents[slots[expert]] == expert for expert in wanted if slots[expert] >= 0)
        assert sorted(computed) == sorted(wanted)


@pytest.mark.parametrize(("twins", "hot"), cases([2], [2]), indirect=["twins"])
def test_a_miss_fills_a_vacant_slot_first_and_never_evicts_an_anchor(twins, hot):
    residency = replace(fresh_residency(twins, hot), anchors=1)
    residency.vacant[:2] = integers(twins, [7, 8])
    by_ones = Staging(STAGING, STAGING + 1, 1)
    assert plan(twins, residency, [[4, 5]], adapts=False, staging=by_ones) == {4: 8, 5: STAGING + 1}
    assert plan(twins, residency, [[4, 5], [6, 9]]) == {5: 7, 6: 0, 9: STAGING + 2}
    assert residency.vacant.tolist() == [-1] * EXPERTS
    assert residency.hot_slot.tolist() == [-1, 1, -1, -1, 8, 7, 0, *[-1] * 5]


def on_cpu(residency):
    return {n: slot for n, slot in enumerate(residency.on_cpu.tolist()) if slot >= 0}


@pytest.mark.parametrize(("twins", "hot"), cases([0], [0]), indirect=["twins"])
@pytest.mark.parametrize(
    "costs",
    [
        Costs(139, 30, 80, 20),
        Costs(283, 500, 50, 100),
        Costs(50, 30, 900),
        Costs(139, 30, 80, 9, 8),
    ],
    ids=["even", "slow-to-start", "slow-cpu", "busy-cpu"],
)
def test_misses_are_divided_so_that_the_bus_and_the_cpu_end_soonest(twins, hot, costs):
    residency = fresh_residency(twins, hot, costs)

    def seconds(misses, fetched):
        computing = costs.starting + (misses - fetched) * (costs.per_expert + costs.per_job)
        return max(fetched * costs.fetching, costs.slowdown * computing * (fetched < misses))

    for misses in range(1, 7):
        chosen = [[min(n, misses - 1)] for n in range(misses)]
        moves = plan(twins, residency, chosen, adapts=False, most_cpu_jobs=1)
        assert sorted([*moves, *on_cpu(residency)]) == list(range(misses))
        assert seconds(misses, len(moves)) == min(seconds(misses, n) for n in range(misses + 1))
        assert (residency.cpu_seconds.item() > 0) == (len(moves) < misses)
        assert all(residency.slots[0, expert] == -1 for expert in on_cpu(residency))


@pytest.mark.parametrize(("twins", "hot"), cases([2], [2]), indirect=["twins"])
def test_a_quick_cpu_takes_all_that_it_may_and_the_hot_set_still_adapts(twins, hot):
    residency = fresh_residency(twins, hot, Costs(fetching=1000, starting=1, per_job=1))
    residency.host_slot[5:8] = integers(twins, [-1, 7, 6])
    residency.heat[:hot] = 0.5
    chosen = [[4, 5], [4, 6], [4, 7], [7, 8]]
    assert set(plan(twins, residency, chosen, adapts=False, most_cpu_jobs=2, padding=1)) == {4, 5}
    assert on_cpu(residency) == {6: 7, 7: 6}
    assert plan(twins, residency, [[8, 9]], most_cpu_jobs=1) == {}
    assert plan(twins, residency, [[10, 9]], most_cpu_jobs=1) == {9: 0}
    assert on_cpu(residency) == {10: 10}
    assert residency.lookups.tolist() == [0, 4, 3, 0]


@pytest.mark.parametrize(("twins", "hot"), cases([2], [2]), indirect=["twins"])
def test_a_prompts_choices_are_counted_without_its_padding(twins, hot):
    residency, step = fresh_residency(twins, hot), twins.step([(0, 3)])
    step.places[2, 3] = PADDING_END
    count_uses(twins.kernels.launch, residency, integers(twins, [[1, 2], [2, 11], [2, 3]]), step)
    assert residency.uses.tolist() == [0, 1, 2, *[0] * 8, 1]
    assert torch.equal(residency.recent * 8, residency.uses.float())


@pytest.mark.parametrize(("twins", "width"), cases([34, 4100], [34, 8192]), indirect=["twins"])
def test_rows_are_gathered_from_host_memory(twins, width):
    table, indices = (
        twins.integers(256, 5, width).to(torch.uint8),
        integers(twins, [4, 1, 0, 1, 4, 1, 2])[::2],
    )
    on_host = table.cpu().pin_memory() if table.is_cuda else table
    assert torch.equal(gather_rows(twins.kernels.launch, on_host, indices), table[indices])


@pytest.mark.parametrize(("twins", "hot"), cases([0], [0]), indirect=["twins"])
def test_predicted_experts_are_fetched_only_while_most_are_right(twins, hot):
    residency, fetched = fresh_residency(twins, hot), []
    for likely in [[3, 4]] * 5 + [[1, 4]] * 15:
        plan(twins, residency, [[1, 2]], likely=likely)
        fetched.append(residency.prefetch[0].item())
    assert fetched == [1] * 4 + [0] * 13 + [1] * 3


@pytest.mark.parametrize(
    "names",
    [
        "IQ2_XXS IQ2_XXS Q2_K",
        pytest.param("Q4_K Q8_0 Q4_K", marks=pytest.mark.long),
        pytest.param("MXFP4 IQ3_S FP8", marks=pytest.mark.long),
        pytest.param("IQ1_S IQ1_M IQ4_NL", marks=pytest.mark.long),
        pytest.param("IQ2_XS Q3_K IQ3_XXS", marks=pytest.mark.slow),
        pytest.param("IQ2_S Q5_K Q6_K", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("twins", "hidden"), cases([256], [2048]), indirect=["twins"])
def test_fetching_packs_as_loading_does(twins, hidden, names):
    width, formats = twins.config.hidden_size, [getattr(stored_as, name) for name in names.split()]
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    stored = [
        twins.matrix(format, 2, *shape) for format, shape in zip(formats, shapes, strict=True)
    ]
    on_gpu = twins.device.type == "cuda"
    sources = []
    for matrix, skew in zip(stored, (96, 0, 16), strict=True):  # as a file's tensors may start
        memory = torch.empty(
            skew + matrix.data.numel(), dtype=torch.uint8, device="cpu", pin_memory=on_gpu
        )
        sources.append(memory[skew:].view_as(matrix.data).copy_(matrix.data))
    records = stored[0].data.new_zeros(5, sum(matrix.data.shape[1] for matrix in stored))
    pool, launch = experts_over(records, formats, hidden, width), twins.kernels.launch

    slots, spares = [each[:1] for each in sources], sources
    members = integers(twins, [-1, FIRST_SPARE - 1, 0])
    fetch(launch, slots, spares, members, pool, integers(twins, [2, 1, 3, 2, -1, 1, 1]), range(9))
    moves = integers(twins, [5, 1, 1, 2, 0, 0, 1, 1, 2, 1, 1])
    fetch(launch, slots, spares, members, pool, moves, range(1, 4))
    promote(launch, pool, integers(twins, [1, 0, 0, 4]))
    promote(launch, pool, integers(twins, [1, 0, 2, -1]))
    packed = [twins.kernels.pack(matrix) for matrix in stored]
    for matrix, filled in zip(packed, (pool.gate, pool.up, pool.down), strict=True):
        assert torch.equal(filled.data[[0, 2, 3, 4]], matrix.data[[0, 1, 1, 0]])
    assert not records[1].any()


@pytest.mark.parametrize(("twins", "size"), cases([128], [2048]), indirect=["twins"])
def test_experts_multiply_the_same_in_a_cache_as_in_their_matrices(twins, size):
    formats, apply = [stored_as.Q8_0] * 3, twins.kernels.moe
    packed = [twins.kernels.pack(twins.matrix(format, 2, size, size)) for format in formats]
    records = torch.cat([matrix.data for matrix in packed], dim=1).flip(0)
    pool = experts_over(records, formats, size, size)
    cache = replace(pool, limit=10.0, slots=integers(twins, [1, 0, -1]))
    x = torch.linspace(-1, 1, size, device=twins.device).half()[None]
    routing = Routing(integers(twins, [[0]]), integers(twins, [[1]], torch.float32))
    assert torch.equal(apply(x, cache, routing), apply(x, Experts(*packed, 10.0), routing))
