"""`response_format` and `tool_choice` in `chat`, on a model that would not obey by itself."""

import json

import pytest

import finback
from finback.api.rules import reply_rules
from support.dsml import WEATHER

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
VISIT = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def model():
    with finback.load("demo", devices=["cpu"], ctx=2048) as model:
        yield model


def chat(model, messages=QUESTION, **options):
    return model.chat(
        messages, **{"thinking": False, "temperature": 0, "max_tokens": 200, **options}
    )


def as_json(schema, **fields):
    return {"type": "json_schema", "json_schema": {"schema": schema, **fields}}


def test_the_answer_fits_its_schema(model):
    reply = finback.Reply.join(chat(model, response_format=as_json(SCHEMA, strict=True)))
    assert json.loads(reply.content) in ({"city": "Oslo"}, {"city": "Rome"})


@pytest.mark.parametrize(("own", "shown"), [(None, "A city."), ("Big.", "A city.\n\nBig.")])
def test_a_formats_description_goes_before_its_schemas_own(own, shown):
    apart = as_json({**SCHEMA, "description": own}, description="A city.")
    rules = reply_rules(apart, None, [])
    assert rules.schema == {**SCHEMA, "description": shown}


def test_json_object_starts_an_object_and_text_is_free(model):
    first = next(chat(model, response_format={"type": "json_object"}))
    assert first.text.startswith("{")
    assert "Paris" in finback.Reply.join(chat(model, response_format={"type": "text"})).content


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        ([VISIT], "required"),
        ([WEATHER, VISIT], {"type": "function", "function": {"name": "visit"}}),
    ],
)
def test_a_call_can_be_forced(model, tools, choice):
    stream = chat(model, tools=tools, tool_choice=choice)
    (call,) = finback.Reply.join(stream).tool_calls
    assert (call.name, stream.finish_reason) == ("visit", "tool_calls")
    assert json.loads(call.arguments) in ({"city": "Oslo"}, {"city": "Rome"})


def test_with_none_the_model_is_shown_no_tools(model):
    with chat(model, tools=[WEATHER], tool_choice="none") as hidden, chat(model) as plain:
        assert hidden.generation.prompt_tokens == plain.generation.prompt_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": "json"}, "response_format must be"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": as_json({"type": "nonsense"}, strict=True)}, "schema"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "a tool, which tools lacks"),
        ({"tool_choice": VISIT, "tools": [WEATHER]}, "'visit', which tools lacks"),
        ({"tool_choice": "auto", "tools": ["visit"]}, r"tools\[0\]"),
        (
            {
                "response_format": {"type": "json_object"},
                "messages": [*QUESTION, {"role": "assistant", "content": "It", "prefix": True}],
            },
            "being continued",
        ),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_by_the_call(model, options, cause):
    with pytest.raises(finback.RequestError, match=cause):
        chat(model, **options)
