"""Whatever happens around a request, it gets the logits that it gets alone, and nothing leaks.

A seed picks the requests and the moves of a game: arrivals, cancellations and the deaths of
workers. The pool and the caches are so small that preemptions and evictions follow. The engine
keeps its own threads, so a seed does not fix the step at which each move lands.

`pytest tests/system --seeds 100` plays many more games.
"""

import gc
import random
import threading
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import torch

import finback
from benchmarks.internals import free_cached_pages
from finback.core.batch import MAX_DRAFTS, PAGE_TOKENS
from finback.core.units import GIB, MIB
from finback.engine.cache.disk import Disk
from finback.engine.loop import MAX_LOSSES
from finback.engine.scheduler import Scheduler
from finback.engine.speculation.settings import Speculation
from support.cluster import Nodes, Process, in_background
from support.scripts import (
    CROWD,
    PLAIN,
    V41_LEAD,
    VOCAB,
    scripts_for,
    tapped,
    write_model,
    write_v41_model,
)
from support.speculating import ACCURACIES, Steered, knowing, speculate
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="counts what /proc lists")

HOST_BYTES, DISK_BYTES = MIB // 2, 2 * MIB  # room for one snapshot, and for about six
PLACEMENTS = {"monolithic": ["cpu"], "split": ["cpu"] * 3, "remote": ["cpu"]}
OWN_LAYERS, WORKER_LAYERS = "0:0", ("1:2", "3:output")
FEWEST_MOVES, MAX_MOVES = 60, 2000
TOLERANCE = 2e-4  # on a logit; f32 sums in another order move it by about 1e-5


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.fixture(scope="module")
def tiny(request, tmp_path_factory):
    write = {"v4": write_model, "v41": write_v41_model}[request.param]
    return write(tmp_path_factory.mktemp("models") / f"{request.param}.gguf")


def assert_same(tokens, expected):
    def logprobs(token):  # by rank, since near-ties may swap their ids
        return [token.logprob, *(logprob for _, logprob in token.alternatives)]

    assert [token.id for token in tokens] == [token.id for token in expected]
    for token, other in zip(tokens, expected, strict=True):
        assert logprobs(token) == pytest.approx(logprobs(other), abs=TOLERANCE)


class Workers:
    def __init__(self, nodes, path):
        self._nodes, self._path = nodes, path
        self._processes = {layers: self._start(layers) for layers in WORKER_LAYERS}

    def restart(self, layers):
        self._processes[layers].kill()
        self._processes[layers] = self._start(layers)

    def _start(self, layers):
        return self._nodes.worker(self._path, layers, "--backend", "reference")


class Game:
    def __init__(self, rng, model, scripts, workers, folder):
        self._rng, self._model, self._scripts, self._workers = rng, model, scripts, workers
        self._folder, self._files = folder, set()
        self._open, self._cancelled, self._spans = {}, set(), defaultdict(list)
        self._unplayed = rng.sample(scripts, len(scripts))
        self._exact_from = Counter()  # the first position with logits, after a skipped decoder
        self._restarts = 0
        self.seen = Counter()

    def play(self):
        """Goes on until everything has happened."""
        moves = {self._arrive: 6, self._wait: 12, self._cancel: 1.5, self._restart: 0.6}
        forcing = {
            "a preemption": self._crowd,
            "pages restored": self._come_back,
            "a request cut short": self._give_up,
        }
        moves |= dict.fromkeys(forcing.values(), 0.2)
        with tapped(self._model, self._note):
            for number in range(MAX_MOVES):
                self._rng.choices(list(moves), list(moves.values()))[0]()
                for generation in [each for each, (_, read) in self._open.items() if read.done()]:
                    self._judge(generation)
                self._files.update(self._folder.glob("*.safetensors"))
                if number >= FEWEST_MOVES:
                    if not (missing := self._yet_to_happen()):
                        break
                    moves |= {move: 10 * (event in missing) for event, move in forcing.items()}
            self._judge_all()
        assert not self._yet_to_happen()

    def _yet_to_happen(self):
        stats, seen = self._model.stats(), self.seen
        happened = {
            "every request": not self._unplayed,
            "a request that ran to its length": seen["length"],
            "a request that stopped": seen["stop"],
            "a request cut short": seen["cut short"],
            "a preemption": stats.preemptions,
            "pages shared": seen["shared"],
            "pages restored": seen["restored"] >= 2,  # a page may by chance still hold the same
            "a read from disk": seen["read"],
            "an eviction from disk": not all(file.exists() for file in self._files),
            "an accepted draft": stats.accepted_tokens,
            "a rejected draft": stats.drafted_tokens - stats.accepted_tokens,
            "a second lost worker": min(seen["lost"], self._restarts) >= 2 or not self._workers,
        }
        return [name for name, times in happened.items() if not times]

    def _note(self, generation, span, logits):
        """On the engine's thread."""
        if span.skips_decoder:
            self._exact_from[generation] = span.end + V41_LEAD - 1
        elif (inexact := max(self._exact_from[generation] - span.start, 0)) < len(logits):
            self._spans[generation].append((span.start + inexact, logits[inexact:]))
        if span.restore:
            restored = sum(len(each.pages) for each in span.restore.contents)
            self.seen["restored"] += restored > 0
            self.seen["shared"] += restored * PAGE_TOKENS < span.start

    def _submit(self, script):
        drafters = [None, Speculation(), Steered(forced=MAX_DRAFTS)]  # the last two look up
        for accuracy in ACCURACIES.values():
            drafters.append(knowing([script.text], accuracy, VOCAB, self._rng.randint(1, 4)))
        speculate(self._model, self._rng.choice(drafters))
        generation = script.submit(self._model)
        self._open[generation] = script, in_background(list, generation)
        return generation

    def _arrive(self):
        if len(self._open) > self._model.stats().slots + 1:
            self._wait()
        else:
            again = not self._unplayed or self._rng.random() < 0.2
            self._submit(self._rng.choice(self._scripts) if again else self._unplayed.pop())

    def _crowd(self):
        """Two that outgrow the pool together."""
        self._judge_all()
        for script in self._scripts[: len(CROWD)]:
            self._submit(script)

    def _come_back(self):
        """A request again, after the pool has given up its pages."""
        script = self._rng.choice(self._scripts)
        self._submit(script)
        self._judge_all()
        free_cached_pages(self._model)
        self._submit(script)

    def _give_up(self):
        """In the middle of an answer."""
        generation = self._submit(self._scripts[0])
        eventually(lambda: generation.completion_tokens)
        self._cancel(generation)

    def _wait(self):
        """For a step or so."""

        def work():
            stats = self._model.stats()
            return stats.prefilled_tokens + stats.sampled_tokens

        before = work()
        eventually(lambda: work() != before or all(read.done() for _, read in self._open.values()))

    def _cancel(self, generation=None):
        if self._open:
            generation = generation or self._rng.choice(list(self._open))
            self._cancelled.add(generation)
            generation.cancel()

    def _restart(self):
        """Too seldom for the engine to give up on a request."""
        if self._workers and self._model.stats().used_slots and self._restarts < MAX_LOSSES - 1:
            self._restarts += 1
            self._workers.restart(self._rng.choice(WORKER_LAYERS))

    def _judge_all(self):
        for generation in list(self._open):
            self._judge(generation)

    def _judge(self, generation):
        script, read = self._open.pop(generation)
        tokens, spans = read.result(PATIENCE), self._spans.pop(generation, [])
        for start, logits in spans:
            expected = script.logits[start : start + len(logits)]
            torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
        if generation in self._cancelled and generation.finish_reason == "cancelled":
            assert_same(tokens, script.answer[: len(tokens)])
            self.seen["cut short"] += bool(spans)
            return
        assert generation.finish_reason == script.finish_reason
        assert_same(tokens, script.answer)
        assert_same(generation.prompt_scores, script.prompt_scores)
        compared = {start + index for start, logits in spans for index in range(len(logits))}
        assert compared >= set(range(len(script.prompt) - 1, len(script.logits)))
        self.seen[script.finish_reason] += 1


def assert_all_given_back(model):
    eventually(
        lambda: not model._engine._scheduler.cache._tenancies
    )  # a cancelled step may be running
    free_cached_pages(model)
    stats = model.stats()
    assert (stats.waiting, stats.used_slots, stats.used_pages, stats.cached_pages) == (0, 0, 0, 0)
    assert stats.pages * PAGE_TOKENS == model.ctx
    speculate(model, None)
    whole_pool = model.submit([7] * (model.ctx - 1), ignore_eos=True)
    assert len(in_background(list, whole_pool).result(PATIENCE)) == 1
    eventually(lambda: model.stats().cache_host_bytes <= HOST_BYTES)


@contextmanager
def placed(path, placement, folder, **options):
    """Yields the model, and its workers if it has any."""
    options |= {"devices": PLACEMENTS[placement], **PLAIN}
    if placement == "remote":
        with closing(Nodes(folder)) as nodes:
            workers = Workers(nodes, path)
            with nodes.load(path, OWN_LAYERS, **options) as model:
                yield model, workers
    else:
        with finback.load(path, **options) as model:
            assert len(model.placement.stages) == len(options["devices"])
            yield model, None


def count_calls(patch, owner, method, seen, name):
    original = getattr(owner, method)

    def counted(*arguments):
        seen[name] += 1
        return original(*arguments)

    patch.setattr(owner, method, counted)


def play(path, placement, seed, folder, patch):
    rng, disk = random.Random(f"{placement} {seed}"), folder / "cache"
    sizes = {"chunk": rng.choice([100, 192, 300]), "max_streams": rng.randint(2, 4)}
    sizes["pool_tokens"] = PLAIN["ctx"]  # no spare pages
    caches = {
        "kv_ram": HOST_BYTES / GIB,
        "kv_disk_dir": disk,
        "kv_disk_space_mb": DISK_BYTES // MIB,
    }
    scripts = scripts_for(path, seed)
    with placed(path, placement, folder, **sizes, **caches) as (model, workers):
        game = Game(rng, model, scripts, workers, disk)
        count_calls(patch, Disk, "read", game.seen, "read")
        count_calls(patch, Scheduler, "start_over", game.seen, "lost")
        game.play()
        assert_all_given_back(model)
    assert sum(file.stat().st_size for file in disk.iterdir()) <= DISK_BYTES


def held():
    """This process's threads and descriptors."""
    gc.collect()
    descriptors = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own
            descriptors.add((link.name, link.readlink()))
    return {*threading.enumerate(), *descriptors}


@pytest.mark.parametrize(
    ("tiny", "placement"),
    [
        ("v4", "monolithic"),
        pytest.param("v4", "split", marks=pytest.mark.long),
        pytest.param("v4", "remote", marks=pytest.mark.faults),
        pytest.param("v41", "split", marks=pytest.mark.long),
        pytest.param("v41", "remote", marks=pytest.mark.faults),
    ],
    indirect=["tiny"],
)
def test_each_request_is_answered_as_if_alone_and_nothing_leaks(
    placement, seed, tiny, tmp_path, monkeypatch, decode_once
):
    if placement == "remote":  # the server that forks workers is here to stay
        Process(tmp_path / "first.log", ["--help"]).status()
    before = held()
    play(tiny, placement, seed, tmp_path, monkeypatch)
    monkeypatch.undo()  # `decode_once` keeps the model's file open
    with suppress(AssertionError):  # the next line says what is left
        eventually(lambda: held() <= before)
    assert held() - before == set()
