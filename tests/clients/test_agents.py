"""Each coding agent, set up as docs/clients.md says, reads a file through a tool call.

The server is the real one, with DeepSeek's vocabulary. Only the model's tokens are scripted.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from support.dsml import block
from support.scripted import scripted_model
from support.serving import server_thread
from support.vocabularies import EOS, real_tokenizer

pytestmark = pytest.mark.clients

GUIDE = Path(__file__).parents[2] / "docs" / "clients.md"
CTX = 131072  # as in the guide
KEY = "dummy"
TASK = "Which word is in note.txt?"
WORD = "quokka-4471"
ANSWER = f"The word is {WORD}."


class Session:
    """Plays a model that makes one call, and can answer only from that call's result."""

    def __init__(self, url, stage, folder):
        self.url, self.folder = url, folder
        self.call = None
        self.prompts = []
        self._stage = stage
        stage.script = self._reply

    def setup(self, agent):
        """The first block of code under the agent's heading in the guide."""
        pattern = rf"^## {agent}\n.*?^```\w+\n(.*?)^```"
        lines = re.search(pattern, GUIDE.read_text(), re.DOTALL | re.MULTILINE)[1]
        return lines.replace("http://127.0.0.1:8000", self.url)

    def check(self):
        """The second prompt extends the first and its reply, so the prefix cache hits."""
        first, second = self.prompts
        assert second.startswith(f"{first}Let me look.</think>{block(self.call)}{EOS}")
        last = self._stage.served[-1]
        results_at = len(real_tokenizer().encode(second.rpartition(EOS)[0] + EOS, markers=True))
        assert real_tokenizer().decode(last.prompt) == second
        assert last.cached >= results_at - 128

    def _reply(self, tokens):
        tokenizer = real_tokenizer()
        prompt = tokenizer.decode(tokens)
        if f'{{"name": "{self.call[0]}"' not in prompt:  # a side request, such as for a title
            reply = "A note"
        else:
            self.prompts.append(prompt)
            if "<tool_result>" not in prompt:
                reply = block(self.call)
            else:
                result = prompt.rpartition("<tool_result>")[2]
                reply = ANSWER if WORD in result else f"The tool said: {result}"
        thought = "Let me look.</think>" if prompt.endswith("<think>") else ""
        return tokenizer.encode(thought + reply, markers=True)


@pytest.fixture
def session(run, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "note.txt").write_text(f"{WORD}\n")
    model, stage = scripted_model(real_tokenizer().vocabulary, ctx=CTX, cache=True)
    with server_thread(model, KEY) as url:
        yield Session(url, stage, folder)


def test_claude_code(run, session):
    session.call = ("Read", {"file_path": str(session.folder / "note.txt")})
    variables = dict(re.findall(r"^export (\w+)=(\S+)", session.setup("Claude Code"), re.MULTILINE))
    variables |= {"ANTHROPIC_AUTH_TOKEN": KEY, "DISABLE_AUTOUPDATER": "1", "DISABLE_TELEMETRY": "1"}
    arguments = ["--print", TASK, "--output-format", "json"]
    output = run("node_modules/.bin/claude", *arguments, folder=session.folder, **variables)
    report = json.loads(output)
    assert report["result"] == ANSWER
    assert [model["contextWindow"] for model in report["modelUsage"].values()] == [CTX]
    session.check()


@pytest.mark.parametrize("names_the_model", [True, False])
def test_codex(run, session, tmp_path, names_the_model):
    lines = session.setup("Codex")
    session.call = ("exec_command", {"cmd": "cat note.txt"})
    if not names_the_model:  # it then offers the tools of OpenAI's latest model
        lines = lines.replace('model = "finback"\n', "")
        script = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
        session.call = ("functions__exec", {"input": script})
    settings = tmp_path / "home" / ".codex" / "config.toml"
    settings.parent.mkdir()
    settings.write_text(lines)
    quiet = ["check_for_update_on_startup", "analytics.enabled", "feedback.enabled"]
    arguments = ["exec", "--skip-git-repo-check", *(f"--config={key}=false" for key in quiet), TASK]
    path = f"{Path(shutil.which('node')).parent}:{os.defpath}"
    variables = {"FINBACK_CLIENT_KEY": KEY, "PATH": path}
    output = run("node_modules/.bin/codex", *arguments, folder=session.folder, **variables)
    assert output.strip() == ANSWER
    session.check()


def test_opencode(run, session):
    session.call = ("read", {"filePath": str(session.folder / "note.txt")})
    (session.folder / "opencode.json").write_text(session.setup("opencode"))
    quiet = ["AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH"]
    variables = {"FINBACK_CLIENT_KEY": KEY, **{f"OPENCODE_DISABLE_{name}": "1" for name in quiet}}
    output = run("node_modules/.bin/opencode", "run", TASK, folder=session.folder, **variables)
    assert ANSWER in output
    session.check()
