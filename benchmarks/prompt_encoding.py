"""CPU time from a Messages request's body to its tokens, for an agent's history of 131,072.

    PYTHONPATH=tests python benchmarks/prompt_encoding.py

It uses DeepSeek's vocabulary, as the tests do, and Python's own library as the tools' results.
"""

import json
import sysconfig
import time
from pathlib import Path

from finback.chat.tokenizer import Tokenizer
from finback.server.anthropic.messages_request import MessagesRequest
from finback.server.http.body import read_json
from support.vocabularies import real_tokenizer

TOKENS = 131_072
CALL_TOKENS = 55  # about what a call and its markup add to a result


def request(results: list[str]) -> bytes:
    messages: list[object] = [{"role": "user", "content": "Read the library."}]
    for number, text in enumerate(results):
        call = {"type": "tool_use", "id": f"c{number}", "name": "read", "input": {"part": number}}
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": text}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    tools = [{"name": "read", "input_schema": {"type": "object"}}]
    return json.dumps({"messages": messages, "tools": tools}).encode()


def timed(tokenizer: Tokenizer, body: bytes) -> tuple[int, float]:
    begun = time.thread_time()
    prompt = MessagesRequest.read(read_json(body)).conversation(tokenizer.format).prompt(tokenizer)
    return len(prompt.tokens), time.thread_time() - begun


def main() -> None:
    real = real_tokenizer()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    source = real.encode("".join(path.read_text() for path in files), markers=False)
    print("calls   tokens   first (s)   again (s, median of 5)")
    for calls in (1, 100, 1000):
        size = TOKENS // calls - CALL_TOKENS
        body = request([real.decode(source[n * size : (n + 1) * size]) for n in range(calls)])
        tokenizer = Tokenizer(real.vocabulary)
        tokens, first = timed(tokenizer, body)
        again = sorted(timed(tokenizer, body)[1] for _ in range(5))[2]
        print(f"{calls:5} {tokens:8} {first:11.3f} {again:11.3f}")


if __name__ == "__main__":
    main()
