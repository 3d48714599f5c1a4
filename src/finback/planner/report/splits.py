"""Compares a plan with those that divide the same GPUs by layers or by tensors."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from finback.core.errors import DeviceError, OptionError
from finback.planner.options import TENSOR_PARALLEL_SIZES, Options
from finback.planner.report.summary import Report, Split


def with_splits(report_for: Callable[[Options], Report], options: Options) -> Report:
    """The report for `options`, with each `--tensor-parallel` that fits if there is a choice."""
    report = report_for(options)
    splits = []
    for ranks in TENSOR_PARALLEL_SIZES if report.estimate else ():
        with suppress(DeviceError, OptionError):
            other = report
            if ranks != options.ranks:
                other = report_for(replace(options, tensor_parallel=ranks))
            if other.estimate:
                splits.append(Split(ranks, other.placement, other.estimate))
    return replace(report, splits=tuple(splits)) if len(splits) > 1 else report
