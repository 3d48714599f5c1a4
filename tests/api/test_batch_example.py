"""examples/batch.py answers a file of prompts, in their order and in one batch."""

import json

import finback
from examples import batch
from support.cluster import ANSWERS


def test_it_answers_every_line_and_starts_all_before_it_reads_any(tmp_path, capsys, monkeypatch):
    load, join, started = finback.load, finback.Reply.join, []
    chat = finback.Model.chat

    def counted(model, *arguments, **options):
        started.append(arguments)
        return chat(model, *arguments, **options)

    def join_once_all_have_started(stream):
        assert len(started) == len(ANSWERS) + 1
        return join(stream)

    monkeypatch.setattr(finback, "load", lambda name: load(name, devices=["cpu"], ctx=256))
    monkeypatch.setattr(finback.Model, "chat", counted)
    monkeypatch.setattr(finback.Reply, "join", join_once_all_have_started)
    (tmp_path / "prompts").write_text("\n".join(["long " * 300, "", *ANSWERS, ""]))
    batch.main(["demo", str(tmp_path / "prompts"), "--temp", "0"])
    too_long, *records = map(json.loads, capsys.readouterr().out.splitlines())
    assert "256" in too_long["error"]
    assert records == [
        {"prompt": prompt, "answer": answer, "finish_reason": "stop"}
        for prompt, answer in ANSWERS.items()
    ]
