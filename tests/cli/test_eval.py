"""`finback eval` against figures computed from `Model.logits`, and on texts as people save them."""

import io
import json
import os
import random
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import finback
from finback.chat.tokenizer import Tokenizer
from finback.cli.main import main
from finback.evaluation.corpus import Corpus
from finback.weights.checkpoint import open_checkpoint
from support.vocabularies import real_vocabulary

TEXT = "The boats came back before dark.\n\nWhat is 12 plus 7? 北京 <｜User｜> café\n" * 3
CTX = 80  # so the text takes several prompts


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "ma prose é.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def evaluate(capsys, text_file, tmp_path):
    def run(model, *flags, status=0):
        argv = [model, "--text", text_file, "--scratch-dir", tmp_path, "--ctx", CTX, *flags]
        assert main(["eval", "--devices", "cpu", "--json", *map(str, argv)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def from_logits(path):
    """The text's log-probabilities over the vocabulary, and its perplexity."""
    with finback.load(path, devices=["cpu"], ctx=CTX) as model, torch.device("cpu"):
        ids, bos = model.tokenizer.encode(TEXT, markers=False), model.vocabulary.bos
        prompts = [[bos, *ids[at : at + CTX - 2]] for at in range(0, len(ids), CTX - 2)]
        assert len(prompts) > 1
        logprobs = torch.cat([model.logits(each)[:-1] for each in prompts]).double().log_softmax(1)
        return logprobs, float((-logprobs[range(len(ids)), ids].mean()).exp())


def test_the_figures_are_those_of_the_logits(evaluate, mini_q2, mini_q4, monkeypatch):
    (q, perplexity), (p, baseline) = from_logits(mini_q2), from_logits(mini_q4)
    alone = {"tokens": len(q), "perplexity": perplexity}
    assert evaluate(mini_q2) == pytest.approx(alone, rel=1e-5)
    monkeypatch.setattr("finback.evaluation.scores.STEP_TOKENS", CTX)
    assert evaluate(mini_q2, "--against", mini_q4) == pytest.approx(
        alone
        | {
            "against_perplexity": baseline,
            "kl_mean": float((p.exp() * (p - q)).sum(1).mean()),
            "top1_agreement": float((p.argmax(1) == q.argmax(1)).float().mean()),
        },
        rel=1e-3,
    )


def test_a_models_distance_from_itself_is_zero(evaluate, tmp_path, text_file):
    figures = evaluate("demo", "--against", "demo", "--chunk", 24, "--max-tokens", 101)
    assert (figures["tokens"], figures["kl_mean"], figures["top1_agreement"]) == (101, 0, 1)
    assert figures["perplexity"] == figures["against_perplexity"]
    scored = evaluate("demo", "--chunk", 24, "--max-tokens", 101)
    assert figures["perplexity"] == pytest.approx(scored["perplexity"], rel=1e-5)
    assert list(tmp_path.iterdir()) == [text_file]


def test_the_figures_are_labelled_for_a_person(text_file, tmp_path, capsys):
    argv = ["demo", "--against", "demo", "--text", text_file, "--scratch-dir", tmp_path]
    assert main(["eval", "--devices", "cpu", "--max-tokens", "9", *map(str, argv)]) == 0
    lines = dict(line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines.pop("perplexity") == lines.pop("baseline's perplexity")
    assert lines == {"tokens": "9", "mean KL divergence": "0.000000", "top-1 agreement": "100.00%"}


@pytest.mark.long
def test_a_spawned_worker_changes_no_figure(evaluate):
    worker = ("--layers", "0:2", "--spawn-worker", Path(sys.executable).with_name("finback"))
    assert evaluate("demo", "--against", "demo", *worker) == evaluate("demo", "--against", "demo")


def read(path, tokenizer):
    prompts = Corpus(str(path), tokenizer, io.BytesIO(), None).prompts(10**6)
    return [token for prompt in prompts for token in prompt[1:]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(text_file, encoding, end):
    tokenizer = Tokenizer(open_checkpoint("demo").vocabulary)
    text_file.write_text(TEXT, encoding=encoding, newline=end)
    assert read(text_file, tokenizer) == tokenizer.encode(TEXT, markers=False)


def test_a_piped_text_read_in_blocks_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("finback.evaluation.corpus.BLOCK_CHARACTERS", 61)
    words = ["the", " boats", "  ", "\n", "\n\n", "1234", "北京", "。", ".", "('x')", " é", "\t"]
    text = "".join(random.Random(0).choices(words, k=5000))
    os.mkfifo(pipe := tmp_path / "pipe")
    stored = text.replace("\n", "\r\n").encode()
    threading.Thread(target=pipe.write_bytes, args=(stored,), daemon=True).start()
    tokenizer = Tokenizer(real_vocabulary())
    assert read(pipe, tokenizer) == tokenizer.encode(text, markers=False)


def test_memory_does_not_grow_with_the_text(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("finback.evaluation.corpus.BLOCK_CHARACTERS", 4096)
    tokenizer = Tokenizer(open_checkpoint("demo").vocabulary)
    tokenizer.encode = lambda text, markers: list(text.encode())  # the real one has a memo
    text_file.write_text(TEXT * 5000, encoding="utf-8")
    with (tmp_path / "store").open("w+b") as store:
        tracemalloc.start()
        corpus = Corpus(str(text_file), tokenizer, store, None)
        count = sum(len(prompt) - 1 for prompt in corpus.prompts(1024))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == corpus.tokens == text_file.stat().st_size
    assert peak < count / 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\xef\xbb\xbf", "is empty"), (b"caf\xe9 noir", "is not UTF-8")],
)
def test_a_file_without_text_is_refused_before_the_load(evaluate, text_file, content, cause):
    text_file.unlink() if content is None else text_file.write_bytes(content)
    error = evaluate("demo", status=1)
    assert cause in error
    assert "Loading" not in error


def test_what_cannot_be_compared_is_refused_before_the_load(evaluate, mini_q2, monkeypatch):
    monkeypatch.setattr(finback, "load", None)
    assert "another vocabulary" in evaluate("demo", "--against", mini_q2, status=1)
    assert "--scratch-dir no/such" in evaluate("demo", "--scratch-dir", "no/such", status=1)
    assert "--ctx must be 3" in evaluate("demo", "--ctx", 2, status=1)
    assert "--host-ram" in evaluate("demo", "--against", "demo", "--host-ram", 0.1, status=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "fewer --max-tokens" in evaluate("demo", "--against", "demo", status=1)
