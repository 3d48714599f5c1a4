"""Prompts and token ids against DeepSeek's reference encoder, tokenizer and hosted API."""

import json

import deepseek_recipe as recipe
import pytest

from finback.chat.prompt import encode_chat
from finback.server.openai.chat_request import ChatRequest
from support.vocabularies import EOS, SYSTEM, real_tokenizer_json


def records(path):
    found = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert found
    return found


def test_token_ids(real, vectors):
    for case in records(vectors / "chat/tokens.jsonl"):
        assert real.encode(case["text"], markers=True) == case["ids"], case["id"]
        assert real.encode(case["text"], markers=False) == case["ids_plain"], case["id"]
        assert real.decode(case["ids"]) == real.decode(case["ids_plain"]) == case["text"]


def test_prompts(real, vectors):
    for case in records(vectors / "chat/prompts.jsonl"):
        tokens = ChatRequest.read(case["request"]).conversation().prompt(real).tokens
        assert real.decode(tokens) == case["prompt"], case["id"]
        assert tokens == case["token_ids"], case["id"]


def test_v41_has_the_same_token_ids_though_its_markers_are_typed_as_ordinary(real_v41, vectors):
    for case in records(vectors / "chat/tokens.jsonl"):
        assert real_v41.encode(case["text"], markers=True) == case["ids"], case["id"]
        assert real_v41.encode(case["text"], markers=False) == case["ids_plain"], case["id"]


def test_prompts_of_v41_are_those_of_deepseeks_library(real_v41, vectors):
    """The vectors hold only V4's prompts, so the library converts and encodes their requests."""
    document = real_tokenizer_json().replace("<｜place▁holder▁no▁799｜>", SYSTEM)
    encoding = recipe.DeepseekV41Encoding().with_tokenizer(recipe.Tokenizer.from_str(document))
    for case in records(vectors / "chat/prompts.jsonl"):
        body = recipe.ChatCompletionRequest({**case["request"], "model": "DeepSeek-V4.1-Flash"})
        expected = encoding.encode(body.convert(recipe.ConversionOptions()).conversation)
        prompt = ChatRequest.read(case["request"]).conversation().prompt(real_v41)
        assert prompt.tokens == expected, case["id"]


def test_prompts_on_which_deepseeks_two_encoders_differ(real, vectors):
    for case in records(vectors / "chat/disputed.jsonl"):
        text = real.decode(ChatRequest.read(case["request"]).conversation().prompt(real).tokens)
        assert text in (case["prompt_reference"], case["prompt_recipe"]), case["id"]


@pytest.mark.parametrize("number", [1, 2])
def test_release_conversations(real, vectors, number):
    """Each vector is the prompt for its last turn, then that turn as the model would write it."""
    given = json.loads((vectors / f"encoding/test_input_{number}.json").read_bytes())
    request = given if isinstance(given, dict) else {"messages": given}
    *history, last = request["messages"]
    prompt = encode_chat(real, history, tools=request.get("tools"), effort="low")
    turn = f"{last['reasoning_content']}</think>{last['content']}{EOS}"
    expected = (vectors / f"encoding/test_output_{number}.txt").read_bytes().decode()
    assert real.decode(prompt.tokens) + turn == expected


def test_prompt_lengths_that_the_hosted_api_billed(real, vectors):
    folder = vectors / "official-api"
    billed = [
        (r["prompt"], r["prompt_tokens"]) for r in records(folder / "continuations-0731.jsonl")
    ]
    for path in folder.glob("*/*.official.json"):
        record = json.loads(path.read_bytes())
        billed.append((record["prompt"], record["usage"]["prompt_tokens"]))
    assert len(billed) == 110
    for text, count in billed:
        prompt = encode_chat(real, [{"role": "user", "content": text}], thinking=False)
        assert len(prompt.tokens) == count, text[:80]


def test_texts_that_the_hosted_api_returned(real, vectors):
    for case in records(vectors / "official-api/continuations-0731.jsonl"):
        assert real.decode(case["token_ids"]) == case["text"], case["id"]
