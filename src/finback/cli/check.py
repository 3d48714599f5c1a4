"""Say what a model is, look for damage in it, and with --run see whether it answers rightly."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from finback.cli.flags import (
    LOADING_FLAGS,
    add_model_flags,
    add_option_flags,
    given_flags,
    load_model,
    model_path,
)
from finback.cli.inputs import file_text
from finback.cli.terminal import log_line, progress_bars, show
from finback.core.errors import ModelFileError, OptionError
from finback.core.units import MIB, format_bytes
from finback.core.user_input import path_name

if TYPE_CHECKING:
    from finback.api import Model
    from finback.evaluation.recorded import Case
    from finback.weights.checkpoint import Checkpoint
    from finback.weights.tensors import TensorInfo

DEFAULT_AGREEMENT = 50  # percent
MAX_ANSWERS_BYTES = 64 * MIB
MIN_RUN_CTX = 2048  # holds any short question with its reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 for a fault. The flags for loading, but for --draft, need --run or "
        "--answers."
    )
    add_model_flags(parser, {"draft"})
    parser.add_argument(
        "--run",
        action="store_true",
        help="also load the model, ask it questions with known answers, and check its kernels",
    )
    parser.add_argument(
        "--answers",
        type=path_name,
        metavar="FILE",
        help="also load the model, and report how often it agrees with these recorded answers",
    )
    parser.add_argument(
        "--min-agreement",
        type=float,
        metavar="PERCENT",
        help=f"less agreement than this is a fault ({DEFAULT_AGREEMENT})",
    )
    _add_loading_flags(parser)


def _add_loading_flags(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, LOADING_FLAGS - {"draft"})


def execute(args: argparse.Namespace) -> int:
    from finback.weights.checkpoint import open_checkpoint
    from finback.weights.drafters.opening import with_drafter

    _settle_flags(args)
    checkpoint = with_drafter(open_checkpoint(model_path(args)), args.draft)
    cases = []
    if args.answers is not None:
        from finback.evaluation.recorded import read_cases

        text = file_text("--answers", args.answers, MAX_ANSWERS_BYTES)
        cases = read_cases(args.answers, text, checkpoint.vocabulary)
    layers = checkpoint.declared_layers()
    tensors = checkpoint.require_declared()
    show(_description(checkpoint, layers, tensors))
    _check_values(checkpoint, tensors)
    if drafter := checkpoint.drafter:
        tensors, path = list(drafter.checkpoint.tensors.values()), drafter.checkpoint.path
        show(f"drafter   {drafter.design.kind}, which fits the model; {_types(tensors)}; {path}\n")
        _check_values(drafter.checkpoint, tensors)
    if args.run:
        return _check_running(args, checkpoint, cases)
    if cases:
        with load_model(args) as model:
            _check_answers(model, cases, args.min_agreement)
    return 0


def _settle_flags(args: argparse.Namespace) -> None:
    if not (args.run or args.answers) and (flags := given_flags(args, _add_loading_flags)):
        raise OptionError(f"{flags[0]} needs --run or --answers. Without, the model is not loaded.")
    if args.run and args.ctx is not None and args.ctx < MIN_RUN_CTX:
        raise OptionError(f"--run needs a --ctx of {MIN_RUN_CTX} or more, not {args.ctx}.")
    if args.min_agreement is None:
        args.min_agreement = DEFAULT_AGREEMENT
    elif args.answers is None:
        raise OptionError("--min-agreement needs --answers.")
    if not 0 <= args.min_agreement <= 100:
        raise OptionError(f"--min-agreement takes 0 to 100, not {args.min_agreement:g}.")


def _description(checkpoint: Checkpoint, layers: range, tensors: Sequence[TensorInfo]) -> str:
    config = checkpoint.config
    files = len(checkpoint.files)
    size = format_bytes(sum(tensor.nbytes for tensor in tensors))
    values = sum(t.nbytes // t.format.block_bytes * t.format.block_values for t in tensors)
    unused = len(checkpoint.tensors) - len(tensors)
    partial = len(layers) < config.layers
    held = f", of which it holds only {layers[0]}:{layers[-1]}" if partial else ""
    not_used = f", and {unused:,} that are not used" if unused else ""
    least, most = min(config.expert_counts()), max(config.expert_counts())
    experts = f"{least} to {most}" if least < most else str(most)
    tables = checkpoint.require_tables(layers)
    lines = {
        "model": checkpoint.name,
        "path": checkpoint.path,
        "layers": f"{config.layers}{held}; width {config.hidden_size:,}; {config.heads} heads",
        "experts": f"{config.experts_used} of {experts}, of width {config.expert_size:,}",
        "tokens": f"{config.vocab:,} in the vocabulary; a context of {config.max_context:,}",
        "weights": f"{values:,} values in {size}, from {files} file{'s' if files > 1 else ''}",
        "tensors": f"{len(tensors):,}{not_used}",
        "  routed": _types([tensor for tensor in tensors if len(tensor.shape) == 3]),
        "  others": _types(
            [tensor for tensor in tensors if len(tensor.shape) < 3 and tensor not in tables]
        ),
    }
    if tables:
        lines["  Engram"] = f"{_types(tables)}, which can stay on the disk"
    return "".join(f"{label:<9} {text}\n" for label, text in lines.items())


def _types(tensors: Sequence[TensorInfo]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.format.name] += tensor.nbytes
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.most_common())


def _check_values(checkpoint: Checkpoint, tensors: Sequence[TensorInfo]) -> None:
    from finback.weights.inspection import find_faults

    with progress_bars() as progress:
        faults = list(find_faults(tensors, checkpoint.config.experts, progress))
    for fault in faults:
        show(f"FAULT     {fault}\n")
    if faults:
        raise ModelFileError(
            f"{checkpoint.path} is damaged, in {len(faults):,} of its {len(tensors):,} tensors. "
            "Delete it and download it again."
        )
    show("ok        every tensor has its shape, and every scale and expert id is valid\n")


def _check_running(args: argparse.Namespace, checkpoint: Checkpoint, cases: Sequence[Case]) -> int:
    from finback.evaluation.report import CheckResult, bug_report
    from finback.evaluation.trial import Trial

    results = []
    with load_model(args) as model:
        if cases:
            try:
                _check_answers(model, cases, args.min_agreement)
            except ModelFileError as error:  # the other checks may tell its causes apart
                results.append(CheckResult("answers", "FAULT", str(error)))
        with progress_bars() as progress:
            for result in Trial(checkpoint, model, progress).run_and_close():
                results.append(result)
                if result.status == "FAULT":  # the rest may take minutes
                    log_line(str(result), "yellow")
    report = bug_report(checkpoint, model.placement, results)
    show(f"\nThe report, which can be pasted into a bug:\n\n{report}\n")
    return int(any(result.status == "FAULT" for result in results))


def _check_answers(model: Model, cases: Sequence[Case], min_agreement: float) -> None:
    from finback.evaluation.recorded import score_cases

    with progress_bars() as progress:
        scored, decode = score_cases(model, cases, progress), model.tokenizer.decode
    for each in scored:
        if misses := each.misses:
            recorded, chosen = (decode([ids[misses[0]]]) for ids in (each.case.answer, each.chosen))
            show(
                f"differs   {each.case.name!r:.60} at {len(misses)} of {len(each.chosen)} tokens, "
                f"first at {misses[0]}: recorded {recorded!r}, chose {chosen!r}\n"
            )
    total = sum(len(each.chosen) for each in scored)
    agreed = total - sum(len(each.misses) for each in scored)
    flawless = [each for each in scored if not each.misses]
    show(
        f"answers   top-1 agreement {agreed / total:.1%}: {agreed:,} of {total:,} tokens, "
        f"and {len(flawless)} of {len(scored)} answers throughout\n"
    )
    if 100 * agreed < min_agreement * total:
        raise ModelFileError(
            f"The agreement is below {min_agreement:g}%. The answers are another model's, "
            "or the weights are damaged, or finback computes wrongly on this device."
        )
