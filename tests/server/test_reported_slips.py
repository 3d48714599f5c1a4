"""Slips in tool markup from public bug reports, through the server in each protocol."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from support.dsml import block
from support.protocols import PROTOCOLS

REPORTS = Path(__file__).parents[1] / "data" / "reports"
SLIPS = [
    "json-body",
    "misspelt-closer",
    "phantom-call",
    "second-think-end",
    "self-closing-invoke",
    "short-invoke-closer",
    "stray-closers",
    "unclosed-parameter",
    "wrapped-arguments",
    "wrapper-leak",
]


@pytest.fixture(params=PROTOCOLS)
def client(request, server):
    with closing(request.param(server)) as client:
        yield client


def load(name):
    case = json.loads((REPORTS / f"{name}.json").read_text(encoding="utf-8"))
    tools = [
        tool
        if "function" in tool
        else {"function": {"name": tool["name"], "parameters": tool["input_schema"]}}
        for tool in case["request"]["tools"]
    ]
    return case, tools


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", SLIPS)
def test_a_reported_slip_gives_what_the_model_meant(client, name, stream):
    case, tools = load(name)
    client.server.says(case["model_says"])
    answer = client.ask(case["request"]["messages"], tools=tools, stream=stream)
    expected = case["expect"]
    # The client gives None for the empty input of a whole message.
    calls = [[tool, arguments or {}] for tool, arguments in answer.calls]
    assert (calls, answer.end) == (expected["calls"], expected["end"])
    assert answer.content == expected.get("content", answer.content)
    assert all(text in answer.content for text in expected.get("content_has", []))
    assert not any(text in answer.content for text in expected.get("content_lacks", []))


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_turns_out_ambiguous_cannot_run(client, stream):
    _, tools = load("unclosed-parameter")
    written = block(("shell", {"command": "make", "folder": "api"}))
    client.server.says("</think>", written.replace("</｜DSML｜parameter>\n", "", 1))
    answer = client.ask(tools=tools, stream=stream)
    assert (answer.calls, answer.content) == ([("shell", None)], "")
    assert answer.end == "length"
