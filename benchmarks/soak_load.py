"""What the soak's clients send. Each picks among these at random:

- Conversations of several turns. With `demo`, each reply must be the known one.
- The probes of `soak_probes.py`, some under a salt. A new salt must find nothing in the cache.
- Fresh prompts, some after a shared prefix, which push the others out of the caches.

An agent instead works through episodes that share one long system prompt. Each turn adds a tool
call and its result to the history.
"""

import argparse
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from soak_client import Client, Failure
from soak_probes import ROUTE, SCORED_TOKENS, Probes

CHAT = "/v1/chat/completions"
FILLER = "The boats came back to the shore before dark, and the people went home to eat. "
KNOWN = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Tell me the capital of Kenya.": "The capital of Kenya is Nairobi.",
    "What is 2 plus 2?": "2 plus 2 equals 4.",
    "What's 7 plus 12?": "7 plus 12 equals 19.",
    "Why is the sky blue?": "The sky is blue because air scatters blue light more than red light.",
}
RECALLS = {
    f"Remember the word {word}. {FILLER * 16}What was the word?": f"The word was {word}."
    for word in ("lantern", "otter")
}
RECALL_TOKENS = 400  # about the length of those
SHARED_SALT = "one for all"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PATH}}]
LEAST_RESULT, REPLY_TOKENS = 50, (16, 200)
WAVE_SECONDS = 5  # between changes in the number of busy clients


def context_for(args: argparse.Namespace) -> int:
    """The tokens of the longest fresh prompt, conversation or agent's episode, with its reply."""
    return max(args.longest * 3 // 2 + 64, 2304, 3 * args.history if args.agents else 0)


class Load:
    """The clients' threads. The first thing to go wrong in one is raised by `check`."""

    def __init__(self, args: argparse.Namespace, client: Client, probes: Probes) -> None:
        self._args, self._client, self._probes = args, client, probes
        self._ids = range(8, client.status()["vocab"])
        counted = client.http.post("/tokenize", json={"prompt": FILLER}).json()["count"]
        self._tokens_a_word = counted / len(FILLER.split())
        self._system = self._prose(random.Random(args.seed), args.history)
        self._busy = 0  # how many of the clients send requests
        self._changed = threading.Condition()  # guards the next two
        self._paused = False
        self._sending = 0
        self._threads: list[threading.Thread] = []
        self._failures: list[str] = []

    @property
    def ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        """Take the probes, and then start the clients and the agents."""
        args, rng = self._args, random.Random(self._args.seed)
        self._probes.take(
            args.probes, lambda: self._text(rng), rng.choices(self._ids, k=SCORED_TOKENS)
        )
        self.repeat("waves", self._change_wave)
        for number in range(args.clients):
            self.repeat(f"client {number}", partial(self._act, number))
        for number in range(args.agents):
            self.repeat(f"agent {number}", self._work_as_agent)

    def repeat(self, name: str, work: Callable[[random.Random], None]) -> None:
        """Do `work` again and again on a thread of its own, until the soak stops."""
        rng = random.Random(f"{self._args.seed} {name}")

        def run() -> None:
            try:
                while not self._client.stop.is_set():
                    work(rng)
            except Exception as error:
                self._failures.append(str(error) if isinstance(error, Failure) else repr(error))

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()

    def check(self) -> None:
        if self._failures:
            raise Failure(self._failures[0])
        self._client.check()

    @contextmanager
    def paused(self) -> Iterator[Callable[[], bool]]:
        """Start no request within the block. What it yields tells whether all have ended."""
        with self._changed:
            self._paused = True
        try:
            yield lambda: not self._sending
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def _send(self, route: str, request: dict, rng: random.Random, *, to_the_end: bool = False):
        with self._changed:
            self._changed.wait_for(lambda: not self._paused)
            self._sending += 1
        try:
            if to_the_end:
                return self._client.ask(route, request, lambda _: True)
            return self._client.send(route, request, rng)
        finally:
            with self._changed:
                self._sending -= 1

    def _change_wave(self, rng: random.Random) -> None:
        """Drafts are verified only when few streams run, and requests queue when many do."""
        self._busy = rng.choice([1, 2, 3, self._args.clients, self._args.clients])
        self._client.stop.wait(WAVE_SECONDS)

    def _act(self, number: int, rng: random.Random) -> None:
        """Do everything in a random order, so that even a short run leaves nothing out."""
        probes = [partial(self._probe, salt) for salt in (None, SHARED_SALT, f"{rng.random()}")]
        actions, stop = [*probes, *[self._converse, self._fresh] * 3], self._client.stop
        for action in rng.sample(actions, len(actions)):
            while number >= self._busy and not stop.is_set():
                stop.wait(0.2)
            if stop.wait(rng.uniform(0, 2 * self._args.rest)):
                return
            action(rng)

    def _converse(self, rng: random.Random) -> None:
        turns = rng.sample(list(KNOWN.items()), rng.randint(1, 3))
        if rng.random() < 0.6 and self._args.longest >= RECALL_TOKENS:
            turns.insert(0, rng.choice(list(RECALLS.items())))
        messages, effort = [], rng.choice(["none", "high"])
        known = self._args.model == "demo"
        for question, expected in turns:
            messages.append({"role": "user", "content": question})
            request = {"messages": messages, "reasoning_effort": effort, "temperature": 0}
            answer = self._send(CHAT, request | {"max_tokens": 64 if known else 24}, rng)
            reply = answer.content
            if known and reply != (expected if answer.whole else expected[: len(reply)]):
                raise Failure(f"The last turn of {messages} got {reply!r}.")
            self._client.count("turns", answer.whole)
            if not answer.whole or self._client.stop.is_set():
                return
            messages.append({"role": "assistant", "content": reply})

    def _probe(self, salt: str | None, rng: random.Random) -> None:
        probe = self._probes.pick(rng)
        answer = self._send(ROUTE, probe.request | ({"cache_salt": salt} if salt else {}), rng)
        self._probes.compare(probe, answer)
        if not (salt and answer.whole):
            return
        cached = answer.timings["cache_n"]
        if salt == SHARED_SALT:
            self._client.count("tokens cached under a salt", cached)
        elif cached:
            raise Failure(f"A request with a new salt found {cached} tokens in the cache.")
        else:
            self._client.count("new salts")

    def _fresh(self, rng: random.Random) -> None:
        shared = self._probes.pick(rng).request["prompt"][:-1] if rng.random() < 0.5 else []
        prompt = shared[: rng.randint(0, len(shared))] + self._text(rng)[: self._args.longest // 2]
        request = {"prompt": prompt, "max_tokens": rng.randint(1, 64), "ignore_eos": True}
        request |= {"temperature": rng.choice([0, 1]), "seed": rng.getrandbits(32), "logprobs": 0}
        request |= {"presence_penalty": rng.choice([0, 0, 1])}  # which a step ahead must wait for
        answer = self._send(ROUTE, request, rng)
        self._client.count("fresh prompts", answer.whole)
        if answer.whole and len(answer.tokens) != request["max_tokens"]:
            raise Failure(f"A request for {request['max_tokens']} tokens got {len(answer.tokens)}.")

    def _work_as_agent(self, rng: random.Random) -> None:
        """Go through one episode, which ends at twice the length of the system prompt."""
        history, length = self._args.history, 0
        messages = [{"role": "system", "content": self._system}]
        messages.append({"role": "user", "content": self._prose(rng, LEAST_RESULT)})
        while length < 2 * history and not self._client.stop.is_set():
            request = {"messages": messages, "tools": TOOLS, "reasoning_effort": "none"}
            request |= {"max_tokens": _log_uniform(rng, *REPLY_TOKENS), "ignore_eos": True}
            request |= {"top_p": 0.95, "seed": rng.getrandbits(32)}
            answer = self._send(CHAT, request, rng, to_the_end=True)
            if not answer.whole:
                continue
            length = answer.timings["cache_n"] + answer.timings["prompt_n"]
            self._client.count("agents' turns")
            self._client.count("agents' prompt tokens", length)
            self._client.count("agents' cached tokens", answer.timings["cache_n"])
            call = {"id": f"call_{len(messages)}", "type": "function"}
            call["function"] = {"name": "read", "arguments": f'{{"path": "{len(messages)}.txt"}}'}
            result = self._prose(rng, _log_uniform(rng, LEAST_RESULT, history // 4))
            messages.append({"role": "assistant", "content": answer.content, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    def _text(self, rng: random.Random) -> list[int]:
        length = rng.randint(1, self._args.longest)
        phrase = rng.choices(self._ids, k=rng.choice([min(length, 40), length]))
        return (phrase * (length // len(phrase) + 1))[:length]

    def _prose(self, rng: random.Random, tokens: int) -> str:
        return " ".join(rng.choices(FILLER.split(), k=round(tokens / self._tokens_a_word)))


def _log_uniform(rng: random.Random, least: int, most: int) -> int:
    """Pick a length. Most of what agents read and write is short."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))
