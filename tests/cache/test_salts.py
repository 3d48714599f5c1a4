"""Requests with different cache salts share nothing, and learn nothing of each other."""

import logging
from itertools import permutations

import pytest

from finback import RequestError
from finback.engine.cache import files
from support.caching import Cached, finished, text
from support.fake_stage import Brake

PROMPT = text(1, 2500)
FORK = PROMPT[:300] + text(2, 100)
RESUMED = 2432  # the last page boundary of the prompt
SALTS = [None, "ada's secret", "bob's \ud800"]


@pytest.mark.parametrize(("first", "second"), list(permutations(SALTS, 2)))
def test_only_the_same_salt_hits_or_hears_of_a_departure(first, second):
    with Cached() as cached:
        cached.ask(PROMPT, cache_salt=first)
        stranger = cached.ask(FORK, cache_salt=second)
        assert (stranger.cached_tokens, stranger.departure, stranger.cached_instead) == (
            0,
            None,
            (),
        )
        assert cached.ask(PROMPT[:2200], cache_salt=second).cached_tokens == 0
        assert cached.ask(PROMPT, cache_salt=first).cached_tokens == RESUMED
        assert cached.ask(FORK, cache_salt=first).departure == 300


def test_equal_replies_under_two_salts_are_both_kept():
    with Cached() as cached:
        short = PROMPT[:100]  # so that the reply's segment is the sequence's first
        replies = [cached.ask(short, 40, cache_salt=salt).reply for salt in SALTS]
        for salt, reply in zip(SALTS, replies, strict=True):
            assert cached.ask(short + reply, cache_salt=salt).cached_tokens == 128


def test_requests_that_arrive_together_wait_only_for_their_own_salt():
    brake = Brake()
    with Cached(before_step=brake, slots=8) as cached:
        cached.submit([5])
        brake.wait()
        generations = [cached.submit(PROMPT, cache_salt=salt) for salt in SALTS * 2]
        waiting = []
        cached.stage.before_step = lambda _: waiting.append(cached.stats().waiting)
        brake.open()
        assert [finished(each).cached_tokens for each in generations] == [0] * 3 + [RESUMED] * 3
    assert waiting[0] == 3


@pytest.mark.parametrize("writer", SALTS[:2])
def test_salts_stay_apart_across_restarts(tmp_path, writer):
    with Cached(folder=tmp_path) as cached:
        cached.ask(PROMPT, cache_salt=writer)
    with Cached(folder=tmp_path) as cached:
        for salt in SALTS:
            generation = cached.ask(PROMPT, cache_salt=salt)
            assert generation.cached_tokens == (RESUMED if salt == writer else 0)
    with Cached(folder=tmp_path) as cached:
        assert [cached.ask(PROMPT, cache_salt=salt).cached_tokens for salt in SALTS] == [
            RESUMED
        ] * 3


def test_the_salt_is_never_written_and_no_salted_file_follows_the_unsalted_root(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "finback")
    with Cached(folder=tmp_path) as cached:
        cached.ask(PROMPT, cache_salt="ada's secret")
    paths = list(tmp_path.iterdir())
    assert len(paths) == 2
    assert not any(b"secret" in path.read_bytes() + path.name.encode() for path in paths)
    assert "secret" not in caplog.text
    # A release without salts serves only what leads back to an empty parent.
    assert all(files.read_header(path).parent for path in paths)


@pytest.mark.parametrize("salt", ["", b"bytes", 7])
def test_a_salt_must_be_text(salt):
    with Cached() as cached, pytest.raises(RequestError, match="cache_salt"):
        cached.submit(PROMPT, cache_salt=salt)
