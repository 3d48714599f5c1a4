"""The grammars of structured output, in llguidance's dialect of Lark.

A call's arguments are not one JSON text but a tag for each, so a tool's schema is taken apart into
a rule for each property. Whatever cannot be enforced is refused.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from finback.core.errors import RequestError

Schema = Mapping[str, Any]

MAX_VALUES = 10_000
"""The most JSON values in a schema. Compiling is quadratic in an object's properties."""

MAX_DEPTH = 1_000
"""The deepest nesting through `$ref`s. The compiler recurses, and a stack overflow is fatal."""

# Free whitespace would let a model that has lost its way pad the JSON until the limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANNOTATIONS = frozenset(
    {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
)
_OBJECT_KEYWORDS = frozenset({"additionalProperties", "properties", "required", "type"})
_RAW_KEYWORDS = frozenset({"maxLength", "minLength", "type"})
_ROOT = "#/$defs/arguments"


def answer_grammar(schema: Schema | None, block: str | None, dsml: int | None) -> str:
    """Return the grammar of all that follows the thinking.

    It allows JSON that fits `schema`, or a block of calls as `block_rules` defines it.
    """
    options = [] if schema is None else [_json(schema)]
    if block is not None:
        # The prompt format always writes the blank line, so the next turn extends this one.
        options.append(f'"\\n\\n<" <[{dsml}]> block')
    return f"start: {' | '.join(options)}\n{block or ''}"


def block_grammar(block: str) -> str:
    """Return the grammar of the rest of a block of calls that the model opened unforced."""
    return f"start: block\n{block}"


def block_rules(tools: Mapping[str, Schema | None], dsml: int, *, one_call: bool) -> str:
    """Return the Lark rules that define `block`, a block of calls to `tools`.

    A tool without a schema takes any arguments.

    Each rule ends with the `<` or `</` before a marker, since the lexer cannot take text back.
    """
    mark = f"<[{dsml}]>"
    calls = []
    for name, schema in tools.items():
        arguments = "any_argument*" if schema is None else " ".join(_arguments(name, schema, mark))
        opening = _literal(f'invoke name="{name}">\n')
        calls.append(f'{opening} {arguments} "</" {mark} "invoke>\\n"')
    any_value = f'{_RAW_OPENING} /(?s:.*)<\\// | {_JSON_OPENING} {_json({})} "</"'
    return (
        f'block: "tool_calls>\\n" call{"" if one_call else "+"} "</" {mark} "tool_calls>"\n'
        f'call: "<" {mark} ({" | ".join(calls)})\n'
        f'any_argument: "<" {mark} /parameter name="[^"\\n]{{1,256}}" string="/ ({any_value}) '
        f'{mark} "parameter>\\n"\n'
    )


def _literal(text: str) -> str:
    return json.dumps(text)


_RAW_OPENING, _JSON_OPENING = _literal('true">'), _literal('false">')


def _arguments(tool: str, schema: Schema, mark: str) -> Iterator[str]:
    """Yield a rule for each of a tool's properties, in order. No other argument is allowed."""
    _check_size(schema)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if unknown := sorted(schema.keys() - _OBJECT_KEYWORDS - _ANNOTATIONS):
        raise _unenforceable(tool, f"its top level has {unknown[0]!r}")
    if schema.get("type", "object") != "object" or not isinstance(properties, Mapping):
        raise _unenforceable(tool, "it must describe an object by its properties")
    if not isinstance(required, list) or any(name not in list(properties) for name in required):
        raise _unenforceable(tool, "'required' must list names from 'properties'")
    for name, value in properties.items():
        if not 0 < len(name) <= 256 or '"' in name or "\n" in name:
            raise _unenforceable(tool, f"a call has no way to spell the name {name!r}")
        spellings = [f"{_RAW_OPENING} {raw}" for raw in _raw_strings(value)]
        spellings.append(f'{_JSON_OPENING} {_json(_standalone(value, schema))} "</"')
        opening = _literal(f'parameter name="{name}" string="')
        rule = f'"<" {mark} {opening} ({" | ".join(spellings)}) {mark} "parameter>\\n"'
        yield rule if name in required else f"({rule})?"


def _raw_strings(schema: object) -> Iterator[str]:
    """Yield patterns for the strings that fit `schema`, raw as the model writes them.

    A raw string has no quotes or escapes.

    Strings with rules that are not covered here, such as a pattern, must be written as JSON.
    """
    if not isinstance(schema, Mapping):
        return
    keywords = schema.keys() - _ANNOTATIONS
    kinds = schema.get("type", "string")
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        for option in schema["anyOf"]:
            yield from _raw_strings(option)
    elif keywords - {"type"} in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        if isinstance(values, list):
            yield from (_literal(f"{value}</") for value in values if isinstance(value, str))
    elif keywords <= _RAW_KEYWORDS:
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        if type(shortest) is int and (longest is None or type(longest) is int):
            yield f"/(?s:.{{{shortest},{'' if longest is None else longest}}})<\\//"


def _standalone(part: object, whole: Schema) -> Schema:
    """Return a property's schema with its references into the tool's schema still working."""
    rebased = _rebased(part)
    definitions = {} if rebased == part else {"$defs": {"arguments": _rebased(whole)}}
    return {**definitions, "allOf": [rebased]}


def _rebased(node: object) -> object:
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    copy = {key: _rebased(value) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
        copy["$ref"] = _ROOT + target[1:]
    return copy


def _check_size(schema: Schema) -> None:
    """Refuse a schema that is too large or too deep for the compiler.

    A descent follows each reference at most once, so their depths add up to a bound on its depth.
    """
    references: dict[str, int] = {}
    level: list[object] = [schema]
    values = depth = 0
    while level:
        values, depth = values + len(level), depth + 1
        if values > MAX_VALUES:
            raise RequestError(f"Cannot enforce a schema of more than {MAX_VALUES} JSON values.")
        objects = [node for node in level if isinstance(node, Mapping)]
        references |= {str(node["$ref"]): depth for node in objects if "$ref" in node}
        level = [item for node in level if isinstance(node, list) for item in node]
        level += [value for node in objects for value in node.values()]
    if depth + sum(references.values()) > MAX_DEPTH:
        raise RequestError(
            f"Cannot enforce a schema whose references could nest more than {MAX_DEPTH} deep."
        )


def _json(schema: Schema) -> str:
    _check_size(schema)
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _unenforceable(tool: str, cause: str) -> RequestError:
    return RequestError(f"Cannot enforce the parameters of the tool {tool!r}: {cause}.")
