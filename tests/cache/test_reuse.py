"""What is reused, and what a full cache keeps, through the engine's thread."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import pytest

from benchmarks.internals import free_cached_pages
from finback import EngineError
from finback.ops.backend import TRITON
from finback.stage.kv_transfer.footprint import transfer_bytes
from finback.stage.kv_transfer.layout import SavedLayout
from finback.weights.checkpoint import open_checkpoint
from support.caching import PLENTY, Cached, finished, room_for, text
from support.fake_stage import Brake, Flaky, logits_alone
from support.marks import seeds


@pytest.mark.parametrize("chunk", [100, 512, 8192])
@pytest.mark.parametrize("length", [1, 127, 128, 129, 257, 2048, 4099])
def test_a_retry_reads_only_the_page_of_its_last_token(length, chunk):
    with Cached(chunk=chunk) as cached:
        assert cached.ask(text(0, length), 3).cached_tokens == 0
        cached.ask(text(1, 300))
        before = cached.stats()
        retry, after = cached.ask(text(0, length), 3, seed=1), cached.stats()
    assert (retry.cached_tokens, retry.departure) == ((length - 1) // 128 * 128, None)
    assert after.prefilled_tokens - before.prefilled_tokens == length - retry.cached_tokens
    assert after.cached_tokens == retry.cached_tokens


def test_freed_pages_come_back_from_host_memory():
    with Cached() as cached:
        cached.ask(text(0, 300), 3)
        assert cached.stats().cached_pages == 2
        free_cached_pages(cached.engine)
        assert cached.stats().cached_pages == 0
        assert cached.ask(text(0, 300), 3).cached_tokens == 256


@pytest.mark.parametrize("ignore_eos", [True, False])
def test_each_turn_resumes_at_the_end_of_the_last_reply(ignore_eos):
    with Cached(devices=2) as cached:
        history = []
        for turn in range(12):
            prompt = history + text(turn, 90)
            generation = cached.ask(prompt, 300, ignore_eos=ignore_eos)
            assert len(history) - 128 <= generation.cached_tokens <= len(history)
            history = prompt + generation.reply


def test_a_turn_without_the_last_reply_resumes_at_the_end_of_the_last_prompt():
    prompt = text(0, 1000)
    with Cached() as cached:
        reply = cached.ask(prompt, 300).reply
        turn = cached.ask([*prompt[:-1], 0, *text(1, 200)])
    assert (turn.cached_tokens, turn.departure) == (896, 999)
    assert turn.cached_instead == (prompt[-1], *reply[:15])


def test_a_long_reply_and_its_repeats_keep_one_snapshot_each_place():
    with Cached() as cached:
        for _ in range(3):
            cached.ask(text(0, 200), 1000)
            assert cached.stats().cache_host_bytes == room_for(1199, snapshots=2)


@pytest.mark.parametrize("edit", [100, 2047, 2048, 4000, 6100])
def test_an_edit_costs_under_an_interval_and_a_second_one_there_under_a_page(edit):
    prompt = text(0, 7000)
    with Cached() as cached:
        cached.ask(prompt)
        first = cached.ask([*prompt[:edit], 0, *prompt[edit + 200 :]])
        second = cached.ask([*prompt[:edit], 1, *prompt[edit + 200 :]])
        assert cached.ask(prompt).cached_tokens == 6912
    assert (first.cached_tokens, first.departure) == (edit // 2048 * 2048, edit)
    assert second.cached_tokens == edit // 128 * 128


def test_logits_and_scores_cover_every_position_of_a_cached_prompt():
    prompt = text(0, 300)
    with Cached() as cached:
        cached.ask(prompt)
        assert list(chain(*cached.engine.logits(prompt))) == logits_alone(prompt)
        assert cached.ask(prompt, prompt_logprobs=0).cached_tokens == 0


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("own", [0, 50])
def test_requests_that_arrive_together_compute_their_common_prefix_once(slots, own):
    brake = Brake()
    with Cached(slots=slots, before_step=brake) as cached:
        cached.submit([5])
        brake.wait()
        generations = [
            cached.submit([*text(0, 3000), *[seed] * own], 5, seed) for seed in range(2, 8)
        ]
        brake.open()
        assert [finished(each).cached_tokens for each in generations] == [0] + [2944] * 5


def test_followers_go_on_from_where_a_cancelled_leader_got_to():
    brake = Brake(step=2)
    with Cached(before_step=brake) as cached:
        leader, *followers = (cached.submit(text(0, 5000), 5, seed) for seed in range(3))
        brake.wait()
        leader.cancel()
        brake.open()
        assert [finished(each).cached_tokens for each in followers] == [1536, 4992]
        assert (list(leader), leader.finish_reason) == ([], "cancelled")


def test_a_follower_holds_up_nobody_and_is_not_stuck_behind_its_leaders_queue():
    brake, system = Brake(), text(0, 600)
    with Cached(before_step=brake) as cached:
        oldest = cached.submit(text(1, 8000))
        brake.wait()
        leader, follower = cached.submit(system + text(2, 9000)), cached.submit([*system, 5])
        other = cached.submit(text(3, 20))
        brake.open()
        order = [finished(each).sampled_at[0] for each in (other, follower, oldest, leader)]
    assert order == sorted(order)
    assert follower.cached_tokens == 512


def test_choices_share_the_pages_that_the_first_of_them_restores():
    brake = Brake(step=6)
    with Cached(ctx=4096, pages=32, chunk=1024, before_step=brake) as cached:
        cached.ask(text(0, 3000))
        cached.submit(text(1, 4090))  # fills the pool
        brake.wait()
        generations = [cached.submit(text(0, 3000), 20, seed) for seed in range(4)]
        brake.open()
        assert [finished(each).cached_tokens for each in generations] == [2944] * 4
    restores = [span.restore for span in chain(*cached.stage.batches) if span.restore]
    assert [sum(len(each.pages) for each in r.contents) for r in restores] == [23, 0, 0, 0]
    assert max(map(len, cached.stage.batches)) == 4


def test_a_preempted_sequence_resumes_from_its_last_page():
    brake = Brake()
    with Cached(ctx=1024, pages=9, before_step=brake) as cached:
        generations = [cached.submit(text(seed, 300), 600) for seed in range(2)]
        brake.open()
        assert [finished(each).cached_tokens for each in generations] == [0, 0]
        preemptions = cached.stats().preemptions
    num_tokens = sum(len(span.tokens) for span in chain(*cached.stage.batches))
    assert preemptions > 0
    assert num_tokens <= 2 * 899 + 128 * preemptions


@pytest.mark.parametrize("death", [3, 6, 7, 8, 60, 200])
def test_a_replaced_worker_catches_up_from_the_cache(death):
    with Cached(devices=2, stage=partial(Flaky, deaths={death})) as cached:
        cached.ask(text(0, 3000), 250)
    first = cached.stage.inner.batches[0][0]
    reached = min((death - 1) * 512, 3000 + death - 7)
    assert reached - 128 <= first.start <= reached
    assert sum(len(each.pages) for each in first.restore.contents) == first.start // 128


def test_the_kv_behind_logits_that_are_not_finite_is_not_reused():
    with Cached(poison=13) as cached:
        cached.ask(text(0, 300))
        with pytest.raises(EngineError, match="NaN"):
            list(cached.submit([13, *text(1, 2559)], 5))
        cached.stage.poison = None
        assert cached.ask([13, *text(1, 2559)]).cached_tokens == 0
        assert cached.ask(text(0, 300)).cached_tokens == 256


def test_a_cancelled_prompt_that_went_wrong_unseen_fails_only_one_request():
    system, brake = [13, *text(0, 2099)], Brake(step=5 + 10)
    with Cached(before_step=brake) as cached:
        cached.ask(system)
        cancelled = cached.submit(system + text(1, 9000))
        brake.wait()
        cancelled.cancel()
        cached.stage.poison = 13
        brake.open()
        failed = cached.submit(system + text(1, 9000))
        with pytest.raises(EngineError, match="NaN"):
            list(failed)
        cached.stage.poison = None
        assert failed.cached_tokens > 3 * 2048
        assert cached.ask(system + text(1, 9000)).cached_tokens == 2048


def test_the_plan_has_room_for_a_snapshot_wherever_prompts_part():
    brake, prompt = Brake(), text(0, 2048)
    with Cached(slots=1, chunk=2048, before_step=brake) as cached:
        cached.submit([5])
        brake.wait()
        generations = [cached.submit([*prompt[:end], 0]) for end in range(2048, 0, -128)]
        brake.open()
        assert [finished(each).cached_tokens for each in generations[1:]] == [*range(1920, 0, -128)]
    saves = len(cached.stage.batches[1][0].saves)
    config = open_checkpoint("demo").config
    snapshot = SavedLayout(config, range(config.layers), roundings=True).snapshot.total
    assert saves == 16
    assert saves * snapshot <= transfer_bytes(config, cached.engine.capacity, TRITON)


def test_side_requests_do_not_evict_a_long_conversation():
    system = text(0, 2100)
    history = system + text(1, 10_000)
    with Cached(host=room_for(13_000, snapshots=10), pages=128) as cached:
        cached.ask(history)
        for side in range(60):
            cached.ask((system if side % 2 else []) + text(100 + side, 300))
        assert cached.ask([*history, 5]).cached_tokens == 12_032


def test_an_abandoned_conversation_gives_way_in_the_end():
    with Cached(host=room_for(8192, snapshots=5)) as cached:
        cached.ask(text(0, 8193))
        reused = [cached.ask(text(1, 2000)).cached_tokens for _ in range(8)]
    assert reused[-1] == 1920


def test_snapshots_are_thinned_evenly_before_a_tip_is_dropped():
    prompt = text(0, 8 * 2048 - 1)
    with Cached(host=room_for(16_256, snapshots=4) + 400) as cached:
        cached.ask(prompt)
        tip = cached.ask(prompt).cached_tokens
        path = cached.engine._scheduler.cache._store.root.subtree()
        kept = [segment.end for segment in path if segment.resumable]
    assert tip == 16_256
    assert {4096, 8192, 12_288, 16_256} <= set(kept)
    assert len(kept) < 8


@seeds(12, quick=4)
def test_random_conversations_get_their_own_answers_within_the_budgets(seed, tmp_path):
    rng = random.Random(seed)
    pages, host = rng.choice([20, 24, 60]), rng.choice([0, 1500, 6000, PLENTY])
    disk = rng.choice([20_000, 60_000, PLENTY])
    options = {"ctx": 2560, "pages": pages, "host": host, "chunk": rng.choice([100, 300, 4096])}
    options |= {"folder": tmp_path if seed % 3 else None, "disk": disk, "devices": 2}
    options["stage"] = partial(Flaky, deaths=set(range(rng.randint(50, 400), 10**5, 777)))

    def client(cached, number):
        rng, reused = random.Random(f"{seed} {number}"), 0
        history = text(number % 2, rng.choice([100, 700, 2100]))
        for _ in range(6):
            keep = rng.choice([len(history), len(history), rng.randint(1, len(history))])
            prompt = (history[:keep] + text(rng.random(), rng.choice([0, 1, 200])))[:2400]
            count, ignore_eos = rng.choice([1, 30, 140]), rng.random() < 0.7
            with cached.submit(prompt, count, rng.randrange(2), ignore_eos=ignore_eos) as answer:
                read = answer.reply[: rng.choice([0, 5, count, count, count])]
                assert [next(answer).id for _ in read] == read
            list(answer)
            history, reused = prompt + read, reused + answer.cached_tokens
        return reused

    for _ in range(2):  # the second engine finds the first one's files
        with Cached(**options) as cached, ThreadPoolExecutor(5) as clients:
            reused = sum(clients.map(partial(client, cached), range(5)))
            cached.ask([5])  # by its end, every earlier step has been read
            stats = cached.stats()
        assert reused > 0 or host < PLENTY
        assert (stats.used_slots, stats.used_pages) == (0, 0)
        assert stats.cache_host_bytes <= host
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= disk
        assert cached.engine._scheduler.pool.free == pages
