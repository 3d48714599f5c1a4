"""Random moves against an engine, whose every answer is compared with that of the request alone.

A game has *goals*: things that must happen in it, each with a count and a move that brings it
about. It goes on until all have happened. The pool and the caches are so small that preemptions and
evictions follow. The engine keeps its own threads, so a seed does not fix when each move lands.
"""

import inspect
import itertools
import operator
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.internals import Steered, free_cached_pages, speculate
from finback.core.batch import LAST_PROPOSED, MAX_DRAFTS, MAX_GRAPH_TOKENS, PAGE_TOKENS
from finback.engine.cache.disk import Disk
from finback.engine.speculation.settings import Speculation
from finback.stage.pipeline.lane_queue import LaneQueue
from support.cluster import in_background
from support.scripts import CONSTRAINED, CROWD, HOT, LONG, STOPPING, tapped
from support.speculating import ACCURACIES, knowing
from support.waiting import PATIENCE, eventually

FEWEST_MOVES, MAX_MOVES = 40, 2000
SALTS = (None, None, "a tenant")
ANY = object()  # leaves a choice to the seed


def count_calls(patch, owner, method, seen, name, when=lambda *_: True):
    original = getattr(owner, method)

    def counted(*arguments):
        seen[name] += bool(when(*arguments))
        return original(*arguments)

    patch.setattr(owner, method, counted)


def shared_prefix(tokens, others):
    return sum(itertools.takewhile(bool, map(operator.eq, tokens, others)))


def has_paused_prompt(queue, _):
    waiting = queue._background
    return waiting and inspect.getgeneratorstate(waiting[0].work) == inspect.GEN_SUSPENDED


class Game:
    """`parts` of the placement add goals of their own. A logit may be off by `tolerance`."""

    def __init__(self, rng, model, scripts, folder, parts, tolerance):
        self.rng, self.model, self.scripts = rng, model, scripts
        self.seen = Counter()
        self._folder, self._files = folder, set()
        self._parts, self._tolerance = parts, tolerance
        self._open, self._cancelled, self._spans = {}, set(), defaultdict(list)
        self._unplayed = rng.sample(scripts, len(scripts))
        self._submitted = defaultdict(dict)  # by salt, each generation's script
        self._fresh_salts = map("salt {}".format, itertools.count())
        self._lead = model._engine._scheduler._skip._lead
        self._exact_from = Counter()  # the first position with logits, after a skipped decoder
        self._proposed = (model._engine.speculation or Speculation()).proposed
        self._proposed_for = set()  # the generations whose drafts are all the model drafter's

    def play(self, patch):
        count_calls(patch, Disk, "read", self.seen, "read")
        count_calls(patch, LaneQueue, "_run_foreground", self.seen, "overtook", has_paused_prompt)
        with tapped(self.model, self._note):
            for number in range(MAX_MOVES):
                goals = self._goals()
                missing = [name for name, (times, _) in goals.items() if not times]
                if number >= FEWEST_MOVES and not missing:
                    break
                moves = {self._arrive: 6, self._wait: 12, self._cancel: 1.5}
                for name in missing:
                    if move := goals[name][1]:
                        moves[move] = 0.3 if number < FEWEST_MOVES else 10
                self.rng.choices(list(moves), list(moves.values()))[0]()
                for generation in [each for each, (*_, read) in self._open.items() if read.done()]:
                    self._judge(generation)
                self._files.update(self._folder.glob("*.safetensors"))
            self.judge_all()
        assert not missing

    def submit(self, script, speculation=ANY, salt=ANY):
        if speculation is ANY:
            speculation = self.rng.choice(self._speculations(script))
        salt = self.rng.choice(SALTS) if salt is ANY else salt
        speculate(self.model, speculation)
        generation = script.submit(self.model, salt)
        self._open[generation] = script, salt, in_background(list, generation)
        self._submitted[salt][generation] = script
        if speculation and speculation.host_drafter is no_drafts:
            self._proposed_for.add(generation)
        return generation

    def start_answer(self, script, speculation=ANY):
        """Submits a request, and returns once it has a token or has ended."""
        generation = self.submit(script, speculation)
        read = self._open[generation][-1]
        eventually(lambda: generation.completion_tokens or read.done())
        return generation

    def interrupt(self):
        """A long prompt that no cache has, while another request decodes."""
        self.judge_all()
        self.start_answer(self.scripts[0], None)
        self.submit(self.scripts[LONG], salt=next(self._fresh_salts))

    def judge_all(self):
        for generation in list(self._open):
            self._judge(generation)

    def _goals(self):
        stats, seen = self.model.stats(), self.seen
        evicted = not all(file.exists() for file in self._files)
        goals = {
            "every request": (not self._unplayed, self._arrive),
            "a request that ran to its length": (seen["length"], None),
            "a request that stopped": (seen["stop"], self._stop_early),
            "a request cut short": (seen["cut short"], self._give_up),
            "a preemption": (stats.preemptions, self._crowd),
            "pages shared": (seen["shared"], self._come_back),
            # A page may by chance still hold the same.
            "pages restored": (seen["restored"] >= 2, self._come_back),
            "a read from disk": (seen["read"], self._come_back),
            "an eviction from disk": (evicted, self.interrupt),
            "a prefix kept from another salt": (seen["withheld"], self._change_salt),
            "an accepted draft": (stats.accepted_tokens, None),
            "a rejected draft": (stats.drafted_tokens - stats.accepted_tokens, None),
        }
        if self.model.placement.capacity.chunk > MAX_GRAPH_TOKENS:
            goals["a decode between a prompt's layers"] = seen["overtook"], self.interrupt
        if 0 < self._lead <= PAGE_TOKENS:
            goals["a skipped decoder"] = seen["skipped"], self.interrupt
        if self._proposed:
            goals["an accepted proposal"] = seen["proposal accepted"], self._propose
            goals["a rejected proposal"] = seen["proposal rejected"], self._misguess
        if not self.model._engine._loop._blocking:
            goals["a step ahead"] = seen["ahead"], None
            goals["a step ahead of a verification"] = seen["rewound"], None
            goals["a step ahead of its mask"] = seen["late edit"], self._constrain
            if self._proposed:
                goals["a step ahead of its proposal"] = seen["late proposal"], self._propose
        for part in self._parts:
            goals |= part.goals(self)
        return goals

    def _note(self, generation, span, logits):
        """On the engine's thread."""
        seen = self.seen
        if span.skips_decoder:
            self._exact_from[generation] = span.end + self._lead - 1
        elif (inexact := max(self._exact_from[generation] - span.start, 0)) < len(logits):
            self._spans[generation].append((span.start + inexact, logits[inexact:]))
        if span.restore:
            restored = sum(len(each.pages) for each in span.restore.contents)
            seen["restored"] += restored > 0
            seen["shared"] += restored * PAGE_TOKENS < span.start
        if span.drafts and generation in self._proposed_for:
            seen["proposal accepted"] += len(logits) > 1
            seen["proposal rejected"] += len(logits) <= span.drafts
        seen["skipped"] += span.skips_decoder
        seen["ahead"] += span.runs_ahead
        seen["rewound"] += span.rewinds
        seen["late edit"] += span.late_edit is not None
        seen["late proposal"] += LAST_PROPOSED in span.tokens

    def _speculations(self, script):
        """None, n-gram lookup, drafters that know the answer, and the model's own drafter."""
        vocab, rng = len(self.model.vocabulary.tokens), self.rng
        drafting = [Speculation(), Steered(forced=MAX_DRAFTS)]
        for accuracy in ACCURACIES.values():
            drafting.append(knowing([script.text], accuracy, vocab, rng.randint(1, 4)))
        if self._proposed:
            drafting = [
                replace(each, proposed=rng.choice([0, self._proposed])) for each in drafting
            ]
            drafting += [self._only_proposals()] * 2
        return [None, *drafting]

    def _only_proposals(self):
        forced = self.rng.randint(1, self._proposed)
        return Steered(host_drafter=no_drafts, proposed=self._proposed, forced=forced)

    def _arrive(self):
        if len(self._open) > self.model.stats().slots + 1:
            self._wait()
        else:
            again = not self._unplayed or self.rng.random() < 0.2
            self.submit(self.rng.choice(self.scripts) if again else self._unplayed.pop())

    def _wait(self):
        """For a step or so."""

        def work():
            stats = self.model.stats()
            return stats.prefilled_tokens + stats.sampled_tokens

        before = work()
        eventually(lambda: work() != before or all(read.done() for *_, read in self._open.values()))

    def _cancel(self, generation=None):
        if self._open:
            generation = generation or self.rng.choice(list(self._open))
            self._cancelled.add(generation)
            generation.cancel()

    def _give_up(self):
        """In the middle of an answer."""
        self._cancel(self.start_answer(self.scripts[0]))

    def _crowd(self):
        """Two that outgrow the pool together."""
        self.judge_all()
        for script in self.scripts[: len(CROWD)]:
            self.submit(script)

    def _come_back(self):
        """A request again, perhaps after the pool has given up its pages."""
        script = self.rng.choice(self.scripts)
        self.submit(script, salt=None)
        self.judge_all()
        if self.rng.random() < 0.7:
            free_cached_pages(self.model)
        self.submit(script, salt=None)

    def _change_salt(self):
        """A request that the cache has just answered, under two salts at once."""
        self.submit(self.scripts[1], salt=None)
        self.judge_all()
        salts = None, next(self._fresh_salts)
        same, other = (self.submit(self.scripts[1], salt=salt) for salt in salts)
        self.judge_all()
        self.seen["withheld"] += same.cached_tokens > other.cached_tokens

    def _propose(self):
        self.start_answer(self.scripts[HOT], self._only_proposals())

    def _misguess(self):
        self.start_answer(self.scripts[0], self._only_proposals())

    def _stop_early(self):
        self._judge(self.submit(self.scripts[STOPPING]))

    def _constrain(self):
        self.start_answer(self.scripts[CONSTRAINED], None)

    def _judge(self, generation):
        script, salt, read = self._open.pop(generation)
        tokens, spans = read.result(PATIENCE), self._spans.pop(generation, [])
        for start, logits in spans:
            expected = script.logits[start : start + len(logits)]
            torch.testing.assert_close(logits, expected, atol=self._tolerance, rtol=0)
        others = [each for key, each in self._submitted[salt].items() if key is not generation]
        shared = (shared_prefix(script.prompt, each.text) for each in others)
        assert generation.cached_tokens <= max(shared, default=0), "it came from another salt"
        if generation in self._cancelled and generation.finish_reason == "cancelled":
            self._assert_same(tokens, script.answer[: len(tokens)])
            self.seen["cut short"] += bool(spans)
            return
        assert generation.finish_reason == script.finish_reason
        self._assert_same(tokens, script.answer)
        self._assert_same(generation.prompt_scores, script.prompt_scores)
        compared = {start + index for start, logits in spans for index in range(len(logits))}
        assert compared >= set(range(len(script.prompt) - 1, len(script.logits)))
        self.seen[script.finish_reason] += 1

    def _assert_same(self, tokens, expected):
        def logprobs(token):  # by rank, since near-ties may swap their ids
            return [token.logprob, *(logprob for _, logprob in token.alternatives)]

        assert [token.id for token in tokens] == [token.id for token in expected]
        for token, other in zip(tokens, expected, strict=True):
            assert logprobs(token) == pytest.approx(logprobs(other), abs=self._tolerance, rel=0)


def no_drafts(tokens):
    return SimpleNamespace(draft=lambda count: [])
