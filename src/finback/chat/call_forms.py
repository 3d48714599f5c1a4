"""Reads a tool's schema as the lists of parameters that a call may have.

A call's arguments are not one JSON text but a tag for each, so the `$ref`s and the unions at the
schema's root are worked out here, and not by the grammar's compiler.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from finback.chat.history import can_spell
from finback.chat.schema import ANNOTATIONS, Schema, resolve
from finback.core.errors import RequestError

MAX_PARTS = 256
"""The most `$ref`s, options and combinations of options that a schema's root may unfold into."""

_KEYWORDS = frozenset(
    {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "properties", "required", "type"}
)


@dataclass(frozen=True)
class CallForm:
    """One way to call a tool: its parameters' schemas in order, and those that it must give."""

    properties: Mapping[str, Any]
    required: frozenset[str]
    allowed: frozenset[str] | None = None  # if the schema rules out the names that it lacks

    def merged(self, other: "CallForm") -> "CallForm":
        """Return the form of the calls that fit both."""
        allowed = self.allowed if other.allowed is None else other.allowed
        if self.allowed is not None and other.allowed is not None:
            allowed = self.allowed & other.allowed
        properties = dict(self.properties)
        for name, schema in other.properties.items():
            properties[name] = (
                {"allOf": [properties[name], schema]} if name in properties else schema
            )
        kept = {
            name: each for name, each in properties.items() if allowed is None or name in allowed
        }
        return CallForm(kept, self.required | other.required, allowed)

    def excludes(self, other: "CallForm") -> bool:
        """Whether it is evident that no call with these parameters also fits `other`."""
        if not other.required <= self.properties.keys():
            return True
        if other.allowed is not None and not self.required <= other.allowed:
            return True
        for name in self.required & self.properties.keys() & other.properties.keys():
            ours, theirs = _choices(self.properties[name]), _choices(other.properties[name])
            if ours and theirs and ours.isdisjoint(theirs):
                return True
        return False


def _choices(schema: object) -> set[str] | None:
    """Return the strings of a schema that lists all its values, such as a union's tag."""
    match schema:
        case {"const": str(value)}:
            return {value}
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return set(values)
    return None


def call_forms(tool: str, schema: Schema) -> list[CallForm]:
    """Return the ways to call a tool, or refuse a schema that cannot be enforced."""
    reader = _Reader(tool, schema)
    found = reader.read(schema)
    if not found:
        raise reader.refusal("nothing can satisfy it")
    for form in found:
        if not form.required <= form.properties.keys():
            raise reader.refusal("'required' must list names from 'properties'")
        for name in form.properties:
            if not can_spell(name):
                raise reader.refusal(f"a call has no way to spell the name {name!r}")
    return found


class _Reader:
    """Unfolds the root of one tool's schema, with a count that ends cycles and explosions."""

    def __init__(self, tool: str, root: Schema) -> None:
        self._tool = tool
        self._root = root
        self._parts = 0

    def refusal(self, cause: str) -> RequestError:
        return RequestError(f"Cannot enforce the parameters of the tool {self._tool!r}: {cause}.")

    def read(self, schema: object) -> list[CallForm]:
        self._count(1)
        if not isinstance(schema, Mapping):
            raise self.refusal("it must describe an object by its properties")
        found = [self._own(schema)]
        if "$ref" in schema:
            found = self._combined(found, self.read(resolve(schema["$ref"], self._root)))
        for part in self._listed(schema, "allOf"):
            found = self._combined(found, self.read(part))
        for keyword in ("anyOf", "oneOf"):
            if keyword not in schema:
                continue
            options = [each for part in self._listed(schema, keyword) for each in self.read(part)]
            found = self._combined(found, options)
            if keyword == "oneOf" and not all(a.excludes(b) for a, b in permutations(found, 2)):
                raise self.refusal("a call could fit two options of its 'oneOf'")
        return found

    def _own(self, schema: Schema) -> CallForm:
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if unknown := sorted(schema.keys() - _KEYWORDS - ANNOTATIONS):
            raise self.refusal(f"its top level has {unknown[0]!r}")
        if schema.get("type", "object") != "object" or not isinstance(properties, Mapping):
            raise self.refusal("it must describe an object by its properties")
        if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
            raise self.refusal("'required' must list names from 'properties'")
        is_open = schema.get("additionalProperties", True) in (True, {})
        return CallForm(properties, frozenset(required), None if is_open else frozenset(properties))

    def _listed(self, schema: Schema, keyword: str) -> list[object]:
        parts = schema.get(keyword, [])
        if not isinstance(parts, list):
            raise self.refusal(f"{keyword!r} must be a list")
        return parts

    def _combined(self, these: list[CallForm], those: list[CallForm]) -> list[CallForm]:
        self._count(len(these) * len(those))
        return [one.merged(other) for one in these for other in those]

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise self.refusal(f"its root unfolds into more than {MAX_PARTS} parts")
