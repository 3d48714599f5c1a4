"""How the fields of a request are checked.

A field that would change the answer is obeyed or refused. Unknown fields are ignored, because
clients send many that only concern their own vendor. A null is the same as an absent field.
"""

import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from finback.server.http.errors import FieldError

Unsupported = Mapping[str, tuple[Any, ...]]
"""Fields that finback does not obey, each with the values at which it changes nothing.

A field of a nested object is named by its path, as in `reasoning.mode`.
"""


def if_text(wrap: Callable[[str], object]) -> BeforeValidator:
    """Return a validator for a field that takes a string as short for a list or an object."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


class Fields(BaseModel):
    """The base of every request's pydantic model: strict types, and nulls taken as absent."""

    model_config = ConfigDict(strict=True, frozen=True)

    unsupported: ClassVar[Unsupported] = MappingProxyType({})
    # For an unsupported field of another protocol, this protocol's field with the same job.
    counterparts: ClassVar[Mapping[str, str]] = MappingProxyType({})

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in given.items() if value is not None}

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
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            raise FieldError(name, f"{name}: {cause}.") from None


def _at(document: object, path: str) -> object:
    for name in path.split("."):
        document = document.get(name) if isinstance(document, Mapping) else None
    return document
