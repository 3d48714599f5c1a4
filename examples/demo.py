"""Starts `finback serve demo`, asks it three questions over HTTP and prints the answers.

The client half needs only the standard library, and works against any finback server.
"""

import json
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

QUESTIONS = ("What is the capital of France?", "What is 2 plus 2?", "Why is the sky blue?")


def ask(url: str, question: str) -> str:
    body = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 256,
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        data=json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the server is local
    try:
        with direct.open(request, timeout=600) as response:
            return str(json.load(response)["choices"][0]["message"]["content"])
    except urllib.error.HTTPError as error:
        sys.exit(f"The server answered {error.code}: {error.read().decode()}")


@contextmanager
def demo_server() -> Iterator[str]:
    """Run the server on a free loopback port, and yield the URL that it logs."""
    command = [sys.executable, "-m", "finback", "serve", "demo", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        rest_of_log = threading.Thread(target=sys.stderr.writelines, args=[server.stderr])
        try:
            url = wait_for_url(server.stderr)
            rest_of_log.start()
            yield url
        finally:
            server.terminate()
            if rest_of_log.is_alive():
                rest_of_log.join()


def wait_for_url(log: Iterable[str]) -> str:
    for line in log:
        sys.stderr.write(line)
        if found := re.match(r"Serving .* at (http://\S+)", line):
            return found[1]
    sys.exit("The server did not start.")


def main() -> None:
    with demo_server() as url:
        for question in QUESTIONS:
            print(f"\n> {question}", flush=True)
            print(ask(url, question), flush=True)


if __name__ == "__main__":
    main()
