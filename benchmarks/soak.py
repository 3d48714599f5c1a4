"""Keep a real server under mixed load and faults, and check its answers, progress and memory.

    python benchmarks/soak.py demo --minutes 30 --workers 2 --faults 40
    python benchmarks/soak.py MODEL --minutes 0 --faults 100 --devices cpu,cpu --tensor-parallel 2
    python benchmarks/soak.py MODEL --minutes 5 --gpu-vram 24 --host-ram 28 --draft FILE --agents 3

It needs Linux. Other flags go to `finback serve`, and those that a worker shares go to workers too.
The run lasts until both its minutes and its faults are done. With cold experts, `--host-ram` must
be too little for them. In a container, a GPU that `--gpu-vram` limits must run nothing else.

| File | Has |
|---|---|
| `soak_load.py`, `soak_probes.py`, `soak_client.py` | The requests, and their answers' checks |
| `soak_nodes.py`, `soak_faults.py` | The processes, and what is done to them |
| `soak_memory.py`, `soak_heap.py` | The checks for growth, and against the budgets |
| `soak_evidence.py` | The check that each feature was exercised |
"""

import argparse
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
from soak_client import Client, Failure
from soak_evidence import Evidence
from soak_faults import REPLAN_GRACE, Faults
from soak_load import Load, context_for
from soak_memory import Memory
from soak_nodes import Nodes, free_port, preload
from soak_probes import Probes

SHARED_FLAGS = ("--devices", "--backend", "--gpu-vram", "--host-ram", "--draft")
STREAMS = 6  # so that requests queue, and the pool is too small for all the probes
LOOK_SECONDS = 2
DISK_A_RAM = 4  # the prefix cache's size on disk, against that in RAM


def commands_for(args: argparse.Namespace, folder: Path, port: int) -> dict[str, list[str]]:
    given = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in SHARED_FLAGS}
    shared = [args.model, *(f"{flag}={value}" for flag, value in given.items() if value)]
    serve = ["serve", *shared, f"--port={port}", f"--ctx={context_for(args)}"]
    serve += [f"--max-streams={STREAMS}", f"--kv-ram={args.cache_mib / 1024}"]
    serve += [f"--kv-disk-dir={folder / 'cache'}"]
    serve += [f"--kv-disk-space-mb={DISK_A_RAM * args.cache_mib}"]
    serve += ["--chunk=64"] * args.same_bits + ["--replan"] * args.replan
    address = ["127.0.0.1", str(free_port())]
    if args.workers:
        serve += ["--listen", *address, f"--workers={args.workers}"]
        serve += [f"--worker-grace={REPLAN_GRACE if args.replan else args.patience}"]
    worker = ["worker", *shared, "--coordinator", *address, *args.worker_flags]
    return {"server": serve + args.flags} | {f"worker{n}": worker for n in range(args.workers)}


class Soak:
    """One run, from a server that is starting to one that has been asked to stop."""

    def __init__(self, args: argparse.Namespace, nodes: Nodes, port: int, folder: Path) -> None:
        self._args, self._nodes = args, nodes
        self._client = client = Client(f"http://127.0.0.1:{port}", args.patience)
        started = time.monotonic()
        nodes.until("The server did not start.", client.is_healthy)
        self._began = time.monotonic()
        print(f"The server started in {self._began - started:.0f} s.", flush=True)
        self._probes = Probes(client, args.same_bits)
        self._load = Load(args, client, self._probes)
        self._faults = Faults(args, nodes, client, self._probes, self._load)
        self._memory = Memory(args, nodes, folder / "gauges.jsonl")
        self._evidence = Evidence(args)
        self._look()

    def run(self) -> None:
        args, client, load = self._args, self._client, self._load
        load.start()
        if args.faults:
            client.outages = True
            load.repeat("faults", self._faults.deal_next)
        try:
            while time.monotonic() - self._began < 60 * args.minutes or not self._faults.done:
                self._nodes.check()
                load.check()
                self._look()
                time.sleep(LOOK_SECONDS)
        finally:
            client.stop.set()
        self._nodes.until("A client hangs.", lambda: load.ended)
        load.check()
        self._nodes.until("The idle server still holds requests, slots or pages.", self._is_idle)
        self._look()
        self._memory.measure_at_rest()

    def report(self) -> None:
        dealt, minutes = self._faults.dealt, (time.monotonic() - self._began) / 60
        print(
            f"ran for {minutes:.1f} minutes; the slowest request took {self._client.slowest:.1f} s"
        )
        print(self._evidence.report(self._counts()))
        print(
            f"faults: {dealt.total()}",
            *(f"{n:>12} {k}" for k, n in sorted(dealt.items())),
            sep="\n",
        )
        print(self._probes.report(), self._memory.report(), sep="\n", flush=True)

    def problems(self) -> list[str]:
        found = self._probes.problems() + self._memory.problems()
        found += self._evidence.problems(self._counts())
        for node in self._nodes.all:
            # A server that loses a rank logs the step that failed.
            expected = node is self._nodes.server and node.has_ranks and self._args.faults
            if "Traceback" in node.log.read_text() and not expected:
                found.append(f"{node.name} logged an exception.")
        return found

    def _counts(self) -> dict[str, int]:
        return {**self._client.counts, **self._faults.events}

    def _look(self) -> None:
        self._memory.measure()
        with suppress(httpx.TransportError):  # it is being restarted, or `check` will say why not
            pid, status = self._nodes.server.pid, self._client.status()
            self._evidence.note(pid, status)
            if status["health"] != "ok" and not self._args.faults:
                raise Failure(f"The server cannot serve: {status['cause']}")

    def _is_idle(self) -> bool:
        status = self._client.status()
        held = [status["engine"][name] for name in ("waiting", "used_slots", "used_pages")]
        return status["health"] == "ok" and not (status["open_requests"] or any(held))


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    add = parser.add_argument
    add("model")
    add("--short-file", action="store_true", help="the model is short_file.py's")
    add("--minutes", type=float, default=30)
    add("--faults", type=int, default=0, help="kills and freezes of workers and ranks")
    add("--workers", type=int, default=0)
    add("--worker-flags", type=shlex.split, default=[], help="for the workers alone, in one string")
    add("--replan", action="store_true")
    add("--clients", type=int, default=12, help="most requests at once, but for the agents'")
    add("--rest", type=float, default=0, help="mean seconds between a client's requests")
    add("--longest", type=int, default=1500, help="tokens in a random prompt")
    add("--probes", type=int, default=12, help="requests whose answers are recorded first")
    add("--same-bits", action="store_true", help="keep steps to 64 tokens, and allow no error")
    add("--agents", type=int, default=0)
    add("--history", type=int, default=8000, help="tokens in the agents' system prompt")
    add("--cache-mib", type=int, default=4, help="of RAM; so few that they fill in the warm-up")
    add("--patience", type=float, default=300, help="seconds that mean a hang")
    add("--logs", type=Path, help="a folder in which to keep the logs and every reading of memory")
    add("--seed", type=int, default=0)
    for flag in SHARED_FLAGS:
        add(flag, help="for the server and the workers")
    args, flags = parser.parse_known_args(argv)
    args.flags = flags
    return args


def soak(args: argparse.Namespace, nodes: Nodes, port: int, folder: Path) -> list[str]:
    """Run the soak and print its report. Returns all that went wrong."""
    try:
        run = Soak(args, nodes, port, folder)
        try:
            run.run()
        finally:
            run.report()
        problems = run.problems()
        nodes.shut_down()
    except (Failure, httpx.HTTPError) as failure:
        return [str(failure)]
    return problems


def main() -> None:
    args, port = parse_arguments(sys.argv[1:]), free_port()
    folder = Path(tempfile.mkdtemp(prefix="finback-soak-"))
    if args.workers or args.faults:
        preload()
    commands = commands_for(args, folder, port)
    with closing(Nodes(folder, commands, args.patience, short_file=args.short_file)) as nodes:
        problems = soak(args, nodes, port, folder)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    if args.logs:
        shutil.copytree(folder, args.logs, dirs_exist_ok=True)
    if problems:
        for node in nodes.all:
            print(f"{node.log}:", *node.log.read_text().splitlines()[-10:], sep="\n  ")
        sys.exit("\n".join(f"FAILED: {problem}" for problem in problems))
    shutil.rmtree(folder)
    print("Passed.")


if __name__ == "__main__":
    main()
