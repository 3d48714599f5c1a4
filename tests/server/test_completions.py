import pytest

from support.vocabularies import EOS, byte_tokens

# The SDK marks this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

A, B = byte_tokens(b"ab")


def complete(server, prompt="a", *, stream, **fields):
    """The text, finish reason, number of tokens and log-probabilities, joined if streamed."""
    request = {"model": "any", "prompt": prompt, "extra_body": fields}
    if stream:
        options = {"include_usage": True}
        parts = list(server.sdk.completions.create(**request, stream=True, stream_options=options))
    else:
        parts = [server.sdk.completions.create(**request)]
    choices = [choice for part in parts for choice in part.choices]
    logprobs = {}
    for choice in choices:
        for name, values in choice.logprobs or ():
            logprobs.setdefault(name, []).extend(values)
    text = "".join(choice.text for choice in choices)
    return text, choices[-1].finish_reason, parts[-1].usage.completion_tokens, logprobs


@pytest.mark.parametrize("prompt", ["<｜User｜>ab", ["<｜User｜>ab"], [2, A, B], [[2, A, B]]])
def test_the_prompt_reaches_the_model_as_it_is(server, prompt):
    assert complete(server, prompt, stream=False) == ("ok", "stop", 3, {})
    assert server.last.prompt == [2, A, B]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("é</think>0123456789abc", "length", 16)),
        ({"max_tokens": 1}, ("\ufffd", "length", 1)),
        ({"max_tokens": 99}, ("é</think>0123456789abcd", "stop", 18)),
        (
            {"max_tokens": 19, "ignore_eos": True},
            (f"é</think>0123456789abcd{EOS}{EOS}", "length", 19),
        ),
        ({"stop": ["12", "9"]}, ("é</think>0", "stop", 6)),
        ({"stop": "12", "max_tokens": 5}, ("é</think>01", "length", 5)),
        ({"stop": "12", "max_tokens": 6}, ("é</think>0", "stop", 6)),
    ],
)
def test_endings(server, stream, fields, expected):
    server.says("é</think>0123456789abcd")
    assert complete(server, stream=stream, **fields)[:3] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs(server, stream):
    server.says("aéx")
    assert complete(server, stream=stream, logprobs=2, stop="aé!")[3] == {
        "tokens": ["a", r"bytes:\xc3", r"bytes:\xa9", "x"],
        "token_logprobs": [-0.5] * 4,
        "text_offset": [0, 1, 1, 2],
        "top_logprobs": [
            {"a": -0.5, "b": -1.5},
            {r"bytes:\xc3": -0.5, r"bytes:\xc4": -1.5},
            {r"bytes:\xa9": -0.5, r"bytes:\xaa": -1.5},
            {"x": -0.5, "y": -1.5},
        ],
    }
    assert complete(server, stream=stream, logprobs=0)[3]["top_logprobs"][0] == {"a": -0.5}
