"""finback commands as real processes, forked from one that has paid for the imports already."""

import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from threading import Event, Thread

import finback
from finback.cli.main import main
from finback.remote.handshake import COORDINATOR, WORKER, Handshake
from finback.stage.local import LocalStage
from support.waiting import PATIENCE, eventually

PRELOADED = ["finback.cli.dispatch", "finback.remote.coordinator", "finback.remote.worker"]
ANSWERS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What is 2 plus 2?": "2 plus 2 equals 4.",
    "Why is the sky blue?": "The sky is blue because air scatters blue light more than red light.",
}


def in_background(function, *arguments, **options):
    """Run a call on a daemon thread, so that one which never returns fails only its own test."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=call, daemon=True).start()
    return future


def free_port():
    """Find a free port below those that the kernel hands out, so that it stays free until used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def answer(model, question, **options):
    messages = [{"role": "user", "content": question}]
    options = {"temperature": 0, "thinking": False, "max_tokens": 64, **options}
    return finback.Reply.join(model.chat(messages, **options)).content


@contextmanager
def linked():
    """Yields the coordinator's end of a link within this process, and the worker's."""

    def open_link(connection, rank):
        return Handshake(connection, rank, b"").open_link()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as far,
        listener.accept()[0] as near,
    ):
        joining = in_background(open_link, far, WORKER)
        ends = open_link(near, COORDINATOR), joining.result(PATIENCE)
    with closing(ends[0]), closing(ends[1]):
        yield ends


class Process:
    """One finback command in a process of its own, with an optional planted fault.

    `fault` is (n, what): before its nth step the process raises a signal, sleeps or fails.

    If `what` is "hang", the step never ends, and a worker is quick to give up on it.
    With ("load", seconds), it takes that much longer to load, and reports progress meanwhile.
    With ("load", seconds, "hang"), it then gets no further.
    """

    def __init__(self, log, arguments, fault=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*PRELOADED, "finback.loading"])
        self._log = log
        log.touch()
        self._process = context.Process(target=_run, args=(log, [*map(str, arguments)], fault))
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._log.read_text()

    def says(self, pattern, times=1):
        def said():
            alive, found = self._process.is_alive(), re.findall(pattern, self.log)
            assert alive or len(found) >= times, self.log
            return found[times - 1 :]

        return eventually(said)[0]

    def signal(self, number):
        os.kill(self.pid, number)

    def status(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


class Nodes:
    """Starts the processes of one cluster, and ends them."""

    def __init__(self, folder):
        self.address = ("127.0.0.1", free_port())
        self._folder = folder
        self._processes = []

    def start(self, *arguments, fault=None):
        log = self._folder / f"node-{len(self._processes)}.log"
        self._processes.append(Process(log, arguments, fault))
        return self._processes[-1]

    def worker(self, model, layers, *flags, devices="cpu", fault=None):
        flags = ["--coordinator", *self.address, "--devices", devices, *flags]
        return self.start(
            "worker", model, *flags, *["--layers", layers] * bool(layers), fault=fault
        )

    def server(self, model, layers, *flags):
        flags = ["--listen", *self.address, "--layers", layers, "--port", 0, *flags]
        return self.start("serve", model, "--devices", "cpu,cpu", *flags)

    def loading(self, model, layers, **options):
        options = {"devices": ["cpu"], "ctx": 1024, **options}
        return in_background(finback.load, model, layers=layers, listen=self.address, **options)

    def load(self, model, layers, **options):
        return self.loading(model, layers, **options).result(PATIENCE)

    def close(self):
        for process in self._processes:
            process.kill()
            print(process.log)


def _run(log, arguments, fault):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if fault and fault[0] == "load":
        _slow_down_loading(*fault[1:])
    elif fault:
        _plant(*fault)
    sys.exit(main(arguments))


def _slow_down_loading(seconds, then=None):
    load = LocalStage.__init__

    def slow(self, *arguments, progress, **options):
        for second in range(seconds):
            progress("Dawdling", second, seconds)
            time.sleep(1)
        if then == "hang":
            print("Fault in loading.", flush=True)
            Event().wait()
        load(self, *arguments, progress=progress, **options)

    LocalStage.__init__ = slow


def _plant(due, what):
    launch, steps = LocalStage.launch, []

    def faulty(self, batch, *inputs):
        steps.append(len(batch[0].tokens))
        if len(steps) == due:
            print(f"Fault before a step of {steps[-1]}.", flush=True)
            if isinstance(what, signal.Signals):
                os.kill(os.getpid(), what)
            elif isinstance(what, Exception):
                raise what
            elif what == "hang":
                sys.modules["finback.remote.session"].ABANDONED_SECONDS = 1.0
                Event().wait()
            else:
                time.sleep(what)
        return launch(self, batch, *inputs)

    LocalStage.launch = faulty
