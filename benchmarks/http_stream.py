"""One stream's decode rate through HTTP, to compare with `finback bench --depth 8192`.

    python benchmarks/http_stream.py MODEL [--depth N] [--runs N] [flags of `finback serve`]

As in `finback bench`, the prompt is random tokens, and the clock runs for 128 tokens from the
first. Here it is the client's clock.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

DECODE_TOKENS = 128


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[str]:
    """Yields the URL. The server's log, with its own timing of each request, goes to stderr."""
    command = [sys.executable, "-m", "finback", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        relay = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("Serving "):
                    break
            else:
                sys.exit("The server did not start.")
            relay.start()
            yield line.split()[-1]
        finally:
            process.terminate()
            if relay.is_alive():
                relay.join()


def decode_rate(client: httpx.Client, prompt: list[int], tokens: int) -> float:
    request = {"prompt": prompt, "max_tokens": 1 + tokens, "ignore_eos": True, "seed": 0}
    arrivals = []
    with client.stream("POST", "/v1/completions", json={**request, "stream": True}) as response:
        if not response.is_success:
            sys.exit(f"The request was refused: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    sys.exit(f"The request failed: {chunk['error']}")
                if chunk["choices"][0]["finish_reason"] is None:  # each such chunk is one token
                    arrivals.append(time.perf_counter())
    if len(arrivals) != 1 + tokens:
        sys.exit(f"Only {len(arrivals)} of {1 + tokens} tokens came. Raise --ctx.")
    return tokens / (arrivals[-1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--runs", type=int, default=3)
    args, flags = parser.parse_known_args()
    rng, rates = random.Random(0), []
    with (
        server(args.model, flags) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        ids = range(client.get("/status").json()["vocab"])
        decode_rate(client, rng.choices(ids, k=min(args.depth, 512)), tokens=4)  # to warm up
        for _ in range(args.runs):
            rates.append(decode_rate(client, rng.choices(ids, k=args.depth), DECODE_TOKENS))
    each = ", ".join(f"{rate:.1f}" for rate in rates)
    print(f"depth {args.depth}: {statistics.median(rates):.1f} decode tokens/s (median of {each})")


if __name__ == "__main__":
    main()
