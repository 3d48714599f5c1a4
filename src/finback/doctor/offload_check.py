"""Checks the kernels of expert offload, whose reference is the same stage with every expert hot.

They read a file, so unlike the other checks this one writes a small model to a temporary folder.
"""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from finback.core.batch import Span, pages_for
from finback.core.errors import DeviceMemoryError, PinningError
from finback.core.placement import Capacity, Graphs, KernelChoice, StagePlacement
from finback.core.progress import Progress
from finback.doctor.kernel_check import summary_of
from finback.stage.local import LocalStage
from finback.stage.memory import is_out_of_memory, out_of_memory
from finback.weights.checkpoint import Checkpoint, open_checkpoint
from finback.weights.synth import Preset, write_synthetic

PRESET = Preset(layers=5, experts=16, vocab=1024)  # two of its layers route by score
# A step that fetches every expert, one that fetches its misses, and those that change the hot set.
STEP_SIZES = (1024, 100, 40, 5, *[1] * 16)
COLD_SHARE = 0.75


def offload_faults(
    device: str, choice: KernelChoice, graphs: Graphs, progress: Progress
) -> Iterator[tuple[str, str | None]]:
    """Yield each value of `--cold-experts`, with what goes wrong there or None."""
    resident = StagePlacement(
        device=device,
        layers=range(PRESET.layers),
        embedding=True,
        head=False,
        backend="triton",
        bytes=0,
        budget=0,
        graphs=graphs,
        kernels=choice.kernels,
        tuned=json.dumps(choice.settings),
    )
    with tempfile.TemporaryDirectory(prefix="finback-") as folder:
        path = Path(folder, "model.gguf")
        write_synthetic(path, PRESET, progress=progress)
        checkpoint, size = open_checkpoint(path), path.stat().st_size
        expected = _hidden_states(checkpoint, resident, progress)
        cold = int(COLD_SHARE * PRESET.layers * PRESET.experts)
        hybrid = replace(resident, cold_experts=cold, pinned_bytes=2 * size, host_embedding=True)
        for where, placement in (("gpu", hybrid), ("cpu", replace(hybrid, cpu_assists=True))):
            try:
                found = _hidden_states(checkpoint, placement, progress)
            # Another program may hold either kind of memory, and a fault stops every later load.
            except PinningError:
                raise
            except Exception as error:  # from a compiler or the driver
                if isinstance(error, DeviceMemoryError) or is_out_of_memory(error):
                    raise out_of_memory(device) from None
                yield where, f"it failed with {summary_of(error)}"
            else:
                steps = zip(found, expected, strict=True)
                wrong = [len(ours) for ours, theirs in steps if not torch.equal(ours, theirs)]
                yield where, f"a step of {wrong[0]:,} tokens gives other results" if wrong else None


def _hidden_states(
    checkpoint: Checkpoint, placement: StagePlacement, progress: Progress
) -> list[Tensor]:
    ctx, rng, start, outputs = sum(STEP_SIZES), random.Random(0), 0, []
    capacity = Capacity(ctx=ctx, chunk=max(STEP_SIZES), slots=1, pages=pages_for(ctx))
    pages = tuple(range(capacity.pages))
    with closing(LocalStage(checkpoint, placement, capacity, progress=progress)) as stage:
        for size in STEP_SIZES:
            tokens = rng.choices(range(checkpoint.config.vocab), k=size)
            step = stage.step([Span(slot=0, start=start, tokens=tokens, pages=pages)])
            step.result()
            assert step.output is not None
            outputs.append(step.output.values.to("cpu", copy=True))
            start += size
            del step  # or the memory that it has borrowed could not be taken back
    return outputs
