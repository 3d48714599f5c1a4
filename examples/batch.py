"""Answers a file of prompts, one on each line, and prints a line of JSON for each in their order.

    python examples/batch.py demo prompts.txt > answers.jsonl

Every request is started before any is read, so the engine batches as many as it has slots for.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import finback


def answer_all(model: finback.Model, prompts: list[str], **options: Any) -> Iterator[dict]:
    started: list[finback.Stream | finback.ContextLengthError] = []
    for prompt in prompts:
        try:
            started.append(model.chat([{"role": "user", "content": prompt}], **options))
        except finback.ContextLengthError as error:  # one long prompt must not end the batch
            started.append(error)
    for prompt, stream in zip(prompts, started, strict=True):
        if isinstance(stream, finback.ContextLengthError):
            yield {"prompt": prompt, "error": str(stream)}
        else:
            reply = finback.Reply.join(stream)
            yield {"prompt": prompt, "answer": reply.content, "finish_reason": stream.finish_reason}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answer a file of prompts in one batch.")
    parser.add_argument("model", help="a file, a folder, a pulled name or demo")
    parser.add_argument("prompts", type=Path, help="a UTF-8 file with a prompt on each line")
    parser.add_argument("--max-tokens", type=int, default=4096, help="thinking included")
    parser.add_argument("--temp", type=float, default=1.0, help="0 is greedy")
    args = parser.parse_args(argv)
    try:
        lines = args.prompts.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.prompts}: {error}")
    prompts = [line for line in lines if line.strip()]
    try:
        with finback.load(args.model) as model:
            options = {"max_tokens": args.max_tokens, "temperature": args.temp}
            for record in answer_all(model, prompts, **options):
                print(json.dumps(record), flush=True)
    except finback.FinbackError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
