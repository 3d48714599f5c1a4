"""Which changes to a history change its prompt, and how the log explains those that do."""

import pytest

from finback.chat.divergence import explain_divergence
from finback.chat.prompt import encode_chat
from support.dsml import WEATHER

ARGUMENTS = '{"city": "Tromsø", "days": [1, 2.5], "scale": 1000.0}'
CLOCK = {"type": "function", "function": {"name": "get_time", "description": "The time."}}
INSTEAD = 16


def prompt(
    tokenizer,
    system="Be brief. Be kind.",
    question="Is it cold?",
    reasoning="I should look.",
    content="One moment.",
    arguments=ARGUMENTS,
    result="It snows.",
    answer="Yes. Wear a hat.",
    follow_up="And tomorrow?",
    later="",
    **options,
):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = {"reasoning_content": reasoning, "content": content, "tool_calls": [call]}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant", **turn},
        {"role": "tool", "tool_call_id": "a", "content": result},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": follow_up},
        {"role": "system", "content": later},
    ]
    return encode_chat(tokenizer, messages, **{"tools": [WEATHER], "effort": "low", **options})


def explained(tokenizer, cached, new):
    pairs = enumerate(zip(cached, new.tokens, strict=False))
    position = next(at for at, (theirs, ours) in pairs if theirs != ours)
    return explain_divergence(tokenizer, new, position, cached[position : position + INSTEAD])


@pytest.mark.parametrize(
    "respelled",
    [
        '{"city":"Tromsø","days":[1,2.5],"scale":1000.0}',
        '{\n  "city": "Tromsø",\n  "days": [\n    1,\n    2.5\n  ],\n  "scale": 1000.0\n}\n',
        '{"city": "Troms\\u00f8", "days": [1, 2.50], "scale": 1e3}',
    ],
)
def test_spacing_escapes_and_spellings_of_a_float_change_nothing(real, respelled):
    assert prompt(real, arguments=respelled).tokens == prompt(real).tokens


CALLS = ("the calls of assistant turn 1", "call re-serialised")
REASONING = "the reasoning of assistant turn 1"
SCHEMA = {"schema": {"type": "string"}}
CHANGES = [  # the cached request, the new one, the place and the cause
    ({}, {"arguments": '{"days": [1, 2.5], "city": "Tromsø", "scale": 1000.0}'}, *CALLS),
    ({}, {"arguments": ARGUMENTS.replace("1000.0", "1000")}, *CALLS),
    (
        {"content": "Wait. \n"},
        {"content": "Wait."},
        "the answer of assistant turn 1",
        "changed whitespace",
    ),
    ({"reasoning": "Hm.\n"}, {"reasoning": "Hm."}, REASONING, "changed whitespace"),
    ({}, {"reasoning": None}, REASONING, "reasoning removed"),
    ({}, {"reasoning": "I know."}, REASONING, "edited reasoning"),
    ({}, {"thinking": False}, REASONING, "thinking turned off"),
    ({"thinking": False}, {}, REASONING, "thinking turned on"),
    ({}, {"answer": "Yes."}, "the answer of assistant turn 2", "shortened reply"),
    ({}, {"answer": "No."}, "the answer of assistant turn 2", "edited turn"),
    ({}, {"result": "[cleared]"}, "the tool results of user turn 2", "changed tool result"),
    ({}, {"follow_up": "And now?"}, "user turn 3", "edited turn"),
    ({}, {"question": "Who are you?"}, "user turn 1", "another conversation"),
    ({}, {"system": "Be long."}, "the system text", "changed system prompt"),
    (
        {"effort": "max"},
        {"effort": "max", "system": "Go."},
        "the system text",
        "changed system prompt",
    ),
    ({}, {"system": "Be brief."}, "the tools", "changed system prompt"),
    (
        {"tools": None},
        {"tools": None, "system": "Be brief."},
        "user turn 1",
        "changed system prompt",
    ),
    ({}, {"tools": [WEATHER, CLOCK]}, "the tools", "changed tools"),
    ({}, {"tools": None}, "the system text", "changed tools"),
    ({"tools": None}, {}, "the tools", "changed tools"),
    ({}, SCHEMA, "the response format", "changed response format"),
    (SCHEMA, {}, "the tools", "changed response format"),
    ({}, {"effort": "high"}, "the effort's instruction", "changed effort"),
    ({"effort": "high"}, {}, "the system text", "changed effort"),
]


@pytest.mark.parametrize(("before", "after", "place", "cause"), CHANGES)
def test_the_place_and_the_cause(real, before, after, place, cause):
    explanation = explained(real, prompt(real, **before).tokens, prompt(real, **after))
    assert explanation == f"in {place} (likely cause: {cause})"


@pytest.mark.parametrize(
    ("before", "after", "place", "cause"),
    [
        ({}, {"effort": 51}, "the effort's instruction", "changed effort"),
        ({"thinking": False}, {}, "the effort's instruction", "changed effort"),
        ({}, {"thinking": False}, "the system text", "changed effort"),
        ({}, {"system": "Be long."}, "the system text", "changed system prompt"),
        ({}, {"tools": [WEATHER, CLOCK]}, "the tools", "changed tools"),
        ({}, SCHEMA, "the response format", "changed response format"),
        ({}, {"arguments": ARGUMENTS.replace("1000.0", "1000")}, *CALLS),
        ({}, {"later": "Stop."}, "system message 2", "changed system message"),
        ({"later": "Go."}, {"later": "Stop."}, "system message 2", "changed system message"),
        ({"later": "Go."}, {}, "the reasoning of assistant turn 3", "system message removed"),
    ],
)
def test_the_place_and_the_cause_for_v41(real_v41, before, after, place, cause):
    explanation = explained(real_v41, prompt(real_v41, **before).tokens, prompt(real_v41, **after))
    assert explanation == f"in {place} (likely cause: {cause})"


@pytest.mark.parametrize(
    ("thinking", "sampled", "explanation"),
    [
        (True, ["Hm.</think>Hello"], f"in {REASONING} (likely cause: reasoning removed)"),
        (
            False,
            ["Hel", "lo"],
            "in the answer of assistant turn 1 (likely cause: same text in other tokens)",
        ),
    ],
)
def test_a_reply_that_is_not_rendered_as_it_was_sampled(real, thinking, sampled, explanation):
    question = {"role": "user", "content": "Hi"}
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "Hello"}
    cached = encode_chat(real, [question], thinking=thinking).tokens
    cached += [token for text in sampled for token in real.encode(text, markers=True)]
    next_turn = encode_chat(real, [question, reply, question], thinking=thinking)
    assert explained(real, cached, next_turn) == explanation


@pytest.mark.parametrize(
    "system", ["", "Reasoning Effort: none", "\n\n## Response Format\n\n## Tools"]
)
@pytest.mark.parametrize("options", [{}, {"tools": None}, {"effort": "max", **SCHEMA}])
def test_the_outline_is_in_order_even_if_the_text_imitates_it(small, small_v41, system, options):
    for tokenizer in (small, small_v41):
        starts = [section.start for section in prompt(tokenizer, system, **options).outline]
        assert starts == sorted(starts)
        assert starts[0] == 0
