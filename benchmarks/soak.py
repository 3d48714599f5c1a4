"""Keep a real server under mixed load, and check its answers, its progress and its memory.

    python benchmarks/soak.py demo --minutes 30 --workers 2
    python benchmarks/soak.py MODEL --minutes 5 --gpu-vram 24 --draft FILE

It needs Linux. Other flags go to `finback serve`, and those that a worker shares go to workers too.
Workers are killed at random and replaced. The load is described in `soak_load.py`.

The first third of the run is a warm-up, and memory is flat if its peak in the last third is hardly
above its peak before. A run of a minute or two may still be warming up at its end. Without workers,
no GPU may pass the largest size in `--gpu-vram`, so it must run nothing else.
"""

import argparse
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from soak_load import Fault, Load

from finback.planner.options import Options

MIB = 2**20
SHARED_FLAGS = ("--devices", "--backend", "--gpu-vram", "--host-ram", "--draft")
MEMORY_SLACK = 32, 0.01  # MiB, and a share of the earlier peak
COUNT_SLACK = 8  # threads or descriptors, beside one for each client
STREAMS = 6  # so that requests queue, and the pool is too small for all the probes
WAVE_SECONDS = 5  # between changes in the number of busy clients
KILL_GAPS = 20, 60  # seconds from a recovery to the next kill


class Node:
    """A finback process, whose log is a file."""

    def __init__(self, log: Path, arguments: list[str]) -> None:
        self.log, self._command = log, [sys.executable, "-m", "finback", *arguments]
        self._start()

    def restart(self) -> None:
        self.kill()
        self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            raise Fault(f"{self.log.stem} ended by itself, with status {status}.")

    def gauges(self) -> dict[str, float]:
        """Mapped weights come and go with the page cache, so they are left out if Linux can."""
        folder = Path("/proc", str(self.process.pid))
        status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
        kinds = ("RssAnon", "RssShmem") if "RssAnon" in status else ("VmRSS",)
        return {
            "MiB": sum(int(status.get(kind, 0)) for kind in kinds) / 1024,
            "threads": len(list((folder / "task").iterdir())),
            "descriptors": len(list((folder / "fd").iterdir())),
        }

    def _start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)


def start_nodes(args: argparse.Namespace, flags: list[str], folder: Path, ends: ExitStack):
    """The server, then the workers. The caches are small, so that they fill during the warm-up."""
    given = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in SHARED_FLAGS}
    shared = [args.model, *(f"{flag}={value}" for flag, value in given.items() if value)]
    ram, disk = (4, 16) if args.model == "demo" else (128, 512)
    ctx = max(args.longest * 3 // 2 + 64, 2304)  # a fresh prompt's most, or a conversation's
    serve = ["serve", *shared, "--port=0", f"--ctx={ctx}", f"--max-streams={STREAMS}"]
    serve += [f"--kv-ram={ram / 1024}"]
    serve += [f"--kv-disk-dir={folder / 'cache'}", f"--kv-disk-space-mb={disk}"]
    commands = {"server": serve}
    if args.workers:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = [str(part) for part in probe.getsockname()]
        serve += ["--listen", *address, f"--workers={args.workers}"]
        serve += [f"--worker-grace={args.patience}"]
        for number in range(args.workers):
            commands[f"worker{number}"] = ["worker", *shared, "--coordinator", *address]
    serve += flags
    nodes = []
    for name, command in commands.items():
        nodes.append(Node(folder / f"{name}.log", command))
        ends.callback(nodes[-1].kill)
    return nodes


def gpu_mebibytes() -> dict[str, float]:
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return {f"gpu{number} MiB": int(used) for number, used in enumerate(lines) if used.isdecimal()}


class Soak:
    def __init__(self, args: argparse.Namespace, nodes: list[Node]) -> None:
        self._args, self._nodes = args, nodes
        self._rng = random.Random(args.seed)
        self._peaks: dict[str, list[float]] = defaultdict(lambda: [0.0] * 3)  # in each third
        self._kills = 0
        found = self._until(
            "The server did not start.",
            lambda: re.search(r"Serving .* at (http://\S+)", nodes[0].log.read_text()),
        )
        self._http = httpx.Client(base_url=found[1], timeout=args.patience, trust_env=False)
        self._load = Load(self._http, args.model == "demo", args.longest, bool(args.workers))

    def run(self) -> None:
        args, load, rng = self._args, self._load, self._rng
        load.take_probes(rng)
        clients = [
            threading.Thread(target=load.client, args=(number, args.seed), daemon=True)
            for number in range(args.clients)
        ]
        for client in clients:
            client.start()
        try:
            self._watch()
        finally:
            load.stop.set()
        self._until("A client hangs.", lambda: not any(each.is_alive() for each in clients))
        load.check(args.patience)
        self._until("The idle server still holds requests, slots or pages.", self._idle)
        load.judge()
        self._judge_gauges()
        self._judge_budget()

    def shut_down(self) -> None:
        for node in self._nodes:
            node.process.terminate()
        for node in self._nodes:
            try:
                node.process.wait(self._args.patience)
            except subprocess.TimeoutExpired:
                raise Fault(f"{node.log.stem} did not stop when it was asked to.") from None
        if "Traceback" in self._nodes[0].log.read_text():
            raise Fault("The server logged an exception.")

    def report(self) -> None:
        print(self._load.report())
        print(f"workers killed: {self._kills}")
        with suppress(httpx.HTTPError):
            status = self._status()
            print(f"placement: {status['placement']['mode']}; experts: {status['experts']}")
            print("engine:", ", ".join(f"{name} {n}" for name, n in status["engine"].items()))
        for name, peaks in self._peaks.items():
            print(f"{name:>20}, peak in each third:", *(f"{peak:7.0f}" for peak in peaks))

    def _watch(self) -> None:
        args, rng, began = self._args, self._rng, time.monotonic()
        healthy_at, next_wave, next_kill = 0.0, 0.0, rng.uniform(*KILL_GAPS)
        while (now := time.monotonic() - began) < 60 * args.minutes:
            for node in self._nodes:
                node.check()
            self._load.check(args.patience)
            status = self._status()
            self._measure(int(now / (20 * args.minutes)))
            if now >= next_wave:  # drafts are verified only when few streams run
                self._load.busy = rng.choice([1, 2, 3, args.clients, args.clients])
                next_wave = now + WAVE_SECONDS
            if status["health"] == "ok":
                healthy_at = now
            elif not args.workers or now - healthy_at > args.patience:
                raise Fault(f"The server cannot serve: {status['cause']}")
            else:
                next_kill = now + rng.uniform(*KILL_GAPS)
            if args.workers and now >= next_kill:
                rng.choice(self._nodes[1:]).restart()
                self._kills, next_kill = self._kills + 1, now + rng.uniform(*KILL_GAPS)
            time.sleep(1)

    def _measure(self, third: int) -> None:
        gauges = gpu_mebibytes()
        for node in self._nodes:
            gauges |= {f"{node.log.stem} {unit}": n for unit, n in node.gauges().items()}
        for name, value in gauges.items():
            self._peaks[name][third] = max(self._peaks[name][third], value)

    def _judge_gauges(self) -> None:
        for name, (*earlier, last) in self._peaks.items():
            slack = COUNT_SLACK + self._args.clients
            if name.endswith("MiB"):
                slack = MEMORY_SLACK[0] + MEMORY_SLACK[1] * max(earlier)
            if last > max(earlier) + slack:
                raise Fault(f"{name} grew from {max(earlier):.0f} to {last:.0f}.")

    def _judge_budget(self) -> None:
        limits = Options(gpu_vram=self._args.gpu_vram).gpu_limits
        if self._args.workers or not limits or None in limits:
            return
        limit = max(limits) / MIB
        for name, peaks in self._peaks.items():
            if name.startswith("gpu") and max(peaks) > limit:
                raise Fault(f"{name} reached {max(peaks):.0f}, and --gpu-vram allows {limit:.0f}.")

    def _status(self) -> dict:
        return self._http.get("/status").raise_for_status().json()

    def _idle(self) -> bool:
        status = self._status()
        held = [status["engine"][name] for name in ("waiting", "used_slots", "used_pages")]
        return status["health"] == "ok" and not (status["open_requests"] or any(held))

    def _until(self, otherwise: str, condition):
        deadline = time.monotonic() + self._args.patience
        while not (found := condition()):
            for node in self._nodes:
                node.check()
            if time.monotonic() > deadline:
                raise Fault(otherwise)
            time.sleep(0.2)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--clients", type=int, default=12, help="most requests at once")
    parser.add_argument("--longest", type=int, default=1500, help="tokens in a random prompt")
    parser.add_argument("--patience", type=float, default=300, help="seconds that mean a hang")
    parser.add_argument("--seed", type=int, default=0)
    for flag in SHARED_FLAGS:
        parser.add_argument(flag, help="for the server and the workers")
    args, flags = parser.parse_known_args()
    folder = Path(tempfile.mkdtemp(prefix="finback-soak-"))
    with ExitStack() as ends:
        ends.callback(shutil.rmtree, folder / "cache", ignore_errors=True)
        nodes = start_nodes(args, flags, folder, ends)
        try:
            soak = Soak(args, nodes)
            try:
                soak.run()
            finally:
                soak.report()
            soak.shut_down()
        except (Fault, httpx.HTTPError) as fault:
            for node in nodes:
                print(f"{node.log}:", *node.log.read_text().splitlines()[-10:], sep="\n  ")
            sys.exit(f"FAULT: {fault}")
    shutil.rmtree(folder)
    print("No fault.")


if __name__ == "__main__":
    main()
