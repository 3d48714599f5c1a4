"""The server while its model loads, and when it is short of descriptors or of a log's reader."""

import asyncio
import fcntl
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from finback.cli.log_queue import MAX_QUEUED_BYTES
from finback.server.http.listening import listen, url_of
from finback.server.keys import Keys
from finback.server.run import Server
from finback.server.settings import Settings
from support.scripted import scripted_model
from support.serving import Clients, serve_command
from support.vocabularies import small_vocabulary
from support.waiting import PATIENCE, eventually


@contextmanager
def unloaded(**settings):
    """Yields a server in this process that has no model yet, and a client."""
    server = Server(Settings(**settings), on_loopback=True)
    with listen("127.0.0.1", 0) as listener, closing(Clients(url_of(listener))) as clients:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield server, clients.http
        finally:
            server.should_exit = True
            thread.join()


def keys(document):
    return {
        key: keys(value) if isinstance(value, dict) else None for key, value in document.items()
    }


def test_each_route_during_the_load_and_after_it():
    with unloaded(load_wait_s=0.05) as (server, http):
        server.app.startup.report("Loading weights", 1, 4)
        cause = "The model is loading. Loading weights: 25%."
        health, chat, message = (
            http.get("/health"),
            http.post("/v1/chat/completions", json={}),
            http.post("/v1/messages", json={}),
        )
        for refused in (health, chat, message, http.get("/v1/models")):
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
            assert refused.json()["error"]["message"] == cause
        assert chat.json()["error"]["type"] == "server_error"
        assert message.json()["error"]["type"] == "overloaded_error"
        assert http.get("/").status_code == http.get("/static/main.js").status_code == 200
        early = http.get("/status").json()
        assert (early["health"], early["cause"]) == ("loading", cause)
        assert early["loading"] == {"task": "Loading weights", "done": 1, "total": 4}

        server.open(scripted_model(small_vocabulary())[0])
        assert http.get("/health").status_code == 200
        assert keys(http.get("/status").json()) == keys(early | {"loading": None})


def test_the_key_guards_the_load_too():
    with unloaded(keys=Keys(["sesame"])) as (server, http):
        server.app.startup.report("Loading weights on box-7", 1, 4)
        health = http.get("/health")
        assert health.status_code == 503
        assert "loading" in health.text
        assert "box-7" not in health.text
        assert http.get("/status").status_code == http.post("/tokenize").status_code == 401
        assert "box-7" in http.get("/status", headers={"x-api-key": "sesame"}).text


def test_no_more_requests_wait_for_the_load_than_the_queue_holds():
    with unloaded(max_queue=0, load_wait_s=10 * PATIENCE) as (_, http):
        assert http.get("/v1/models").status_code == 503


@contextmanager
def running(command):
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[1],
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        # A shell's background job, such as a test run, would hand on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def stepped(*flags):
    return running([sys.executable, "-m", "support.stepped_server", *flags])


def address_of(url):
    return "127.0.0.1", urlsplit(url).port


@contextmanager
def mid_load():
    """Yields a process that is held in its load, a client, and a request that waits for it."""
    with stepped("--stepped-load") as process:
        url = process.stdout.readline().strip()
        assert process.stdout.readline() == "loading\n"
        with closing(Clients(url)) as clients, socket.create_connection(address_of(url)) as early:
            early.settimeout(PATIENCE)
            early.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert "25%" in clients.http.get("/health").text
            yield process, clients.http, early


def test_a_request_sent_as_soon_as_the_port_opens_is_answered():
    with mid_load() as (process, http, early):
        print("go on", file=process.stdin, flush=True)
        assert early.recv(12) == b"HTTP/1.1 200"
        assert http.get("/health").status_code == 200


def test_a_failed_load_ends_the_process_with_its_cause():
    with mid_load() as (process, _, early):
        _, log = process.communicate("fail\n", PATIENCE)
        assert early.recv(12) == b"HTTP/1.1 503"
    assert (process.returncode, log) == (1, "finback: The weights are damaged.\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_during_the_load_ends_the_process_quietly(number, status):
    with mid_load() as (process, _, _):
        process.send_signal(number)
        assert (process.wait(PATIENCE), process.stderr.read().strip()) == (status, "")


def test_health_says_that_a_worker_is_awaited():
    with listen("127.0.0.1", 0) as one, listen("127.0.0.1", 0) as other:
        url, port, for_workers = url_of(one), one.getsockname()[1], other.getsockname()[1]
    flags = f"--port {port} --listen 127.0.0.1 {for_workers} --layers 0:2 --devices cpu"
    with (
        running(serve_command("demo", *flags.split())) as process,
        closing(Clients(url)) as clients,
    ):
        assert any(line.startswith("Listening for workers") for line in process.stderr)
        health = clients.http.get("/health")
        assert (health.status_code, "Waiting for workers" in health.text) == (503, True)
        assert clients.http.get("/").status_code == 200
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        assert "Traceback" not in process.stderr.read()


def serving(process):
    return next(line for line in process.stderr if line.startswith("Serving")).split()[-1]


def test_silent_connections_cannot_use_up_the_descriptors():
    with stepped("--few-files") as process, ExitStack() as stack:
        url = serving(process)
        process.send_signal(signal.SIGSTOP)  # so that all of them arrive at once
        for _ in range(400):
            stack.enter_context(socket.create_connection(address_of(url), PATIENCE))
        process.send_signal(signal.SIGCONT)
        assert "finback_connections 64.0" in httpx.get(f"{url}/metrics", trust_env=False).text
        process.terminate()
        _, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    assert "Too many open files" not in log


def test_the_backlog_stays_long_while_asyncio_takes_the_socket():
    async def connect_before_any_is_accepted(listener):
        async with await asyncio.start_server(print, sock=listener, backlog=1):
            with ExitStack() as stack:
                for _ in range(50):
                    stack.enter_context(socket.create_connection(listener.getsockname(), PATIENCE))

    with listen("127.0.0.1", 0) as listener:
        asyncio.run(connect_before_any_is_accepted(listener))


def fill_the_log(process, url):
    """Make requests that each log a line, until neither the pipe nor the queue can hold them."""
    with suppress(AttributeError):  # only Linux has it
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    count = (MAX_QUEUED_BYTES + 2**17) // 240  # each line has 80 characters that take three
    with closing(Clients(url)) as clients:
        for _ in range(count):
            assert clients.http.get("/" + "%20" * 80).status_code == 404
        with socket.create_connection(address_of(url), PATIENCE) as client:
            client.sendall(b"nonsense\r\n\r\n")  # uvicorn logs this itself
            assert client.recv(12) == b"HTTP/1.1 400"
    return count + 1


def test_an_unread_stderr_costs_lines_which_are_counted():
    with stepped() as process:
        logged = fill_the_log(process, serving(process))
        for kept, line in enumerate(process.stderr):
            if dropped := re.fullmatch(r"Dropped (\d+) log lines, .*\n", line):
                assert kept + int(dropped[1]) == logged
                break
            assert re.fullmatch(
                r"\S+Z GET /(%20)+ 404 in \S+ s request_id=\S+ reason=no_route\n", line
            )
        assert dropped


@pytest.mark.long
def test_an_unread_stderr_holds_up_neither_a_failed_step_nor_the_exit():
    with stepped() as process, ThreadPoolExecutor(1) as pool:
        url = serving(process)
        fill_the_log(process, url)
        with closing(Clients(url)) as clients:
            events = pool.submit(clients.events, "/v1/completions", {"prompt": "Hi"})
            assert process.stdout.readline() == "held\n"
            print("fail", file=process.stdin, flush=True)
            assert "the device fell off" in events.result()[-1]["error"]["message"]
        assert eventually(process.poll) == 1


def test_a_full_stderr_holds_up_no_worker():
    script = """
import os, sys
os.set_blocking(2, False)
try:
    while True:
        os.write(2, b"x")
except BlockingIOError:
    os.set_blocking(2, True)
from finback.cli.main import main
sys.exit(main(["worker", "absent.gguf", "--ctx", "512"]))
"""
    with running([sys.executable, "-c", script]) as process:
        assert process.wait(PATIENCE) == 1
