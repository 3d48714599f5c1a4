"""Measure a text's perplexity, and a model's distance from another."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import IO, TYPE_CHECKING

from finback.cli.flags import LOADING_FLAGS, add_model_flags, load_model, load_options, model_path
from finback.cli.terminal import note, progress_bars, show
from finback.core.errors import OptionError
from finback.core.units import format_bytes
from finback.core.user_input import expand_home, path_name, positive
from finback.planner.options import Options

if TYPE_CHECKING:
    from finback.evaluation.corpus import Corpus
    from finback.weights.checkpoint import Checkpoint

DEFAULT_CTX = 4096  # fixed, since figures compare only at one size
MIN_CTX = 3  # a token of the text, one before it and one after
DEFAULT_SCRATCH = "/var/tmp"  # /tmp is often in RAM

_LINES = {
    "tokens": ("tokens", ","),
    "perplexity": ("perplexity", ",.4f"),
    "against_perplexity": ("baseline's perplexity", ",.4f"),
    "kl_mean": ("mean KL divergence", ".6f"),
    "top1_agreement": ("top-1 agreement", ".2%"),
}
_UNUSED = {"draft", "speculation", "prefix_cache", "kv_ram", "kv_disk_dir", "kv_disk_space_mb"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The text is read in prompts of --ctx tokens, which is {DEFAULT_CTX} here."
    add_model_flags(parser, LOADING_FLAGS - _UNUSED)
    parser.usage = "%(prog)s MODEL --text FILE [options]"
    parser.set_defaults(ctx=DEFAULT_CTX, speculation=False, prefix_cache=False)
    parser.add_argument(
        "--text", type=path_name, required=True, metavar="FILE", help="the text to score"
    )
    parser.add_argument(
        "--against",
        type=path_name,
        metavar="MODEL",
        help="a baseline, such as a larger quantisation, to measure the distance from",
    )
    parser.add_argument(
        "--max-tokens", type=positive, metavar="N", help="score only the text's first N tokens"
    )
    parser.add_argument(
        "--scratch-dir",
        type=path_name,
        default=DEFAULT_SCRATCH,
        metavar="DIR",
        help=f"where the tokens and the baseline's log-probabilities wait ({DEFAULT_SCRATCH})",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def execute(args: argparse.Namespace) -> int:
    from finback.chat.tokenizer import Tokenizer
    from finback.evaluation.corpus import Corpus
    from finback.weights.checkpoint import open_checkpoint

    if args.ctx < MIN_CTX:
        raise OptionError(f"--ctx must be {MIN_CTX} or more, not {args.ctx}.")
    checkpoint = open_checkpoint(model_path(args))
    with _scratch_file(args.scratch_dir) as store:
        corpus = Corpus(args.text, Tokenizer(checkpoint.vocabulary), store, args.max_tokens)
        scores = _compare(args, checkpoint, corpus) if args.against else _score(args, corpus)
    figures = {"tokens": corpus.tokens, **scores}
    if args.json:
        show(json.dumps(figures) + "\n")
    else:
        lines = ((*line, figures[key]) for key, line in _LINES.items() if key in figures)
        show("".join(f"{label:<22} {value:{form}}\n" for label, form, value in lines))
    return 0


def _score(args: argparse.Namespace, corpus: Corpus) -> dict[str, float]:
    from finback.evaluation.scores import perplexity

    with load_model(args) as model, progress_bars() as progress:
        return {"perplexity": perplexity(model, corpus, progress)}


def _compare(args: argparse.Namespace, checkpoint: Checkpoint, corpus: Corpus) -> dict[str, float]:
    from finback.evaluation.scores import distance, record_baseline

    options = Options(**load_options(args))
    _refuse_early(args, options, checkpoint, corpus)
    with _scratch_file(args.scratch_dir) as file:
        with load_model(args, args.against) as baseline, progress_bars() as progress:
            against_perplexity = record_baseline(baseline, corpus, file, progress)
        if options.wants_workers and options.worker_count != len(options.worker_programs):
            note(f"Now start the workers again, with {model_path(args)}.", "yellow")
        with load_model(args) as model, progress_bars() as progress:
            found = distance(model, corpus, file, progress)
    return {**asdict(found), "against_perplexity": against_perplexity}


def _refuse_early(
    args: argparse.Namespace, options: Options, checkpoint: Checkpoint, corpus: Corpus
) -> None:
    """Raise now for what would otherwise fail once the baseline has run, perhaps for an hour."""
    from finback.evaluation.scores import baseline_bytes
    from finback.planner.preflight import place
    from finback.weights.checkpoint import open_checkpoint

    tokens = checkpoint.vocabulary.tokens
    if open_checkpoint(args.against).vocabulary.tokens != tokens:
        raise OptionError(f"--against {args.against} has another vocabulary than the model.")
    needed = baseline_bytes(corpus.tokens, len(tokens))
    if needed > (free := shutil.disk_usage(expand_home(args.scratch_dir)).free):
        raise OptionError(
            f"The baseline's log-probabilities for {corpus.tokens:,} tokens take "
            f"{format_bytes(needed)}, and {args.scratch_dir} has {format_bytes(free)} free. Pass "
            "fewer --max-tokens, or another --scratch-dir."
        )
    if not options.wants_workers:
        place(checkpoint, options)


@contextmanager
def _scratch_file(folder: str) -> Iterator[IO[bytes]]:
    """A file with no name, so that nothing is left behind however the process ends."""
    try:
        file = tempfile.TemporaryFile(dir=expand_home(folder))  # noqa: SIM115
    except OSError as error:
        raise OptionError(f"Cannot write in --scratch-dir {folder}: {error.strerror}.") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # a full disk would fail the last flush, and hide the first error
            file.close()
