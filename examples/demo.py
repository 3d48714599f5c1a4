"""Starts `finback serve demo`, asks it three questions over HTTP and prints the answers.

Then it does the same with the model split between a coordinator and a worker.
The client half needs only the standard library, and works against any finback server.
"""

import json
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

QUESTIONS = ("What is the capital of France?", "What is 2 plus 2?", "Why is the sky blue?")
COORDINATOR = ("--layers", "0:2", "--listen", "127.0.0.1", "0")
WORKER = ("worker", "demo", "--layers", "3:output")
SERVING = r"Serving .* at (http://\S+)"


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
def finback(*arguments: str) -> Iterator[Callable[[str], str]]:
    """Run a command, and yield a function that waits for a pattern in its log."""
    command = [sys.executable, "-m", "finback", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines: SimpleQueue[str] = SimpleQueue()

        def relay_log() -> None:
            for line in process.stderr or ():
                sys.stderr.write(line)
                lines.put(line)
            lines.put("")

        def wait_for(pattern: str) -> str:
            for line in iter(lines.get, ""):
                if found := re.match(pattern, line):
                    return found[1]
            sys.exit(f"finback {arguments[0]} did not start.")

        relay = threading.Thread(target=relay_log)
        relay.start()
        try:
            yield wait_for
        finally:
            process.terminate()
            relay.join()


def show_answers(url: str) -> None:
    for question in QUESTIONS:
        print(f"\n> {question}", flush=True)
        print(ask(url, question), flush=True)


def main() -> None:
    serve = ["serve", "demo", "--port", "0"]  # 0 takes any free port, which is then logged
    with finback(*serve) as server:
        show_answers(server(SERVING))

    print("\nNow the same model in two processes: a coordinator and a worker.\n", flush=True)
    with ExitStack() as worker, finback(*serve, *COORDINATOR) as coordinator:
        address = coordinator(r"Listening for workers at (\S+ \d+)").split()
        worker.enter_context(finback(*WORKER, "--coordinator", *address))("(Running) layers")
        show_answers(coordinator(SERVING))


if __name__ == "__main__":
    main()
