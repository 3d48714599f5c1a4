"""Reading a request's body, and the fields that the generating routes share.

A field that would change the answer is obeyed or refused. Unknown fields are ignored, because
clients send many that only concern their own vendor. A null is the same as an absent field.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from finback.core.errors import RequestError
from finback.core.sampling import Constraint
from finback.engine.generation import Generation
from finback.server.admission import Job
from finback.server.errors import FieldError

MAX_CHOICES = 256
"""The most answers, over all its prompts, that one request may ask for."""

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
"""Stop strings are looked for after each token, on the loop that serves every client."""

MAX_BIASES = 1024
"""A request's biases travel with each of its steps."""

Unsupported = Mapping[str, tuple[Any, ...]]
"""Fields that finback does not obey, each with the values at which it changes nothing."""


def read_json(body: bytes) -> dict[str, Any]:
    try:
        # Unlike `json`, this refuses lone surrogates and bounds the nesting.
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {_why(body, error)}") from None
    if not isinstance(document, dict):
        raise RequestError("The request's body must be a JSON object.")
    return document


def _why(body: bytes, error: ValueError) -> str:
    """The parser words a lone surrogate as a broken escape, which would mislead."""
    try:
        json.dumps(json.loads(body), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return f"a string has a lone surrogate, which is not Unicode text ({error})."
    except (ValueError, RecursionError):
        pass
    return f"{error}."


def if_text(wrap: Callable[[str], object]) -> BeforeValidator:
    """For a field that takes a string as the short form of a list or an object."""
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value)


class Fields(BaseModel):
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
        for name, neutral in cls.unsupported.items():
            if document.get(name) not in (None, *neutral):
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


class GenerationFields(Fields):
    """How to sample, under the names of every protocol."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            # OpenAI's
            "best_of": (1,),
            # vLLM's
            "allowed_token_ids": (),
            "bad_words": ([],),
            "guided_choice": (),
            "guided_grammar": (),
            "guided_json": (),
            "guided_regex": (),
            "include_stop_str_in_output": (False,),
            "min_tokens": (0,),
            "prompt_logprobs": (),
            "repetition_penalty": (1,),
            "stop_token_ids": ([],),
            "structured_outputs": (),
            "truncate_prompt_tokens": (),
            "use_beam_search": (False,),
            # llama.cpp's
            "dry_multiplier": (0,),
            "dynatemp_range": (0,),
            "grammar": ("",),
            "json_schema": (),
            "mirostat": (0,),
            "n_predict": (-1,),
            "repeat_penalty": (1,),
            "typical_p": (1,),
            "xtc_probability": (0,),
        }
    )

    stream: bool = False
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens"),
    )
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_k: int = Field(default=0, ge=-1)  # vLLM's clients turn it off with -1
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict, max_length=MAX_BIASES)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        if_text(lambda stop: [stop]),
    ] = Field(default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop"))
    ignore_eos: bool = False

    def submit(
        self,
        job: Job,
        prompt: Sequence[int],
        *,
        choice: int,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
        constraint: Constraint | None = None,
        default_top_p: float = 1.0,
    ) -> Generation:
        """Each `choice` of a prompt gets a seed of its own, so that the answers differ."""
        return job.submit(
            prompt,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=min(max(self.top_k, 0), len(job.vocabulary.tokens)),
            top_p=default_top_p if self.top_p is None else self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            seed=None if self.seed is None else self.seed + choice,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            constraint=constraint,
            ignore_eos=self.ignore_eos,
        )


class StreamOptions(Fields):
    include_usage: bool = False


class ChoiceFields(GenerationFields):
    """Of the two protocols that answer with a list of choices."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
