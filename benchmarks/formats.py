"""Time one token's routed experts in each weight format, alone, at Flash's shapes on a GPU.

    python benchmarks/formats.py [FORMAT ...]

A call is the gate, up and down GEMVs of six experts. Calls are replayed from a CUDA graph, each
with other experts than the last, so that their weights come from memory and not from the L2 cache.
"""

import argparse
import statistics
from collections.abc import Callable

import torch

from finback.core.config import Config
from finback.core.progress import no_progress
from finback.ops.operands import Experts, Matrix, Routing
from finback.ops.triton.backend import TritonOps
from finback.weights.formats import F32, FORMATS, I32, IQ2_XXS, Format
from finback.weights.gguf.metadata import read_config
from finback.weights.synth import MIXES, PRESETS
from finback.weights.synth.presets import describe

EXPERT_SETS = 8  # even IQ2_XXS's take 300 MB between them
LAPS = 4  # over the sets, in one CUDA graph
REPLAYS = 15


def random_experts(config: Config, format: Format, count: int, device: torch.device) -> Experts:
    """Returns experts of random bytes, which take a kernel as long as real weights do."""

    def matrix(*shape: int) -> Matrix:
        data = torch.randint(256, (count, format.nbytes(shape)), dtype=torch.uint8, device=device)
        return Matrix(format, (count, shape[0], shape[1]), data)

    hidden_size, expert_size = config.hidden_size, config.expert_size
    return Experts(
        matrix(expert_size, hidden_size),
        matrix(expert_size, hidden_size),
        matrix(hidden_size, expert_size),
        10.0,
    )


def one_lap(
    ops: TritonOps, config: Config, format: Format, device: torch.device
) -> Callable[[], None]:
    used = config.experts_used
    experts = random_experts(config, format, EXPERT_SETS * used, device)
    x = torch.randn(1, config.hidden_size, dtype=torch.float16, device=device)
    weights = torch.ones(1, used, device=device)
    numbers = torch.arange(EXPERT_SETS * used, dtype=torch.int32, device=device).view(
        EXPERT_SETS, 1, used
    )
    routings = [Routing(chosen.clone(), weights) for chosen in numbers]  # each aligned alike

    def lap() -> None:
        for routing in routings:
            ops.moe(x, experts, routing)

    return lap


def microseconds_a_call(lap: Callable[[], None]) -> float:
    lap()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAPS):
            lap()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = (marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS))
    return 1000 * statistics.median(times) / (LAPS * EXPERT_SETS)


def main() -> None:
    known = {format.name: format for format in FORMATS if format not in (F32, I32)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(known)}")
    names = parser.parse_args().formats or known
    unknown = [name for name in names if name not in known]
    if unknown:
        parser.error(f"no kernel has the format {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time")

    device, preset = torch.device("cuda:0"), PRESETS["flash"]
    config = read_config(describe(preset, MIXES["q2"]), preset.vocab)
    ops = TritonOps(config, device)
    formats = dict.fromkeys([IQ2_XXS, *(known[name] for name in names)])
    laps = {format: one_lap(ops, config, format, device) for format in formats}
    with ops.compiling(no_progress):
        for lap in laps.values():
            lap()

    times = {format: microseconds_a_call(lap) for format, lap in laps.items()}
    shape = (3 * config.experts_used, config.expert_size, config.hidden_size)
    baseline = times[IQ2_XXS] / IQ2_XXS.nbytes(shape)
    print(torch.cuda.get_device_name(device))
    print(f"{'format':8} {'us':>7} {'MB':>7} {'TB/s':>6}  time per byte, IQ2_XXS = 1")
    for format, time in times.items():
        size = format.nbytes(shape)
        figures = f"{time:7.1f} {size / 1e6:7.1f} {size / time / 1e6:6.2f}"
        print(f"{format.name:8} {figures}  {time / size / baseline:.2f}")


if __name__ == "__main__":
    main()
