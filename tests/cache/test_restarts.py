"""The demo model, resumed from what another server left on disk."""

import re
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
FILLER = "We like the old house. "
RECALLED = "The word was lantern."


def question(sentences):
    content = f"Remember the word lantern. {FILLER * sentences}What was the word?"
    return [{"role": "user", "content": content}]


def ask(clients, sentences):
    request = {"messages": question(sentences), "temperature": 0, "reasoning_effort": "none"}
    answer = clients.http.post("/v1/chat/completions", json=request).json()
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["message"]["content"], cached


@pytest.mark.long
def test_a_server_killed_in_a_write_keeps_its_whole_segments_and_sigterm_loses_none(tmp_path):
    import httpx

    from support.serving import Clients, server_process

    flags = ["--devices", "cpu", "--ctx", "1024", "--kv-disk-dir", str(tmp_path)]
    command = [sys.executable, "-m", "support.dying_server", "serve", "demo", "--port", "0", *flags]
    with subprocess.Popen(command, cwd=TESTS, stderr=subprocess.PIPE, text=True) as dying:
        try:
            addresses = (re.search(r"at (http://127\S+)\n", line) for line in dying.stderr)
            with closing(Clients(next(filter(None, addresses))[1])) as clients:
                assert ask(clients, 22) == (RECALLED, 0)
                with suppress(httpx.TransportError):
                    ask(clients, 44)
            assert dying.wait(60) == -signal.SIGKILL
        finally:
            dying.kill()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".partial", ".safetensors"]

    with server_process("demo", *flags) as clients:
        assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]
        assert ask(clients, 44) == (RECALLED, 128)
    with server_process("demo", *flags) as clients:
        assert ask(clients, 44) == (RECALLED, 384)
