"""The flags of ds4 and lucebox that finback lacks: each one's counterpart, or else some advice."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

PAIRED_GPUS = "--cuda-tensor-parallel"

COUNTERPARTS: Mapping[str, tuple[str, ...]] = {
    # ds4
    "-c": ("--ctx",),
    "--ctx-alloc": ("--ctx",),
    "-n": ("--max-tokens",),
    "--tokens": ("--max-tokens",),
    "-sys": ("--system",),
    "--nothink": ("--no-think",),
    "--think": ("--effort", "high"),
    "--think-max": ("--effort", "max"),
    "--batched-session": ("--max-streams",),
    "--mtp-model": ("--draft",),
    PAIRED_GPUS: ("--tensor-parallel", "2"),
    "--cors": ("--cors-origin", "*"),
    # lucebox
    "--default-max-tokens": ("--max-tokens",),
    "--max-concurrency": ("--max-streams",),
    "--kv-cache-budget": ("--kv-disk-space-mb",),
    "--no-draft": ("--no-speculation",),
}
"""What each flag is rewritten as. One that becomes a lone flag keeps its value, if it has one."""

BACKEND_DEVICES: Mapping[str, str] = {"--cuda": "cuda:0", "--rocm": "hip:0", "--cpu": "cpu"}
"""ds4's choices of backend, and the device that each means where no other flag names one."""

# The first pattern that matches counts.
_ADVICE: Mapping[str, Mapping[str, str]] = {
    "ds4": {
        "--metal*": "finback has no Metal backend; use --devices cpu",
        "-t": "set OMP_NUM_THREADS",
        "--threads": "set OMP_NUM_THREADS",
        "--prompt-file": "use `finback run MODEL < FILE`",
        "--inspect": "use `finback check MODEL` or `finback plan MODEL`",
        "--think-level": "use --effort or --no-think",
        "--ssd-streaming*": "expert offload is automatic, within --gpu-vram and --host-ram",
        "--simulate-used-memory": "use --gpu-vram or --host-ram",
        "--dspark": "name the drafter with --draft",
        "--dspark-*": "--draft adapts its own length",
        "--mtp-*": "--draft adapts its own length",
        "--dist-prefill-chunk": "use --chunk",
        "--mixed-prefill-quantum": "see --chunk",
        "--ctx-start": "use `finback bench --depth N,N`",
        "--ctx-max": "use `finback bench --depth N,N`",
        "--step-*": "use `finback bench --depth N,N`",
        "--csv": "use `finback bench --json`",
        "--kv-cache-*-tokens": "the prefix cache needs only --kv-disk-dir",
        "--kv-cache-reject-different-quant": "finback always does that",
        "--warm-weights": "leave it out",
        "--quality": "leave it out",
        "--power": "finback has no counterpart",
        "--trace": "finback has no counterpart",
        "--dir-steering-*": "finback has no counterpart",
        "--imatrix-*": "finback has no counterpart",
        "--dump-*": "finback has no counterpart",
        "--vision": "finback reads no images",
    },
    "lucebox": {
        "--prefix-cache-slots": "use --kv-ram GIB or --no-prefix-cache",
        "--*prefix-cache-max-mib": "use --kv-ram GIB",
        "--expert-device": "name both GPUs with --devices",
        "--target-split-mode": "use --devices and --split",
        "--list-devices": "use `finback doctor`",
        "--draft-*": "--draft runs beside the output head, and adapts its own length",
        "--ddtree*": "--draft adapts its own length",
        "--cluster-*": "use --listen, and `finback worker --coordinator`",
        "--routing-queue-limit": "use --max-queue",
        "--*expert-placement": "use --expert-profile",
        "--paged-attention": "finback always does that",
        "--ds4-fused-decode": "finback always does that",
        "--ds4-*": "finback has no counterpart",
        "--fa-window": "finback has no counterpart",
        "--mmproj*": "finback reads no images",
    },
}


def advice_for(flag: str) -> str | None:
    """Say whose flag this is and what to do in its place, if it is a known one."""
    for engine, patterns in _ADVICE.items():
        for pattern, advice in patterns.items():
            if fnmatchcase(flag, pattern):
                return f"{flag} is {engine}'s: {advice}."
    return None
