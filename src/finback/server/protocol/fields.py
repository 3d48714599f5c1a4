"""How the fields of a request are checked.

A field that would change the answer is obeyed or refused. Unknown fields are ignored, because
clients send many that only concern their own vendor. A null is the same as an absent field, and
`8.0` the same as `8`. Validation stops at the first fault, however many a request has.
"""

import json
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    ValidationError,
    model_validator,
)

from finback.server.http.errors import FieldError

Unsupported = Mapping[str, tuple[Any, ...]]
"""Fields that finback does not obey, each with the values at which it changes nothing.

A field of a nested object is named by its path, as in `reasoning.mode`.
"""

_Item = TypeVar("_Item")

Array = Annotated[list[_Item], FailFast()]
"""A list in a request. Pydantic's own would describe every one of a million bad items."""

NO_LIMIT = BeforeValidator(lambda limit: None if limit == -1 else limit)
"""Reads the -1 with which clients of llama.cpp and Ollama lift a limit."""


def if_unknown(known: Collection[str], stand_in: str) -> BeforeValidator:
    """Return a validator that gives an object of an unknown type the type `stand_in`.

    The object's own type moves to its field `kind`.
    """

    def retype(given: object) -> object:
        kind = given.get("type") if isinstance(given, dict) else None
        if isinstance(given, dict) and isinstance(kind, str) and kind not in known:
            return {**given, "type": stand_in, "kind": kind}
        return given

    return BeforeValidator(retype)


def if_text(wrap: Callable[[str], object]) -> BeforeValidator:
    """Return a validator for a field that takes a string as short for a list or an object."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


class Fields(BaseModel):
    """The base of every request's pydantic model: strict types, and nulls taken as absent."""

    model_config = ConfigDict(strict=True, frozen=True)

    unsupported: ClassVar[Unsupported] = MappingProxyType({})
    # For an unsupported field of another protocol, this protocol's field with the same purpose.
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType({})

    @model_validator(mode="before")
    @classmethod
    def _respelled(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in given.items()
            if value is not None
        }

    @classmethod
    def read(cls, document: Mapping[str, Any]) -> Self:
        """Validate a JSON object, or raise a `FieldError` for the first field at fault."""
        for name, neutral in cls.unsupported.items():
            if _at(document, name) not in (None, *neutral):
                other = f" other than {json.dumps(neutral[0])}" if neutral else ""
                own = cls.counterparts.get(name)
                advice = f" on this route. Use {own}" if own else ""
                raise FieldError(name, f"finback does not support {name}{other}{advice}.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors(include_url=False, include_context=False, include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            raise FieldError(name, f"{name}: {cause}.") from None


def _at(document: object, path: str) -> object:
    for name in path.split("."):
        document = document.get(name) if isinstance(document, Mapping) else None
    return document
