"""Kills and freezes workers and ranks, each in the middle of a probe's stream.

| Fault | The process | Every open stream must |
|---|---|---|
| Brief freeze | Is stopped for up to 2 seconds | Go on to its undisturbed answer |
| Marginal freeze | Is a worker, and goes on just as the server's patience ends | Do the same |
| Long freeze | Is stopped until the server has given it up | Do the same |
| Kill | Is replaced, and now and then its replacement is killed as it starts | Do the same |

The one exception is the loss of a rank of the server itself. Streams must then end with an error
that names the rank, and the server must exit with status 1. With `--replan`, half of the lost
workers stay away until the others have taken over their layers.

A fault counts only if the probe had a token before it, and by the server's clock another after it.
"""

import argparse
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from soak_client import Answer, Client, Failure
from soak_load import Load
from soak_nodes import Node, Nodes, is_running
from soak_probes import PROBE_TOKENS, ROUTE, Probes

from finback.remote.link import HEARTBEAT_SECONDS, SILENCE_SECONDS

KILL, BRIEF, MARGINAL, LONG = "kill", "brief freeze", "marginal freeze", "long freeze"
WEIGHTS = {KILL: 4, BRIEF: 3, MARGINAL: 1, LONG: 2}
LOST_RANK = r"Rank \d+ of the tensor split|The tensor split on .* made no progress"
REPLAN_GRACE = 2  # seconds, within which a replacement has usually joined


class Faults:
    """Deals `args.faults` faults, one at a time, spread over `args.minutes` if that is longer."""

    def __init__(
        self, args: argparse.Namespace, nodes: Nodes, client: Client, probes: Probes, load: Load
    ) -> None:
        self.dealt: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self._args, self._nodes, self._client = args, nodes, client
        self._probes, self._load = probes, load
        self._began = time.monotonic()
        self._reader = ThreadPoolExecutor(1)
        self._absent: list[Callable[[], None]] = []  # each brings back a worker after a re-plan
        self._full_size = self._serving_nodes()

    @property
    def done(self) -> bool:
        return self.dealt.total() >= self._args.faults

    def deal_next(self, rng: random.Random) -> None:
        args = self._args
        due = self._began + 60 * args.minutes * (self.dealt.total() + 0.5) / args.faults
        if self.done or time.monotonic() < due:
            self._client.stop.wait(0.2)
            return
        present = [node for node in self._nodes.all if not node.away]
        victims = [(node, pid) for node in present for pid in node.ranks()]
        victims += [(node, node.pid) for node in present if node in self._nodes.workers]
        if not victims:
            raise Failure("--faults needs --workers or --tensor-parallel.")
        node, pid = rng.choice(victims)
        is_worker = pid == node.pid
        (kind,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        kind = LONG if kind == MARGINAL and not is_worker else kind
        owner = "a worker" if node in self._nodes.workers else "the server"
        name = f"{kind} of {owner}" if is_worker else f"{kind} of {owner}'s rank"
        landed = self._deal(rng, kind, node, pid)
        last = self.dealt.total() + landed == args.faults
        # A marginal freeze may have led to a re-plan too.
        as_expected = self._serving_nodes() == self._full_size - len(self._absent)
        if last or not as_expected or len(self._absent) == args.workers or rng.random() < 0.5:
            self._take_back()
        (self.dealt if landed else self.events)[name if landed else "faults that came late"] += 1

    def _deal(self, rng: random.Random, kind: str, node: Node, pid: int) -> bool:
        """Deal one fault and see it mended. Returns whether it landed inside the probe."""
        probe, after = rng.choice(self._probes.hot), rng.randint(1, PROBE_TOKENS // 3)
        fatal, ranks = node is self._nodes.server and kind != BRIEF, node.ranks()
        reached: Future[None] = Future()

        def reads_on(answer: Answer) -> bool:
            if len(answer.choices) == after:
                reached.set_result(None)
            return True

        def read() -> Answer:
            while not (answer := self._client.ask(ROUTE, probe.request, reads_on)).choices:
                pass  # it was refused, at the end of the last outage
            return answer

        reading = self._reader.submit(read)
        reading.add_done_callback(lambda _: reached.done() or reached.set_result(None))
        reached.result()
        time.sleep(rng.uniform(0, 0.01))  # or it would always land at one point of a step
        with ExitStack() as stack:
            if fatal:
                quiet = stack.enter_context(self._load.paused())
                self._client.allowed_error = LOST_RANK
            node.away = kind == KILL or (kind == LONG and pid != node.pid)
            os.kill(pid, signal.SIGKILL if kind == KILL else signal.SIGSTOP)
            dealt_at = time.monotonic()
            if kind in (BRIEF, MARGINAL):
                time.sleep(_length_of(kind, rng))
                os.kill(pid, signal.SIGCONT)
            elif fatal:
                self._await_exit(node, pid, ranks)
                self._nodes.until("A request outlived its server.", quiet)
                node.start()
            else:
                self._mend(rng, kind, node, pid, ranks)
            answer = reading.result()
            self._client.allowed_error = None
            self._nodes.until("The server did not recover.", self._client.is_healthy)
        self._probes.compare(probe, answer)
        if not answer.whole:
            return answer.error is not None
        seconds = (answer.timings["prompt_ms"] + answer.timings["predicted_ms"]) / 1000
        return answer.sent_at + seconds > dealt_at

    def _mend(self, rng: random.Random, kind: str, node: Node, pid: int, ranks: list[int]) -> None:
        """Bring back a worker that has been lost, at once or after a re-plan without it."""
        nodes, thaws = self._nodes, kind == LONG and pid == node.pid
        size = self._full_size - len(self._absent)
        nodes.until(
            f"The server did not notice the loss of {node.name}.",
            lambda: self._serving_nodes() != size,
        )
        if not thaws:
            self._await_exit(node, pid, ranks)

        def bring_back() -> None:
            if thaws:
                os.kill(pid, signal.SIGCONT)
                node.away = False
            else:
                node.start()

        if self._args.replan:
            node.away = True
            self._absent.append(bring_back)
            if rng.random() < 0.5:
                nodes.until(
                    "The server did not re-plan.", lambda: self._serving_nodes() == size - 1
                )
                self.events["re-plans without a worker"] += 1
            else:
                self._take_back()
            return
        time.sleep(rng.uniform(0, 0.5))
        bring_back()
        if not thaws and rng.random() < 0.2:
            time.sleep(rng.uniform(0, 1.5))
            node.kill()
            node.start()
            self.events["replacements killed as they started"] += 1

    def _await_exit(self, node: Node, pid: int, ranks: list[int]) -> None:
        """Wait for a node that was killed or has lost a rank to end, and all of its ranks."""
        self._nodes.until(f"{node.name} did not end.", lambda: node.exit_status is not None)
        if pid != node.pid and node.exit_status != 1:
            raise Failure(f"{node.name} lost a rank, and ended with status {node.exit_status}.")
        self._nodes.until(f"A rank outlived {node.name}.", lambda: not any(map(is_running, ranks)))

    def _take_back(self) -> None:
        """Bring back the absent workers. A re-plan takes them only while the server is idle."""
        while self._absent:
            self._absent.pop()()
        with self._load.paused():
            self._nodes.until(
                "The server did not take its workers back.",
                lambda: self._serving_nodes() == self._full_size,
            )

    def _serving_nodes(self) -> int:
        """The number of nodes in the placement, or 0 during an outage."""
        status = self._client.status()
        stages = status["placement"]["stages"] if status["health"] == "ok" else []
        return len({stage["node"] for stage in stages if stage["alive"]})


def _length_of(kind: str, rng: random.Random) -> float:
    if kind == BRIEF:
        return rng.uniform(0.05, 2)
    return SILENCE_SECONDS + rng.uniform(-1, 0.5) * HEARTBEAT_SECONDS
