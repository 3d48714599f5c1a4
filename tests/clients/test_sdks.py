"""SDKs that rely on stored responses each finish two turns, with a tool call in both.

The server is the real one, with DeepSeek's vocabulary. Only the model's tokens are scripted.
"""

import json
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from support.dsml import block
from support.scripted import scripted_model
from support.serving import server_thread
from support.vocabularies import EOS, real_tokenizer

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("mode", ["whole", "stream"])]

PROGRAMS = Path(__file__).with_name("programs")
KEY = "dummy"
ANSWERS = ["Sleet in Oslo.", "Sleet in Bergen."]


def reply(tokens):
    """Calls the tool for the city in a question, and repeats a tool's result."""
    tokenizer = real_tokenizer()
    said = tokenizer.decode(tokens).rpartition("<｜User｜>")[2].partition("<｜Assistant｜>")[0]
    if said.startswith("<tool_result>"):
        text = "It is back.</think>" + said.removeprefix("<tool_result>").partition("<")[0]
    else:
        text = "Let me look.</think>" + block(("weather", {"city": said}))
    return tokenizer.encode(text, markers=True)


@pytest.fixture
def variables(run):
    """Yields an SDK's environment, then checks that each prompt extended the last and its reply."""
    tokenizer = real_tokenizer()
    model, stage = scripted_model(tokenizer.vocabulary)
    stage.script = reply
    with server_thread(model, KEY) as url:
        yield {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY}
    assert len(stage.served) == 4
    for before, after in pairwise(stage.served):
        expected = tokenizer.decode(before.prompt + reply(before.prompt)) + EOS
        assert tokenizer.decode(after.prompt).startswith(expected)


def test_vercel_ai_sdk(run, variables, mode):
    installed = Path(sys.prefix) / "clients" / "vercel"
    output = run(shutil.which("node"), PROGRAMS / "vercel.mjs", installed, mode, **variables)
    assert json.loads(output) == [{"text": text, "reasoning": "It is back."} for text in ANSWERS]


def test_openai_agents_sdk(run, variables, mode):
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    output = run("openai-agents/bin/python", PROGRAMS / "openai_agents.py", mode, **variables)
    assert json.loads(output) == ANSWERS
