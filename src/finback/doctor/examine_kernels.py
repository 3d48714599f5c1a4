"""`finback doctor --kernels`: the full check of a card's kernels, whatever it has passed before."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from finback.core.placement import Graphs, KernelChoice
from finback.core.progress import Progress
from finback.doctor.card_record import Card, Record, read_record, remember
from finback.doctor.checks import Finding
from finback.doctor.kernel_check import Coverage, Diagnosis, check_kernels, fallbacks
from finback.doctor.offload_check import offload_faults
from finback.doctor.random_model import Blueprint
from finback.stage.runner.graph_check import describe_wrong
from finback.weights.checkpoint import Checkpoint

FULL_COVERAGE = Coverage(chunk=8192, depth=32_768, prompt_graphs=True)

ProgressBars = Callable[[], AbstractContextManager[Progress]]
"""Shows progress within a block, so that findings can be printed between two blocks."""


def examine_kernels(
    checkpoint: Checkpoint, card: Card, device: str, bars: ProgressBars, *, afresh: bool
) -> Iterator[Finding]:
    """Check a card's own kernels and then their fallbacks, and give loads the first that pass.

    Like GPUs share a record, so only the first starts `afresh`. The rest undo none of its findings.
    """
    record, blueprint = read_record(card), Blueprint.whole(checkpoint)
    where = f"{device} ({card.name})"
    if afresh:
        record = replace(record, fault="")
    for choice in fallbacks("native" if afresh else record.choice.kernels, record.choice, device):
        with bars() as progress:
            diagnosis = _check(blueprint, device, choice, progress)
        if not diagnosis.fault:
            break
        yield Finding(
            f"{where}, with {choice}: {diagnosis.fault}.",
            "Please report this output. Loads will take the first kernels below that pass.",
        )
    else:
        remember(card, Record(fault=str(diagnosis.fault)))
        yield Finding(f"{where} has no right kernels.", "Run slowly, with --backend reference.")
        return

    for each in diagnosis.worst:
        yield Finding(f"{each.op}: error {each.error:.2g}, of at most {each.limit:.2g}")
    yield Finding(f"{where}: {choice} match their references")
    record = record.choosing(choice)
    if diagnosis.wrong_graphs:
        record = replace(record, passed=frozenset())
    remember(card, record)
    if diagnosis.wrong_graphs:
        summary = f"{where}: {describe_wrong(diagnosis.wrong_graphs)}."
        yield Finding(summary, "Pass --no-graphs, and please report this output.")
    else:
        yield Finding(f"{where}: replayed graphs match launched steps")
    graphs: Graphs = "off" if diagnosis.wrong_graphs else "on"
    with bars() as progress:
        faults = dict(offload_faults(device, choice, graphs, progress))
    found = {place: fault for place, fault in faults.items() if fault}
    earlier = {} if afresh else record.offload_faults
    remember(card, replace(record, offload_faults={**earlier, **found}))
    for place, fault in faults.items():
        offload = f"{where}: expert offload with --cold-experts {place}"
        if fault:
            yield Finding(f"{offload}: {fault}.", "Please report this output. Loads will avoid it.")
        else:
            yield Finding(f"{offload} changes no bit")


def _check(
    blueprint: Blueprint, device: str, choice: KernelChoice, progress: Progress
) -> Diagnosis:
    """Check with the experts on the GPU, and again with them fetched into an expert cache."""
    diagnosis = check_kernels(blueprint, device, choice, FULL_COVERAGE, progress)
    if diagnosis.fault:
        return diagnosis
    offloaded = replace(blueprint, head=False, offloaded=True)
    coverage = replace(FULL_COVERAGE, depth=1, graphs=False)
    return replace(
        diagnosis, fault=check_kernels(offloaded, device, choice, coverage, progress).fault
    )
