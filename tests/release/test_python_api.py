"""The names, keywords, defaults and results of the `finback` package."""

import dataclasses
import inspect

import pytest

import finback
from release.pins import assert_kept

HELLO = [{"role": "user", "content": "Hello"}]
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__", "__aiter__", "__anext__"}


@pytest.fixture(scope="module")
def model():
    with finback.load("demo", devices=["cpu"], ctx=256) as model:
        yield model


def parameters(name, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            continue
        default = "" if each.default is each.empty else f"={each.default!r}"
        default = "=..." if default and each.name == "progress" else default  # an internal function
        yield f"{name}({each.name}{default})"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({each.name}) is argument {index}"


def members(name, value):
    for member in dir(value):
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif member[0] != "_":
            yield f"{name}.{member}"
            if inspect.ismethod(method := getattr(value, member)):
                yield from parameters(f"{name}.{member}", method)


def test_the_exports():
    exports = {name: getattr(finback, name) for name in finback.__all__}
    facts = [*exports, *parameters("load", finback.load)]
    for name, each in exports.items():
        assert callable(each)
        if dataclasses.is_dataclass(each):
            facts += parameters(name, each)
        elif inspect.isclass(each) and issubclass(each, Exception):
            facts += [f"{name} is caught as {base.__name__}" for base in each.__mro__[1:-2]]
    assert_kept("python-exports", facts)


def test_the_members_of_a_model_and_its_results(model):
    stream = model.chat(HELLO, max_tokens=1)
    reply, generation = finback.Reply.join(stream), model.submit([9], max_tokens=1, ignore_eos=True)
    (token,) = generation
    results = {
        "Model": model,
        "Stream": stream,
        "Generation": generation,
        "Token": token,
        "Reply": reply,
        "ToolCall": finback.ToolCall("1", "look", "{}"),
    }
    assert all(isinstance(each, getattr(finback, name)) for name, each in results.items())
    results |= {
        "tokenizer": model.tokenizer,
        "vocabulary": model.vocabulary,
        "placement": model.placement,
        "placement.capacity": model.placement.capacity,
        "placement.stages[]": model.placement.stages[0],
        "stats()": model.stats(),
        "expert_report()": model.expert_report(),
    }
    assert_kept("python-members", [fact for each in results.items() for fact in members(*each)])
    assert model.tokenizer.decode(model.tokenizer.encode("Hello", markers=False)) == "Hello"


@pytest.mark.parametrize(("method", "prompt"), [("chat", HELLO), ("generate", "Hello")])
def test_the_options_that_no_signature_lists(model, method, prompt):
    options = {"temperature": 0.5, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "seed": 3}
    stream = getattr(model, method)(prompt, max_tokens=2, ignore_eos=True, **options)
    list(stream)
    assert (stream.finish_reason, stream.generation.completion_tokens) == ("length", 2)


def test_a_stream_takes_the_keywords_of_the_first_release(model):
    generation = model.submit([9], max_tokens=1, ignore_eos=True)
    assert list(finback.Stream(generation=generation, pieces=(each for each in "ab"))) == ["a", "b"]
