"""Take the GPU figures of docs/performance.md, one command after another.

    python benchmarks/figures.py RESULTS [NAME ...]

It needs an idle NVIDIA card that holds the whole model, and 90 GiB of /dev/shm. Each output goes to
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
MAKE_FILES = {
    "model": "finback synth flash {model}",
    "drafter": "finback synth flash {drafter} --drafter dspark",
}
FIGURES = {
    "compile": "finback bench {model}",  # so that the next one starts with its kernels cached
    "one-stream": "finback bench {model} --depth 2048,8192,32768",
    "32-streams": "finback bench {model} --depth 2048 --streams 32",
    "turns": "finback bench {model} --depth 32768 --turn 64,256,1024,4096",
    "8-agents": "finback bench {model} --agents 8",
    "agents": "agents.py {model}",
    "lookup": "speculation.py {model}",
    "dspark": "speculation.py {model} --draft {drafter}",
    "depth": "long_context.py {model}",
    "placements": "placements.py {model} whole split remote",
    "profile": "finback bench {model} --depth 8192 --profile",
    "http": "http_stream.py {model}",
    "formats": "formats.py",
    "desktops": "desktops.py {model} 24 11 whole",
}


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
    parser.add_argument("--model", type=Path, default="/dev/shm/flash.gguf")
    parser.add_argument("--drafter", type=Path, default="/dev/shm/flash-dspark.gguf")
    parser.add_argument("--seconds", type=float, default=300, help="for each command")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in FIGURES]:
        parser.error(f"no figure is called {unknown[0]!r}")

    files = {"model": args.model, "drafter": args.drafter}
    figures = {name: FIGURES[name] for name in args.names or FIGURES}
    wanted = [name for name in files if any(f"{{{name}}}" in each for each in figures.values())]
    commands = {name: MAKE_FILES[name] for name in wanted if not files[name].exists()} | figures
    quoted = {name: shlex.quote(str(path)) for name, path in files.items()}
    args.results.mkdir(parents=True, exist_ok=True)
    endings = []
    for name, command in commands.items():
        begun = time.monotonic()
        endings.append(run(command.format(**quoted), args.results / f"{name}.txt", args.seconds))
        print(f"{name}: {endings[-1]} after {time.monotonic() - begun:.0f} s", flush=True)
    sys.exit(any(ending != "done" for ending in endings))


if __name__ == "__main__":
    main()
