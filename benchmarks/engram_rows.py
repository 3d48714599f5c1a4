"""Measure how fast a V4.1 file's Engram rows come from its disk, and the prefill that this allows.

    python benchmarks/engram_rows.py MODEL

The rows are random, so none repeats and no cache helps. Real text repeats many of its n-grams.
"""

import argparse
import statistics
import time

import numpy as np

from finback.stage.engram.reader import RowReader
from finback.weights.checkpoint import open_checkpoint

DECODES = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a V4.1 model, on the disk to measure")
    parser.add_argument("--tokens", type=int, default=8192, help="of the prompt (default: 8192)")
    args = parser.parse_args()
    checkpoint, random = open_checkpoint(args.model), np.random.default_rng(0)
    if checkpoint.config.engram is None:
        parser.error("this model has no Engram tables")
    columns = [len(table.primes) for table in checkpoint.config.engram.tables]
    tables = checkpoint.require_tables(range(checkpoint.config.layers))

    with RowReader(tables) as reader:

        def seconds(index: int, tokens: int) -> float:
            table, count = tables[index], tokens * columns[index]
            numbers = np.sort(random.integers(table.shape[0], size=count, dtype=np.int32))
            started = time.perf_counter()
            reader.read_rows(table, numbers)
            return time.perf_counter() - started

        before = time.process_time()
        prompt = sum(seconds(index, args.tokens) for index in range(len(tables)))
        busy = time.process_time() - before
        decode = statistics.median(seconds(0, 1) for _ in range(DECODES))
        through = "the page cache" if reader.refused else "direct reads"
    rows = args.tokens * sum(columns)
    print(f"{rows / prompt:,.0f} rows/s by {through}, at {1e6 * busy / rows:.1f} µs of CPU a row")
    print(f"That allows a prefill of {args.tokens / prompt:,.0f} tokens/s")
    print(f"A decoded token's {columns[0]} rows of one table take {1e6 * decode:,.0f} µs")


if __name__ == "__main__":
    main()
