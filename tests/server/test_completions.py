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


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_choices_in_order(server, stream):
    server.stage.script = lambda prompt: prompt * 3
    body = {"prompt": ["a", [B, B]], "n": 2, "stop": "bbbb", "seed": 7}
    if stream:
        options = {"stream_options": {"include_usage": True}}
        *parts, _ = server.events("/v1/completions", body | options)
    else:
        parts = [server.http.post("/v1/completions", json=body).json()]
    texts = [""] * 4
    for choice in (choice for part in parts for choice in part["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == ["aaa", "aaa", "", ""]
    counts = {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}
    assert parts[-1]["usage"] == {
        **counts,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert [served.sampling.seed for served in server.stage.served[-4:]] == [7, 8, 7, 8]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_lists_the_prompt_and_even_a_final_end_of_sequence(server, stream):
    server.says("c")
    text, end, count, logprobs = complete(server, "éb", stream=stream, echo=True, logprobs=0)
    assert (text, end, count) == ("ébc", "stop", 2)
    assert logprobs["tokens"][2:] == ["b", "c", EOS]
    assert logprobs["token_logprobs"] == [None, -2.0, -2.0, -0.5, -0.5]
    assert logprobs["text_offset"] == [0, 0, 1, 2, 3]
    assert complete(server, "ab", stream=stream, echo=True, max_tokens=0) == ("ab", "length", 0, {})


def test_penalties_and_bias_reach_the_sampler(server):
    server.says("aab")
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    complete(server, stream=False, max_tokens=3, logit_bias={str(B): -7}, **penalties)
    assert server.last.logits_edit.bias == {A: -1.0, B: -7}


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_the_limit_has_the_names_of_every_route(server, name):
    answer = server.http.post("/v1/completions", json={"prompt": "a", name: 1}).json()
    assert answer["choices"][0]["text"] == "o"
