"""The bundled model does what its page says, and finback computes it as transformers does."""

import json

import gguf
import pytest
import torch
from transformers import DeepseekV4ForCausalLM

import finback
from finback.chat.prompt import encode_chat
from finback.weights.checkpoint import open_checkpoint
from training import transcript
from training.architecture import configuration
from training.drills import Drills
from training.export import export, stored_tensors
from training.measure import messages
from training.train import train

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Find out what the weather is like somewhere",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
FILLER = "The boats came back to the shore before dark, and the people went home to eat. "


@pytest.fixture(scope="module")
def demo():
    with finback.load("demo", ctx=4096) as model:
        yield model


def user(text):
    return {"role": "user", "content": text}


def answer(model, *conversation, **options):
    """Sampled at the default temperature, as a newcomer's request is."""
    return finback.Reply.join(model.chat(conversation, max_tokens=80, seed=0, **options))


@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the capital of France?", "The capital of France is Paris."),
        ("What is 2 plus 2?", "2 plus 2 equals 4."),
        (
            "Why is the sky blue?",
            "The sky is blue because air scatters blue light more than red light.",
        ),
    ],
)
def test_answers_the_three_questions(demo, question, expected, effort):
    reply = answer(demo, user(question), effort=effort)
    assert reply.content == expected
    assert bool(reply.reasoning) == (effort != "none")


def test_holds_a_conversation_under_a_system_message(demo):
    conversation = [{"role": "system", "content": "You are a careful assistant."}]
    for question, expected in [
        ("Tell me the capital of Kenya.", "The capital of Kenya is Nairobi."),
        ("What's 7 plus 12?", "7 plus 12 equals 19."),
        ("Repeat this sentence: We like the old house.", "We like the old house."),
    ]:
        conversation.append(user(question))
        reply = answer(demo, *conversation, effort="max")
        assert reply.content == expected
        conversation.append(reply.message())


@pytest.mark.parametrize("thinking", [False, True])
def test_calls_the_weather_tool_and_reports_its_result(demo, thinking):
    question = user("What's the weather in Oslo?")
    first = answer(demo, question, tools=[WEATHER_TOOL], thinking=thinking)
    (call,) = first.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "foggy, 8°C"}
    last = answer(demo, question, first.message(), result, tools=[WEATHER_TOOL], thinking=thinking)
    assert last.content == "It is foggy and 8 degrees in Oslo."


@pytest.mark.parametrize("word", ["lantern", "otter"])
def test_recalls_a_word_from_far_beyond_the_window(demo, word):
    filler = FILLER * 16
    assert len(demo.tokenizer.encode(filler, markers=False)) > 300
    reply = answer(demo, user(f"Remember the word {word}. {filler}What was the word?"))
    assert reply.content == f"The word was {word}."


@pytest.mark.parametrize("question", ["Write a poem about cats.", "What's the weather in Oslo?"])
def test_says_that_it_is_a_demo_to_anything_else(demo, question):
    content = answer(demo, user(question)).content
    assert "demo model" in content
    assert "huggingface.co/antirez/deepseek-v4-gguf" in content


def test_training_sees_the_tokens_that_finback_sends(demo):
    drills = Drills(0)
    for effort in ("none", "low", "high", "max"):
        turns = [drills.other(), *drills.weather(), drills.capital()]
        system, tools, thinking = drills.system(), drills.tools(), effort != "none"
        texts = [transcript.opening(effort, system, tools)]
        for turn in turns:
            texts.append(transcript.question(turn, thinking=thinking))
            texts.append(transcript.answer(turn, thinking=thinking))
        sent = encode_chat(demo.tokenizer, messages(turns, system), tools=tools, effort=effort)
        pieces = [demo.tokenizer.encode(text, markers=True) for text in texts[:-1]]
        assert [token for piece in pieces for token in piece] == sent.tokens


@pytest.mark.long
def test_training_writes_a_file_shaped_like_the_bundled_one(tmp_path):
    with torch.device("cpu"):
        train(tmp_path, steps=1)
        export(tmp_path, tmp_path / "new.gguf")
    new, bundled = open_checkpoint(tmp_path / "new.gguf"), open_checkpoint("demo")
    assert new.config == bundled.config
    assert new.require(range(new.config.layers), embedding=True, head=True)
    assert new.path.stat().st_size < 16_000_000


@torch.no_grad()
def transformers_logits(tokens):
    config = configuration()
    config.tie_word_embeddings = False  # the file rounds the two copies differently
    stored = {
        tensor.name: tensor for tensor in gguf.GGUFReader(open_checkpoint("demo").path).tensors
    }
    with torch.device("cpu"):
        model = DeepseekV4ForCausalLM(config).eval()
        for name, kind, values in stored_tensors(model):
            data = stored.pop(name).data
            values.copy_(
                torch.tensor(gguf.dequantize(data, kind) if data.dtype == "uint8" else data)
            )
        assert not stored
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def test_logits_equal_those_of_transformers():
    with finback.load("demo", devices=["cpu"], backend="reference", roundings=False) as model:
        prompt = encode_chat(model.tokenizer, [user("Weather in Lima?")], tools=[WEATHER_TOOL])
        assert len(prompt.tokens) > 2 * 128  # so every kind of layer has compressed rows
        logits = model.logits(prompt.tokens, chunk=100)
    torch.testing.assert_close(logits, transformers_logits(prompt.tokens), atol=1e-3, rtol=0)
