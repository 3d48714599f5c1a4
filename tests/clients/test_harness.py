"""lm-evaluation-harness scores the demo model through the server as `Model.logits` does."""

import json

import pytest

import finback
from support.serving import server_thread
from support.vocabularies import BOS

pytestmark = pytest.mark.clients

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Norway": "Oslo"}
# After the full stop the model samples its end-of-sequence token, which must not shift the sums.
CHOICES = [f" {city}." for city in CAPITALS.values()]


def question(country):
    turn = f"{BOS}<｜User｜>What is the capital of {country}?<｜Assistant｜></think>"
    return f"{turn}The capital of {country} is"


def likelihood(model, context, choice):
    start = len(model.tokenizer.encode(context, markers=True))
    tokens = model.tokenizer.encode(context + choice, markers=True)
    logprobs = model.logits(tokens).log_softmax(-1)
    return sum(logprobs[at - 1, tokens[at]].item() for at in range(start, len(tokens)))


def test_its_likelihoods_are_the_models(run, tmp_path, decode_once):
    rows = [{"text": question(country), "gold": at} for at, country in enumerate(CAPITALS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": CHOICES,
        "doc_to_target": "gold",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "capitals.yaml").write_text(json.dumps(task))

    model = finback.load("demo", ctx=512, backend="reference", roundings=False)
    with server_thread(model) as url:
        options = f"model=demo,base_url={url}/v1/completions,tokenizer_backend=remote"
        run(
            "harness/bin/lm_eval",
            *("--model", "local-completions", "--model_args", options, "--batch_size", 4),
            *("--include_path", "tasks", "--tasks", "capitals"),
            *("--log_samples", "--output_path", "out"),
            HF_HUB_OFFLINE="1",
            HF_HUB_DISABLE_TELEMETRY="1",
        )
        expected = [likelihood(model, row["text"], choice) for row in rows for choice in CHOICES]

    (samples,) = tmp_path.glob("out/**/samples_*.jsonl")
    samples = [json.loads(line) for line in samples.read_text().splitlines()]
    found = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    assert found == pytest.approx(expected, abs=1e-3)
    assert [sample["acc"] for sample in samples] == [1] * len(rows)
