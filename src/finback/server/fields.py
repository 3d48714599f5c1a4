"""Reading a request's body, and the fields that the generating routes share.

A field that would change the answer is obeyed or refused. Unknown fields are ignored, because
clients send many that only concern their own vendor. A null is the same as an absent field.
"""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from finback.core.errors import RequestError
from finback.engine.generation import Generation
from finback.server.admission import Job
from finback.server.errors import FieldError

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


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    unsupported: ClassVar[Unsupported] = MappingProxyType({})

    @classmethod
    def read(cls, document: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in document.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in given and given[name] not in neutral:
                other = f" other than {json.dumps(neutral[0])}" if neutral else ""
                raise FieldError(name, f"finback does not support {name}{other}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            raise FieldError(name, f"{name}: {cause}.") from None


class StreamOptions(Fields):
    include_usage: bool | None = None


class GenerationFields(Fields):
    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            # OpenAI's
            "n": (1,),
            "best_of": (1,),
            "echo": (False,),
            "frequency_penalty": (0,),
            "presence_penalty": (0,),
            "logit_bias": ({},),
            "response_format": ({"type": "text"},),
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
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_k: int = Field(default=0, ge=-1)  # vLLM's clients turn it off with -1
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    stop: list[str] = Field(default_factory=list)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def submit(
        self,
        job: Job,
        prompt: list[int],
        *,
        logprobs: int | None,
        default_max_tokens: int | None = None,
        default_top_p: float = 1.0,
    ) -> Generation:
        return job.submit(
            prompt,
            max_tokens=self.max_completion_tokens or self.max_tokens or default_max_tokens,
            temperature=self.temperature,
            top_k=min(max(self.top_k, 0), len(job.vocabulary.tokens)),
            top_p=default_top_p if self.top_p is None else self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            logprobs=logprobs,
            ignore_eos=self.ignore_eos,
        )
