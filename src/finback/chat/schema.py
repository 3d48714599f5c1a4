"""Prepares a JSON schema for the grammar's compiler, which takes less than clients send."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from finback.core.errors import RequestError

Schema = Mapping[str, Any]

MAX_VALUES = 10_000
"""The most JSON values in a schema. Compiling is quadratic in an object's properties."""

MAX_DEPTH = 1_000
"""The deepest nesting through `$ref`s. The compiler recurses, and a stack overflow is fatal."""

ANNOTATIONS = frozenset(
    {"$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated"}
    | {"description", "examples", "title"}
)

# The keywords whose values are schemas: one or a list of them, or one for each name.
_HOLD_SCHEMAS = frozenset(
    {"additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"}
    | {"items", "not", "oneOf", "prefixItems", "propertyNames", "then"}
)
_NAME_SCHEMAS = frozenset({"$defs", "definitions", "patternProperties", "properties"})

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ENDLESS = 2**27  # more characters or items than any context holds
_BOUNDS = (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1))
_LARGEST = 2**63 - 1024  # the compiler reads a bound as a double, and then as an int64
_SMALLEST = 1e-20  # it spells out a fraction's zeros
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and backreferences


def check_size(schema: Schema) -> int:
    """Return a schema's number of JSON values, or refuse it as too large or too deep.

    A descent follows each reference at most once, so their depths add up to a bound on its depth.
    """
    references: dict[str, int] = {}
    level: list[object] = [schema]
    values, depth = 1, 0
    while level:
        depth += 1
        objects = [node for node in level if isinstance(node, Mapping)]
        arrays = [node for node in level if isinstance(node, list)]
        values += sum(map(len, objects)) + sum(map(len, arrays))
        if values > MAX_VALUES:
            raise RequestError(f"Cannot enforce a schema of more than {MAX_VALUES} JSON values.")
        targets = (node.get("$ref") for node in objects)
        references |= {target: depth for target in targets if isinstance(target, str)}
        level = [item for node in arrays for item in node]
        level += [value for node in objects for value in node.values()]
    if depth + sum(references.values()) > MAX_DEPTH:
        raise RequestError(
            f"Cannot enforce a schema whose references could nest more than {MAX_DEPTH} deep."
        )
    return values


def subschemas(schema: object) -> Iterator[Schema]:
    """Yield a schema and every schema inside it, but no example or constant that looks like one."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, Mapping):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                yield from subschemas(value)
            elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
                yield from subschemas(list(value.values()))


def _rewritten(schema: Any, rewrite: Callable[[Schema], dict[str, Any]]) -> Any:
    """Return a copy of a schema with `rewrite` applied to it, and then to each schema inside."""
    if isinstance(schema, list):
        return [_rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = rewrite(schema)
    for keyword, value in copy.items():
        if keyword in _HOLD_SCHEMAS:
            copy[keyword] = _rewritten(value, rewrite)
        elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: _rewritten(each, rewrite) for name, each in value.items()}
    return copy


def resolve(reference: object, root: Schema) -> object:
    """Return the part of `root` to which a `$ref` points."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        raise RequestError(f"Cannot enforce the $ref {reference!r}: it must start with '#/'.")
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list) and re.fullmatch(r"[0-9]{1,9}", step) and int(step) < len(node):
            node = node[int(step)]
            continue
        name = step.replace("~1", "/").replace("~0", "~")
        if not isinstance(node, Mapping) or name not in node:
            raise RequestError(f"Cannot enforce the $ref {reference!r}: it points to nothing.")
        node = node[name]
    return node


def bare(schema: object) -> Any:
    """Return a schema without its annotations and definitions."""
    return _rewritten(schema, _without_annotations)


def _without_annotations(schema: Schema) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}


def standalone(part: object, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own, with only the definitions that it reaches."""
    numbers: dict[int, int] = {}  # of each definition, by the identity of the original
    originals: list[object] = []

    def relinked(schema: Schema) -> dict[str, Any]:
        copy = _without_annotations(schema)
        if "$ref" in copy:
            target = resolve(copy["$ref"], root)
            if id(target) not in numbers:
                numbers[id(target)] = len(originals)
                originals.append(target)
            copy["$ref"] = f"#/$defs/{numbers[id(target)]}"
        return copy

    own = _rewritten(part, relinked)
    definitions: dict[str, object] = {}
    while len(definitions) < len(originals):
        number = len(definitions)
        definitions[str(number)] = _rewritten(originals[number], relinked)
    return {"allOf": [own], "$defs": definitions}


def respelled(schema: object, *, strict: bool) -> Any:
    """Return a schema with its limits in the compiler's range.

    Whatever fits the result fits `schema`, if `strict`. Otherwise what is out of reach is left out.
    """

    def respell(node: Schema) -> dict[str, Any]:
        copy = dict(node)
        _respell_counts(copy)
        _respell_bounds(copy, strict=strict)
        if copy.get("uniqueItems") is False:
            del copy["uniqueItems"]
        if copy.get("propertyNames") == {"type": "string"}:  # as zod writes for any record
            del copy["propertyNames"]
        pattern = copy.get("pattern")
        if not strict and isinstance(pattern, str) and _BEYOND_REGULAR.search(pattern):
            del copy["pattern"]
        return copy

    return _rewritten(schema, respell)


def _respell_counts(schema: dict[str, Any]) -> None:
    for keyword in _COUNTS:
        count = schema.get(keyword)
        if isinstance(count, float) and count.is_integer():
            count = schema[keyword] = int(count)
        if keyword.startswith("max") and isinstance(count, int) and count >= _ENDLESS:
            del schema[keyword]


def _respell_bounds(schema: dict[str, Any], *, strict: bool) -> None:
    """Move the bounds that stand for a machine type's range inwards, or drop them."""
    is_integer = schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
    for keyword, outwards in _BOUNDS:
        bound = schema.get(keyword)
        if not isinstance(bound, int | float):
            continue
        reach = bound * outwards
        if 0 < abs(bound) < _SMALLEST:
            schema[keyword] = 0 if reach > 0 else -outwards * _SMALLEST
        elif reach <= _LARGEST:
            continue
        elif reach >= 1e308 or (reach > 2**63 and not strict):  # every double is within the first
            del schema[keyword]
        elif is_integer and keyword == "maximum" and bound >= 2**63 - 1:
            schema[keyword] = 2**63 - 1  # the one larger bound that the compiler keeps exactly
        else:
            schema[keyword] = outwards * _LARGEST
