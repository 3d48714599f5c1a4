"""Take the GPU figures of docs/performance.md, one command after another.

    python benchmarks/figures.py RESULTS [NAME ...]

It needs an idle GPU that holds 112 GiB, 106 GiB of /dev/shm, and 50 GiB of disk. It writes a
missing file for the first command that needs it, and deletes it after the last. Each output goes to
RESULTS/NAME.txt, under its command. A command that fails or overruns does not stop the others.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parent
FILES = {
    "flash": "finback synth flash {flash}",
    "dspark": "finback synth flash {dspark} --drafter dspark",
    "skewed": "finback synth flash {skewed} --routing skewed",
    "short": "short_file.py {short}",
    "v41": "finback synth v41-flash {v41} --experts 256 --buckets 100000 --routing skewed",
    "tables": "finback synth v41-flash {tables} --experts 8 --buckets 500000",
}
ON_DISK = ("short", "tables")
BENCH = "finback bench --no-kernel-check"
FIGURES = {
    "one-stream": BENCH + " {flash} --depth 2048,8192,32768 --turn 256 --agents 8",
    "32-streams": BENCH + " {flash} --depth 2048,8192 --streams 32",
    "agents": "agents.py {flash} sampling long-prompt turns --turn 65,256,1024",
    "speculation": "speculation.py {flash} --draft {dspark} --only costs simulated",
    "depth": "long_context.py {flash}",
    "placements": "placements.py {skewed} whole 24 11 split remote",
    "little-ram": "placements.py {short} whole 24,28 24,57 --short-file --brief",
    "rounding": "rounding.py {short} --short-file",
    "v41": BENCH + " {v41} --depth 2048,8192,32768 --turn 256",
    "v41-24": "placements.py {v41} whole 24",
    "v41-rows": "engram_rows.py {tables}",
}


def files_of(figure: str) -> list[str]:
    return [name for name in FILES if f"{{{name}}}" in FIGURES[figure]]


def run(command: str, log: Path, seconds: float) -> str:
    """How it ended. It has a process group, so that no server or worker of its outlives it."""
    program, *arguments = shlex.split(command)
    start = ["-m", program] if program == "finback" else [BENCHMARKS / program]
    log.write_text(f"$ {command}\n")
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *start, *arguments],
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "overran"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(FIGURES)}")
    parser.add_argument("--ram", type=Path, default="/dev/shm", help="a folder in RAM")
    parser.add_argument("--disk", type=Path, default=".", help="one on the disk to measure")
    parser.add_argument("--seconds", type=float, default=600, help="for each command")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in FIGURES]:
        parser.error(f"no figure is called {unknown[0]!r}")

    paths = {name: (args.disk if name in ON_DISK else args.ram) / f"{name}.gguf" for name in FILES}
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    args.results.mkdir(parents=True, exist_ok=True)

    def succeeds(name: str, command: str) -> bool:
        begun = time.monotonic()
        ending = run(command.format(**quoted), args.results / f"{name}.txt", args.seconds)
        print(f"{name}: {ending} after {time.monotonic() - begun:.0f} s", flush=True)
        return ending == "done"

    names, written, successes = args.names or list(FIGURES), set(), []
    for at, name in enumerate(names):
        for file in files_of(name):
            if not paths[file].exists():
                written.add(file)
                successes.append(succeeds(f"{file}-file", FILES[file]))
        successes.append(succeeds(name, FIGURES[name]))
        for file in written.difference(*map(files_of, names[at + 1 :])):
            paths[file].unlink(missing_ok=True)
    sys.exit(not all(successes))


if __name__ == "__main__":
    main()
