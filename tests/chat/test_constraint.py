"""A model that picks any token that the mask allows must still produce what was asked for."""

import json
import random

import jsonschema
import numpy as np
import pytest

from finback.chat.constraint import CompiledRules
from finback.chat.formats import CHAT_FORMATS
from finback.chat.grammar import block_rules
from finback.chat.parser import ReplyParser
from finback.chat.prompt import Prompt
from finback.chat.reply import Reply
from finback.chat.rules import Rules
from finback.core.config import V4
from finback.core.errors import RequestError
from support.dsml import block, respelled
from support.marks import long
from support.vocabularies import EOS

ORDER = {
    "type": "object",
    "$defs": {
        "item": {
            "type": "object",
            "properties": {"n": {"type": "integer", "minimum": -3, "maximum": 40}},
            "required": ["n"],
            "additionalProperties": False,
        }
    },
    "properties": {
        "city": {"type": "string", "minLength": 2, "maxLength": 9, "description": "Where."},
        "unit": {"enum": ["°C", 'say "F"\n', 7]},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
        "rush": {"type": "boolean"},
    },
    "required": ["city", "unit", "items"],
    "additionalProperties": False,
}
TEXT = {"type": "object", "properties": {"text": {"type": ["string", "null"]}}}
TAGS = CHAT_FORMATS[V4].tags
TOOLS = {"order": ORDER, "write": TEXT}
STRICT = Rules(tools=TOOLS, strict=frozenset(TOOLS))


def start(tokenizer, rules, *, thinking=False):
    prompt = Prompt([], thinking, tools=bool(rules.tools))
    return CompiledRules(tokenizer, prompt, rules).start(), ReplyParser(tokenizer, prompt)


def choices(constraint, tokenizer):
    mask, size = constraint.allowed(), len(tokenizer.vocabulary.tokens)
    if mask is None:
        return range(size)
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[:size].nonzero()[0]


def noise(tokenizer, rules, seed, opening="", **options):
    constraint, parser = start(tokenizer, rules, **options)
    script, source, deltas = tokenizer.encode(opening, markers=True), random.Random(seed), []
    for _ in range(20_000):
        token = script.pop(0) if script else int(source.choice(choices(constraint, tokenizer)))
        constraint.advance(token)
        if token == tokenizer.vocabulary.eos:
            return Reply.join(deltas + parser.finish(cut_off=False))
        deltas += parser.push(token)
    pytest.fail("the reply did not end")


def permits(tokenizer, rules, text, **options):
    constraint, _ = start(tokenizer, rules, **options)
    for token in tokenizer.encode(text + EOS, markers=True):
        if token not in choices(constraint, tokenizer):
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize("thinking", [False, True])
def test_noise_fits_a_schema(small, thinking):
    for seed in range(10):
        reply = noise(small, Rules(schema=ORDER), seed, thinking=thinking)
        jsonschema.validate(json.loads(reply.content), ORDER)


@pytest.mark.parametrize(
    ("rules", "opening", "thinking"),
    [
        ({"must_call": True}, "", False),
        ({"must_call": True}, "", True),
        ({"must_call": True, "one_call": True}, "", False),
        ({"strict": frozenset(["order"])}, "Sure.\n\n<｜DSML｜", False),
        ({"strict": frozenset(["order"])}, "Sure.<｜DSML｜tool_calls>\n<｜DSML｜", False),
        ({"strict": frozenset(["order"])}, "Hm.\n\n<｜DSML｜", True),
    ],
)
@pytest.mark.parametrize("name", ["small", long("small_v41")])
def test_noise_makes_calls_that_fit(request, name, rules, opening, thinking):
    tokenizer = request.getfixturevalue(name)
    opening = respelled(opening, tokenizer)
    rules, counts = Rules(tools={"order": ORDER}, **rules), set()
    for seed in range(16):
        calls = noise(tokenizer, rules, seed, opening, thinking=thinking).tool_calls
        counts.add(len(calls))
        for call in calls:
            assert call.name == "order"
            jsonschema.validate(json.loads(call.arguments), ORDER)
    assert (min(counts), max(counts) == 1) == (1, rules.one_call)


@pytest.mark.parametrize("name", ["real", long("real_v41")])
def test_the_real_model_may_write_calls_as_it_was_trained_to(request, name):
    real = request.getfixturevalue(name)
    order = {"city": "東京", "unit": "°C", "note": "a</b", "items": [{"n": 1}, {"n": 2}]}
    calls = block(("order", order), ("write", {"text": "if a </ b:\n  <p>\n"}), ("write", {}))
    assert permits(real, Rules(tools=TOOLS, must_call=True), calls) is (name == "real")
    calls = respelled(calls, real)
    assert permits(real, STRICT, f"Hm.</think>One moment.{calls}", thinking=True)
    assert permits(real, Rules(tools=TOOLS, must_call=True), calls)
    assert permits(real, Rules(tools={"order": {}, "write": {}}, must_call=True), calls)
    assert permits(real, Rules(schema=ORDER), json.dumps(order, ensure_ascii=False))


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        (STRICT, "</think>No call is needed.", True),
        (STRICT, "Use `<｜DSML｜invoke>`.</think>Write <｜DSML｜tool_calls> first.", True),
        (STRICT, "</think>A stray tag:\n</｜DSML｜invoke>", True),
        (STRICT, "</think>The ｜DSML｜ marker." + block(("other", {})), False),
        (STRICT, "Hm.</think>" + block(("other", {})).lstrip(), False),
        (Rules(regex="a+/"), "Not that.</think>aa/", True),
        (Rules(regex="a+/"), "</think>aa", False),
        (STRICT, "</think>" + block(("other", {})), False),
        (STRICT, "</think>" + block(("write", {"text": 1})), False),
        (STRICT, "</think>" + block(("order", {"city": "Oslo"})), False),
        (Rules(tools=TOOLS, must_call=True), "</think>No.", False),
        (Rules(tools=TOOLS, must_call=True), "</think>" + block(("write", {})), True),
        (Rules(tools=TOOLS, must_call=True), "</think>" + block(("write", {})).lstrip(), False),
        (Rules(tools=TOOLS, must_call=True), "The thinking never ends.", False),
        (Rules(schema=TEXT), 'Not JSON.</think>{"text":null}', True),
        (Rules(schema=TEXT), '</think>{"text": "<｜User｜>"}', False),
        (Rules(schema=TEXT), "</think>{}" + EOS, True),  # as under ignore_eos
        (Rules(schema=TEXT, tools=TOOLS), "</think>" + block(("write", {})), True),
        (Rules(thinking_budget=3), "abc</think>defg", True),
        (Rules(thinking_budget=3), "abcd</think>", False),
    ],
)
def test_what_is_permitted(small, rules, text, expected):
    assert permits(small, rules, text, thinking=True) == expected


def test_plain_tools_need_no_mask(small):
    assert start(small, Rules(tools=TOOLS, thinking_budget=3))[0] is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "absent"),
        ({"properties": {"a": {"type": "colour"}}}, "colour"),
        ({"properties": {"a": {}}, "not": {}}, "not"),
    ],
)
def test_what_cannot_be_enforced_is_refused(small, schema, cause):
    for rules in (Rules(schema=schema), Rules(tools={"f": schema}, strict=frozenset("f"))):
        with pytest.raises(RequestError, match=f"Cannot enforce .*{cause}"):
            start(small, rules)
    assert permits(small, Rules(tools={"f": schema}, must_call=True), block(("f", {"b": 1})))


def strictly(schema):
    return Rules(tools={"f": schema}, strict=frozenset("f"))


def tagged(kind, value):
    properties = {"kind": {"const": kind}, "value": value}
    return {"properties": properties, "required": ["kind", "value"], "additionalProperties": False}


UNION = [tagged("flag", {"type": "boolean"}), tagged("digit", {"enum": [1, 2]})]


@pytest.mark.parametrize(
    ("schema", "ways"),
    [
        ({"anyOf": UNION}, 2),
        ({"type": "object", "oneOf": UNION}, 2),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"anyOf": UNION}}}, 2),
        ({"allOf": [{"anyOf": UNION}, {"properties": {"other": {"type": "null"}}}]}, 2),
        ({**UNION[0], "anyOf": [{"required": ["kind"]}, {"required": ["value"]}]}, 1),
    ],
)
def test_a_strict_tool_may_have_a_union_or_a_reference_at_its_root(small, schema, ways):
    kinds = set()
    for seed in range(8):
        for call in noise(small, strictly(schema), seed, "\n\n<｜DSML｜").tool_calls:
            jsonschema.validate(arguments := json.loads(call.arguments), schema)
            kinds.add(arguments["kind"])
    assert len(kinds) == ways


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "unfolds"),
        ({"allOf": [{"anyOf": UNION}] * 30}, "unfolds"),
        ({"oneOf": [TEXT, TEXT]}, "two options"),
    ],
)
def test_roots_that_cannot_be_enforced(small, schema, cause):
    with pytest.raises(RequestError, match=cause):
        start(small, strictly(schema))


DOUBLE = 1.7976931348623157e308


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 2**63),
        ({"type": "integer", "minimum": -(2**63), "maximum": 5}, -(2**62), 6),
        ({"type": "integer", "minimum": 0, "exclusiveMaximum": 2**64}, 2**62, -1),
        ({"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE}, 6.02e23, "a"),
        ({"type": "number", "minimum": 0, "maximum": DOUBLE}, 2.5, -1),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -2.5, 10**39),
        ({"type": "number", "minimum": 5e-324, "maximum": 1}, 0.001, 0),
        ({"type": "string", "minLength": 2.0, "maxLength": 2**63 - 1}, "ab", "a"),
        ({"type": "array", "maxItems": 2**31 - 1, "uniqueItems": False}, [1, 1], 1),
        ({"enum": [{"maxItems": 2**30}]}, {"maxItems": 2**30}, {}),
    ],
)
def test_the_bounds_of_machine_types(small, schema, good, bad):
    tool = strictly({"properties": {"maximum": schema}})
    for value, expected in ((good, True), (bad, False)):
        assert permits(small, Rules(schema=schema), json.dumps(value)) == expected
        assert permits(small, tool, block(("f", {"maximum": value}))) == expected


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "string", "format": "file-path"}, '"a"'),
        ({"type": "string", "pattern": "^(?!b).*$"}, '"a"'),
        ({"type": "array", "uniqueItems": True}, "[1]"),
    ],
)
def test_a_format_that_is_not_strict_is_enforced_as_far_as_it_can_be(small, schema, good):
    rules = Rules(schema=schema, strict_schema=False)
    assert permits(small, rules, good)
    assert not permits(small, rules, "1")
    with pytest.raises(RequestError, match="Cannot enforce"):
        start(small, Rules(schema=schema))


@pytest.mark.parametrize(
    "pattern", ["(.{1,100}){1,100}x{50}", "^(b|c{1000000000})$", "^((a{1000}){1000}){1000}$"]
)
def test_a_pattern_that_exhausts_the_grammar_engine_is_refused_at_once(real, pattern):
    schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
    for rules in (
        Rules(schema=schema),
        Rules(schema=schema, strict_schema=False),
        strictly(schema),
    ):
        with pytest.raises(RequestError, match="Cannot enforce the pattern"):
            start(real, rules)
    assert permits(real, Rules(tools={"f": schema}, must_call=True), block(("f", {"a": "z"})))


@pytest.mark.parametrize(
    "pattern", ["^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", r"^(\w+\s?){1,5}$", "^.{1,99999}$"]
)
def test_ordinary_patterns_with_counts_are_accepted(real, pattern):
    text = '"01234567-0123-0123-0123-0123456789ab"' if "a-f" in pattern else '"two words"'
    assert permits(real, Rules(schema={"type": "string", "pattern": pattern}), text)


def referring(count, shared):
    definitions = {f"d{n}": {"enum": [n]} for n in range(count)} | {"all": {"enum": shared}}
    properties = {f"p{n}": {"$ref": "#/properties/own"} for n in range(count)}
    return {"$defs": definitions, "properties": {"own": {"$ref": "#/$defs/all"}, **properties}}


def test_a_tools_grammar_grows_in_step_with_its_references():
    small, large = (
        len(block_rules({"f": referring(count, list(range(count)))}, 6, TAGS, one_call=True))
        for count in (50, 500)
    )
    assert large < 11 * small


def test_parameters_that_each_need_a_large_definition_are_bounded(small):
    schema = referring(0, list(range(2000)))
    for count in range(100):
        schema["properties"][f"p{count}"] = {"items": {"$ref": "#/$defs/all"}, "maxItems": count}
    with pytest.raises(RequestError, match="more than 100000 JSON values"):
        start(small, strictly(schema))


def chain(links, nesting, keyword):
    """Definitions that each refer to the next from `nesting` levels down."""
    definitions = {f"d{links}": {"type": "null"}}
    for link in range(links):
        node = {"$ref": f"#/$defs/d{link + 1}"}
        for _ in range(nesting):
            node = {keyword: {"a": node} if keyword == "properties" else node}
        definitions[f"d{link}"] = node
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("links", "nesting", "keyword"),
    [(190, 1, "properties"), (20, 22, "properties"), (20, 44, "additionalProperties")],
)
def test_the_deepest_schemas_compile_and_deeper_ones_are_refused(small, links, nesting, keyword):
    assert permits(small, Rules(schema=chain(links, nesting, keyword)), "{}")
    with pytest.raises(RequestError, match="could nest more than 1000 deep"):
        start(small, Rules(schema=chain(links * 2, nesting, keyword)))


def test_a_huge_schema_is_refused(small):
    with pytest.raises(RequestError, match="more than 10000 JSON values"):
        start(small, Rules(schema={"enum": list(range(10_000))}))
