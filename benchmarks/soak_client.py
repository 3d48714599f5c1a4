"""Sends the soak's requests, and checks what is true of every answer."""

import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

Table = dict[str, float]  # the likeliest tokens at one position, with their log-probabilities


class Failure(Exception):
    """The server did something that it never should."""


@dataclass
class Answer:
    """As much of an answer as was read. Only a whole one has `timings`."""

    sent_at: float
    choices: list[dict] = field(default_factory=list)  # one for each chunk
    timings: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def whole(self) -> bool:
        return bool(self.timings)

    @property
    def tokens(self) -> list[str]:
        return [token for choice in self.choices for token in choice["logprobs"]["tokens"]]

    @property
    def tables(self) -> list[Table]:
        return [table for choice in self.choices for table in choice["logprobs"]["top_logprobs"]]

    @property
    def content(self) -> str:
        parts = (choice.get("delta", choice.get("message")) for choice in self.choices)
        return "".join(part.get("content") or "" for part in parts)


class Client:
    """One server's client, for many threads. `counts` has what became of their requests."""

    def __init__(self, url: str, patience: float) -> None:
        # By default it would reuse a connection just as the server closes that for being idle.
        limits = httpx.Limits(keepalive_expiry=2)
        self.http = httpx.Client(base_url=url, timeout=patience, limits=limits, trust_env=False)
        self.stop = threading.Event()  # streams are dropped once it is set
        self.outages = False  # whether a request may be refused
        self.allowed_error: str | None = None  # a pattern for those that may end a request
        self.counts: Counter[str] = Counter()
        self.slowest = 0.0
        self._patience = patience
        self._lock = threading.Lock()
        self._sent_at: dict[int, float] = {}  # of each thread's open request

    def status(self) -> dict:
        return self.http.get("/status").raise_for_status().json()

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:  # it is not listening yet
            return False

    def count(self, name: str, number: int = 1) -> None:
        with self._lock:
            self.counts[name] += number

    def check(self) -> None:
        waits = (time.monotonic() - sent for sent in self._sent_at.copy().values())
        if max(waits, default=0) > self._patience:
            raise Failure(f"A request has been open for {self._patience:g} s.")

    def send(self, route: str, request: dict, rng: random.Random) -> Answer:
        """Send a request, most often as a stream, of which one in four is dropped part-read."""
        if rng.random() < 0.3:
            return self.ask(route, request)
        wanted = rng.randint(1, 8) if rng.random() < 0.25 else None
        return self.ask(route, request, lambda answer: len(answer.choices) != wanted)

    def ask(
        self, route: str, request: dict, reads_on: Callable[[Answer], bool] | None = None
    ) -> Answer:
        """Send a request. With `reads_on`, which is asked after each chunk, it is streamed."""
        answer = Answer(time.monotonic())
        self._sent_at[threading.get_ident()] = answer.sent_at
        try:
            body = request | {"stream": bool(reads_on)}
            with self.http.stream("POST", route, json=body) as response:
                if response.status_code == 503 and self.outages:
                    self.count("refused in an outage")
                    self.stop.wait(1)
                elif not response.is_success:
                    self._take_error(answer, f"{response.status_code}: {response.read().decode()}")
                elif reads_on:
                    self._read_stream(answer, response, reads_on)
                else:
                    document = json.loads(response.read())
                    answer.choices, answer.timings = document["choices"], document["timings"]
            return answer
        finally:
            del self._sent_at[threading.get_ident()]
            self.slowest = max(self.slowest, time.monotonic() - answer.sent_at)

    def _read_stream(
        self, answer: Answer, response: httpx.Response, reads_on: Callable[[Answer], bool]
    ) -> None:
        for line in response.iter_lines():
            if line == "data: [DONE]" and answer.whole:
                return None
            if line.startswith('data: {"error"'):
                return self._take_error(answer, line)
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                answer.choices += chunk["choices"]
                answer.timings = chunk.get("timings", {})
                if not answer.whole and (self.stop.is_set() or not reads_on(answer)):
                    return self.count("dropped")
        raise Failure("A stream broke off with no error.")

    def _take_error(self, answer: Answer, error: str) -> None:
        if not (self.allowed_error and re.search(self.allowed_error, error)):
            raise Failure(f"A request failed with {error}")
        answer.error = error
        self.count("ended by the promised error")
