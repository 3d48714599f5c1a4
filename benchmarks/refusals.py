"""What it costs a real server to refuse oversized and malformed requests.

    python benchmarks/refusals.py [MODEL] [--mib N] [--only TEXT] [flags of `finback serve`]

The server's address space is capped at 4 GiB. For each request this prints the time to its answer,
the server's CPU time and peak resident memory above that at its start, and the longest that
`/health` and a running stream had to wait meanwhile. The exit status is 1 if a request misses its
limits. It needs Linux.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from process_memory import kibibytes

MIB = 2**20
CAP_BYTES = 4096 * MIB
MAX_SECONDS = 2
MAX_GROWTH = 20  # times the body's size, or times a mebibyte for a smaller body

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
HI = {"role": "user", "content": "Hi"}


def requests(size: int, ctx: int) -> Iterator[tuple[str, str, bytes]]:
    """Yield the name, route and body of each request. The large ones have about `size` bytes."""

    def filled(document: object, unit: str, count: int | None = None) -> bytes:
        """Put copies of `unit` in place of the "@" of a list, or the @ of a string."""
        text, count = json.dumps(document), count or size // len(unit.encode())
        if '["@"]' in text:
            return text.replace('"@"', (unit * count).rstrip(",")).encode()
        return text.replace("@", unit * count).encode()

    def called(arguments: object) -> object:
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [HI, {"role": "assistant", "tool_calls": [call]}, HI]}

    def strict(schema: object) -> bytes:
        function = {"name": "f", "parameters": schema, "strict": True}
        tools = [{"type": "function", "function": function}]
        return json.dumps({"messages": [HI], "tools": tools}).encode()

    # The small ones go first, since memory that a large one has freed may stay resident.
    shared = {"$defs": {"a": {"enum": [0] * 1000}}}
    links = {f"p{n}": {"items": {"$ref": "#/$defs/a"}, "maxItems": n} for n in range(200)}
    yield "a tool's $refs", CHAT, strict({**shared, "properties": links})
    pattern = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    yield "endless pattern", CHAT, strict({"properties": {"a": pattern}})
    message = {"messages": [{**HI, "content": "@"}]}
    alphabet = bytes(ord("a") + byte % 26 for byte in range(256))
    letters = random.Random(0).randbytes(max(12 * ctx, 7 * MIB // 2)).translate(alphabet).decode()
    yield "random letters", CHAT, filled(message, letters, 1)
    yield "random letters", "/tokenize", filled({"prompt": "@"}, letters, 1)
    yield "a message a token", MESSAGES, filled({"messages": ["@"]}, json.dumps(HI) + ",", ctx)
    empty = json.dumps({**HI, "content": ""}) + ","
    pair = empty + json.dumps({"role": "assistant", "content": ""}) + ","
    yield "empty messages", MESSAGES, filled({"messages": ["@"]}, empty, 2 * ctx + 60_000)
    yield "empty turns", MESSAGES, filled({"messages": ["@"]}, pair, ctx + 30_000)
    parts = {"messages": [{**HI, "content": ["@"]}]}
    yield "empty parts", MESSAGES, filled(parts, '{"type":"text","text":""},', 2 * ctx + 60_000)
    tools = [{"type": "function", "name": f"f{n}"} for n in range(2 * ctx + 60_000)]
    yield "many tools", RESPONSES, json.dumps({"input": "a", "tools": tools}).encode()

    yield "spaces", CHAT, filled(message, " ", min(size, 128 * ctx))
    for route in (CHAT, MESSAGES, COUNT, "/tokenize"):
        yield "one message", route, filled(message, "some words ")
    yield "one message", RESPONSES, filled({"input": "@"}, "some words ")
    yield "one letter", TEXT, filled({"prompt": "@"}, "a")
    yield "spaces, an emoji", CHAT, filled({"messages": [{**HI, "content": "😀@"}]}, " ")
    yield "lone surrogates", CHAT, filled(message, r"\ud83d")
    ids = "".join(f'"{token}",' for token in range(size // 10))
    yield "ids as strings", TEXT, filled({"prompt": ["@"]}, ids, 1)
    yield "ids as strings", "/detokenize", filled({"tokens": ["@"]}, ids, 1)
    yield "ids", TEXT, filled({"prompt": ["@"]}, "300,")
    yield "ids", "/detokenize", filled({"tokens": ["@"]}, "1,")
    yield "numbers as messages", MESSAGES, filled({"messages": ["@"]}, "1,")
    yield "empty arrays", RESPONSES, filled({"input": ["@"]}, "[],")
    yield "tiny messages", MESSAGES, filled({"messages": ["@"]}, json.dumps(HI) + ",")
    yield "long argument", CHAT, filled(called('{"a": [@1]}'), "1,")
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": ["@"]}}
    turns = [HI, {"role": "assistant", "content": [use]}, HI]
    yield "long argument", MESSAGES, filled({"messages": turns}, "1,")
    result = {"type": "tool_result", "tool_use_id": "1", "content": ["@"]}
    yield "long result", MESSAGES, filled({"messages": [{**HI, "content": [result]}]}, "1.5,")
    tool = {"name": "f", "input_schema": {"enum": ["@"]}}
    yield "long schema", MESSAGES, filled({"messages": [HI], "tools": [tool]}, "1,")


@contextmanager
def capped_server(model: str, flags: list[str]) -> Iterator[tuple[str, int]]:
    """Yield the URL and the process id of a server."""
    command = [sys.executable, "-m", "finback", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        drain = threading.Thread(target=process.stderr.read)
        try:
            resource.prlimit(process.pid, resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
            log = ""
            while not (found := re.search(r"Serving .* at (http://\S+)", log)):
                line = process.stderr.readline()
                if not line:
                    sys.exit(f"The server did not start:\n{log}")
                log += line
            drain.start()
            yield found[1], process.pid
        finally:
            process.kill()
            if drain.is_alive():
                drain.join()


class Bystander:
    """A client that goes on in a thread, and notes the longest wait between its signs of life."""

    def __init__(self, signs_of_life: Callable[[], Iterator[object]]) -> None:
        self._signs_of_life = signs_of_life
        self._stopping = False
        self._longest = 0.0
        self._last = time.perf_counter()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping:
            for _ in self._signs_of_life():
                now = time.perf_counter()
                self._longest, self._last = max(self._longest, now - self._last), now
                if self._stopping:
                    break

    def longest_wait(self) -> float:
        """Return the longest wait since the last call."""
        longest, self._longest = self._longest, 0.0
        return max(longest, time.perf_counter() - self._last)

    def close(self) -> None:
        self._stopping = True
        self._thread.join()


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cancelling_seconds(client: httpx.Client, count: int) -> float:
    """Queue `count` requests of 256 choices, leave, and time the server's return to its load."""
    request = {"prompt": "a", "n": 256, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        for _ in range(count):
            streams.enter_context(client.stream("POST", TEXT, json=request)).raise_for_status()
        started = time.perf_counter()
    while True:
        status = client.get("/status").json()
        if status["open_requests"] <= 1 and status["engine"]["waiting"] <= 1:
            return time.perf_counter() - started
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--mib", type=float, default=30, help="the size of the large bodies")
    parser.add_argument("--only", default="", help="run the requests whose names have this text")
    args, flags = parser.parse_known_args()
    missed = 0
    with (
        capped_server(args.model, flags) as (url, pid),
        httpx.Client(base_url=url, timeout=15, trust_env=False) as client,
        ExitStack() as bystanders,
    ):

        def health_checks() -> Iterator[object]:
            time.sleep(0.02)
            yield client.get("/health").raise_for_status()

        def tokens() -> Iterator[object]:
            request = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}
            with client.stream("POST", TEXT, json=request) as response:
                yield from response.raise_for_status().iter_lines()

        client.post(TEXT, json={"prompt": "a"}).raise_for_status()  # to warm up
        ctx, resident = client.get("/status").json()["ctx"], kibibytes(pid)["VmRSS"]
        print(f"--ctx {ctx}")
        health, stream = Bystander(health_checks), Bystander(tokens)
        bystanders.callback(health.close)
        bystanders.callback(stream.close)
        print(f"{'':47}   MiB status     s  CPU s  x size  health s  stream s")
        for name, route, body in requests(int(args.mib * MIB), ctx):
            if args.only not in name:
                continue
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
            cpu, started = cpu_seconds(pid), time.perf_counter()
            health.longest_wait()
            stream.longest_wait()
            status = client.post(route, content=body).status_code
            seconds, cpu = time.perf_counter() - started, cpu_seconds(pid) - cpu
            growth = 1024 * (kibibytes(pid)["VmHWM"] - resident) / max(len(body), MIB)
            holds = status == 400 and seconds <= MAX_SECONDS and growth <= MAX_GROWTH
            if not holds:
                missed += 1
            print(
                f"{name:21}{route:26}{len(body) / MIB:6.1f}{status:7}{seconds:6.2f}{cpu:7.2f}"
                f"{growth:8.1f}{health.longest_wait():10.2f}{stream.longest_wait():10.2f}"
                f"{'' if holds else '  MISSED'}",
                flush=True,
            )
        if args.only in "cancelling":
            seconds = cancelling_seconds(client, 16)
            print(f"cancelling {16 * 256} queued choices: {seconds:.2f} s")
            if seconds > MAX_SECONDS:
                missed += 1
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
