"""What a tool's schema says about its arguments: their names, their types, and which are required.

That is enough to choose between readings of damaged markup. Validation is left to the client, and
a schema that is malformed or too large to follow counts as one that says nothing.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_VISITS = 2_000
"""The most subschemas that one question visits. References can multiply them without bound."""

MAX_DEPTH = 32
MAX_SHAPES = 256

ANY_TYPE = frozenset({"array", "boolean", "integer", "null", "number", "object", "string"})


def json_type(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int():
            return "integer"
        case float():
            return "integer" if value.is_integer() else "number"
        case str():
            return "string"
    return "object" if isinstance(value, Mapping) else "array"


@dataclass(frozen=True)
class _Shape:
    """One of the kinds of object that a schema allows."""

    properties: Mapping[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    is_listed: bool = False  # the schema has `properties`, even if they are empty
    invites_others: bool = False

    @property
    def is_open(self) -> bool:
        return self.invites_others or not self.is_listed

    def merge(self, other: "_Shape") -> "_Shape":
        properties = {**self.properties, **other.properties}
        for name in self.properties.keys() & other.properties.keys():
            properties[name] = {"allOf": [self.properties[name], other.properties[name]]}
        return _Shape(
            properties,
            self.required | other.required,
            self.is_listed or other.is_listed,
            self.invites_others or other.invites_others,
        )


class _TooLargeError(Exception):
    pass


class Signature:
    """The arguments that one tool takes, through any `$ref`, `allOf`, `anyOf` and `oneOf`."""

    def __init__(self, schema: object) -> None:
        self._root = schema
        self._visits = 0
        self._known_types: dict[int, frozenset[str]] = {}
        try:
            self._shapes = self._shapes_of(schema, 0)
        except _TooLargeError:
            self._shapes = [_Shape()]
        self.names = frozenset(name for shape in self._shapes for name in shape.properties)
        self.is_open = any(shape.is_open for shape in self._shapes)  # it takes other names too

    def types(self, name: str) -> frozenset[str]:
        """Return the JSON types that an argument may have."""
        schemas = [shape.properties[name] for shape in self._shapes if name in shape.properties]
        return frozenset().union(*map(self._types, schemas)) or ANY_TYPE

    def fits(self, given: Mapping[str, str]) -> bool:
        """Whether arguments, given as their names and JSON types, make a complete call."""
        return any(
            shape.required <= given.keys()
            and all(self._takes(shape, name, kind) for name, kind in given.items())
            for shape in self._shapes
        )

    def is_misspelt(self, name: str, given: Collection[str]) -> bool:
        """Whether a name is unknown, and one keystroke from an argument that is not given."""
        if self.is_open or name in self.names:
            return False
        return any(_is_one_edit(name, known) for known in self.names if known not in given)

    def _takes(self, shape: _Shape, name: str, kind: str) -> bool:
        if name in shape.properties:
            return kind in self._types(shape.properties[name])
        return shape.is_open

    def _shapes_of(self, node: object, depth: int) -> list[_Shape]:
        self._visit(depth)
        if not isinstance(node, Mapping):
            return [_Shape()]
        properties = node.get("properties")
        others = node.get("additionalProperties", False)
        shapes = [
            _Shape(
                properties if isinstance(properties, Mapping) else {},
                frozenset(name for name in _list(node.get("required")) if isinstance(name, str)),
                is_listed=isinstance(properties, Mapping),
                invites_others=others is not False or "patternProperties" in node,
            )
        ]
        for options in self._parts(node):
            found = [shape for option in options for shape in self._shapes_of(option, depth + 1)]
            if len(shapes) * len(found) > MAX_SHAPES:
                raise _TooLargeError
            shapes = [shape.merge(other) for shape in shapes for other in found]
        return shapes

    def _types(self, node: object) -> frozenset[str]:
        if id(node) not in self._known_types:  # the shapes keep each node alive
            self._visits = 0
            try:
                self._known_types[id(node)] = self._types_of(node, 0)
            except _TooLargeError:
                self._known_types[id(node)] = ANY_TYPE
        return self._known_types[id(node)]

    def _types_of(self, node: object, depth: int) -> frozenset[str]:
        self._visit(depth)
        if not isinstance(node, Mapping):
            return ANY_TYPE
        named = _list(node.get("type")) or [node.get("type")]
        types = frozenset(kind for kind in ANY_TYPE if kind in named) or ANY_TYPE
        if "number" in types:
            types |= {"integer"}
        if node.get("nullable") is True:
            types |= {"null"}
        if values := [node["const"]] if "const" in node else _list(node.get("enum")):
            types &= set(map(json_type, values))
        for options in self._parts(node):
            types &= frozenset().union(*(self._types_of(each, depth + 1) for each in options))
        return types

    def _parts(self, node: Mapping[str, Any]) -> list[list[Any]]:
        """Return lists of subschemas, such that a value must fit one from each list."""
        parts = [[part] for part in _list(node.get("allOf"))]
        parts += [_list(node.get("anyOf")), _list(node.get("oneOf"))]
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target = self._root
            for step in reference.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, Mapping) else None
            parts.append([target])
        return [options for options in parts if options]

    def _visit(self, depth: int) -> None:
        self._visits += 1
        if self._visits > MAX_VISITS or depth > MAX_DEPTH:
            raise _TooLargeError


class Signatures:
    """The signatures of a request's tools, each worked out when the model first calls it."""

    def __init__(self, schemas: Mapping[str, Any]) -> None:
        self._schemas = schemas
        self._made: dict[str, Signature] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._schemas

    def __getitem__(self, name: str) -> Signature:
        if name not in self._made:
            self._made[name] = Signature(self._schemas.get(name))
        return self._made[name]


def _list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _is_one_edit(written: str, known: str) -> bool:
    if len(known) < 2:  # names such as `x` and `y` are all one edit apart
        return False
    same = 0
    while same < len(known) and written[same : same + 1] == known[same]:
        same += 1
    left, right = written[same:], known[same:]
    is_swapped = left[:2] == right[:2][::-1] and left[2:] == right[2:]
    return is_swapped or left[1:] in (right, right[1:]) or left == right[1:]
