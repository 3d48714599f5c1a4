"""Runs a random model's steps on a GPU: each kernel against its reference, and graphs too."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast, get_args

from finback.core.batch import Batch, Span, pages_for
from finback.core.config import INDEXED_RATIO, Config, Sharing
from finback.core.errors import FinbackError
from finback.core.pausable import finish
from finback.core.placement import Capacity, KernelChoice, KernelSet
from finback.core.progress import Progress
from finback.core.sampling import Sampling
from finback.doctor.checked_ops import CheckedOps, Comparison, MismatchError
from finback.doctor.random_model import Blueprint, RandomWeights
from finback.ops.interface import Ops
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.kernel_sets import kernel_sets, open_ops
from finback.stage.lane import Lane
from finback.stage.memory import is_out_of_memory, out_of_memory, release_memory
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.stage.runner.footprint import PROMPT_GRAPH_SIZES
from finback.stage.runner.model_runner import ModelRunner
from finback.stage.runner.results import LOGIT_TOKENS

SAMPLINGS = (
    Sampling(temperature=0.0),
    Sampling(temperature=1.0),
    Sampling(temperature=1.5, top_k=40, top_p=0.9),
    Sampling(temperature=0.8, top_p=0.7),
    Sampling(temperature=1.0, min_p=0.05),
)

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How much of a model's work a check covers."""

    chunk: int  # it uses the kernels of all steps of up to so many tokens
    depth: int | None = None  # of its long sequence; by default enough for every indexer to choose
    graphs: bool = True
    prompt_graphs: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """What a check found. Graphs are compared only if the kernels are right."""

    fault: str | None = None  # the first kernel's that was wrong or did not run
    worst: Sequence[Comparison] = field(default_factory=list)  # for each op
    wrong_graphs: Sequence[int] = ()  # their sizes


def fallbacks(first: KernelSet, stored: KernelChoice, device: str) -> Iterator[KernelChoice]:
    """The choices to try in turn: each set from the `first` on, with any settings and without."""
    ranked = get_args(KernelSet)
    later = [each for each in kernel_sets(device) if ranked.index(each) > ranked.index(first)]
    for kernels in (first, *later):
        if stored.settings and stored.kernels == kernels:
            yield stored
        yield KernelChoice(kernels)


def check_kernels(
    blueprint: Blueprint, device: str, choice: KernelChoice, coverage: Coverage, progress: Progress
) -> Diagnosis:
    """Check a choice of kernels on a device, and leave no memory taken there."""

    def check(lane: Lane) -> Diagnosis:
        try:
            ops = open_ops(blueprint.config, lane.device, choice)
            return _check(blueprint, ops, lane, coverage, progress)
        except MismatchError as error:
            return Diagnosis(str(error))
        except Exception as error:  # from Triton, its compilers or the driver
            if isinstance(error, FinbackError) or is_out_of_memory(error):
                raise
            return Diagnosis(f"a kernel failed with {summary_of(error)}")

    return on_own_lane(device, check)


def on_own_lane(device: str, work: Callable[[Lane], Result]) -> Result:
    """Do some work on a lane of its own, and give its memory back afterwards."""
    lane, results = Lane(device), []
    try:
        with lane.current():
            results.append(work(lane))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    release_memory(lane.device)  # only now has the traceback let go of the tensors
    if not results:
        raise out_of_memory(device)
    return results[0]


def summary_of(error: Exception) -> str:
    """An error in one line. A compiler's message quotes the source first, and ends with why."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0] if isinstance(error, RuntimeError) else lines[-1]}"


def _check(
    blueprint: Blueprint, ops: TritonOps, lane: Lane, coverage: Coverage, progress: Progress
) -> Diagnosis:
    config = blueprint.checkpoint.config
    sizes = _step_sizes(ops, coverage.chunk)
    choosing = config.index_top_k * INDEXED_RATIO + config.window
    confined = config.sharing.candidate_blocks * Sharing.block_entries if config.sharing else 0
    depth = coverage.depth or max(choosing, confined)
    ctx = depth + sizes[-1] + sum(sizes)
    capacity = Capacity(ctx=ctx, chunk=sizes[-1], slots=2, pages=2 * pages_for(ctx))
    weights = RandomWeights(blueprint, ops, keep_stored=True)
    with closing(ModelRunner(weights.model(capacity), config, capacity, lane)) as runner:
        ops.warm_up(runner.rehearse, capacity.chunk, progress)
        checked = CheckedOps(ops, blueprint.config, lane.device, weights.stored)
        batches = list(_batches(config, sizes, depth, capacity))
        for done, batch in enumerate(batches, start=1):
            positions = [position for span in batch for position in range(span.start, span.end)]
            # The reference would take long over the steps that only lead on to the candidates.
            only_fills = choosing <= batch[0].start and batch[0].end < min(confined, depth)
            with nullcontext() if only_fills else runner.through(cast(Ops, checked)):
                finish(runner.launch(batch, weights.hidden(positions))).result()
                if blueprint.head:
                    runner.model.logits(weights.last_hidden(min(len(positions), LOGIT_TOKENS)))
            progress("Checking kernels", done, len(batches))
        if coverage.graphs and lane.cuda_stream is not None:
            release_memory(lane.device)  # the graphs' pool could not use the reference's blocks
            runner.capture(GraphRecorder(), prompt_graphs=coverage.prompt_graphs)
        return Diagnosis(None, list(checked.worst.values()), runner.wrong_graphs())


def _step_sizes(ops: TritonOps, chunk: int) -> list[int]:
    """The sizes that use every kernel. The largest need only have a chunk's kernels and graphs."""
    smaller = ops.warm_up_sizes(chunk)[:-1]
    return [*smaller, min(chunk, max([*smaller, *PROMPT_GRAPH_SIZES]) + 1)]


def _batches(
    config: Config, sizes: Sequence[int], depth: int, capacity: Capacity
) -> Iterator[Batch]:
    """Steps that take one sequence to `depth`, then one of each size, shared with a short one."""
    rng, samplings, ends = random.Random(0), itertools.cycle(SAMPLINGS), [0, 0]
    pages = [tuple(range(slot, capacity.pages, 2)) for slot in (0, 1)]

    def span(slot: int, length: int) -> Span:
        start, ends[slot] = ends[slot], ends[slot] + length
        tokens = rng.choices(range(config.vocab), k=length)
        sampling = replace(next(samplings), seed=rng.getrandbits(64))
        return Span(slot=slot, start=start, tokens=tokens, pages=pages[slot], sampling=sampling)

    while ends[0] < depth:
        yield [span(0, sizes[-1])]
    for size in sizes:
        short = size // 3
        yield [span(0, size - short), span(1, short)] if short else [span(0, size)]
