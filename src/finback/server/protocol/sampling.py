"""The fields that say how to sample, which every generating route shares."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Annotated, ClassVar, Self

from pydantic import AliasChoices, Field, field_validator

from finback.core.sampling import Constraint
from finback.engine.generation import Generation
from finback.server.http.admission import Ticket
from finback.server.protocol.fields import NO_LIMIT, Array, Fields, Unsupported, if_text
from finback.server.protocol.patterns import PatternFields
from finback.server.settings import Defaults

MAX_CHOICES = 256
"""The most answers, over all its prompts, that one request may ask for."""

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
"""Stop strings are limited because each token is searched for them on the event loop."""

MAX_BIASES = 1024
"""The most entries in `logit_bias`, which travel with each of the request's steps."""

MAX_STOP_TOKENS = 256
MAX_SALT_LENGTH = 1024

LIMIT_NAMES = AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens")


class GenerationFields(PatternFields):
    """A request's sampling parameters and limits, under the names of every protocol."""

    unsupported: ClassVar[Unsupported] = MappingProxyType(
        {
            # OpenAI's
            "best_of": (1,),
            "moderation": (),
            # OpenRouter's
            "top_a": (0,),
            # vLLM's
            "allowed_token_ids": (),
            "bad_words": ([],),
            "guided_grammar": (),
            "guided_json": (),
            "include_stop_str_in_output": (False,),
            "prompt_logprobs": (),
            "structured_outputs.grammar": (),
            "structured_outputs.json": (),
            "structured_outputs.json_object": (False,),
            "structured_outputs.structural_tag": (),
            "thinking_token_budget": (),
            "truncate_prompt_tokens": (),
            "use_beam_search": (False,),
            # llama.cpp's
            "dry_multiplier": (0,),
            "dynatemp_range": (0,),
            "grammar": ("",),
            "json_schema": (),
            "mirostat": (0,),
            "n_predict": (-1,),
            "top_n_sigma": (-1, 0),
            "typical_p": (1,),
            "xtc_probability": (0,),
        }
    )

    stream: bool = False
    max_tokens: Annotated[Annotated[int, Field(ge=1)] | None, NO_LIMIT] = Field(
        default=None, validation_alias=LIMIT_NAMES
    )
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_k: int = Field(default=0, ge=-1)  # vLLM's clients turn it off with -1
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(
        default=1.0,
        gt=0,
        allow_inf_nan=False,
        validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"),
    )
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    seed: int | None = None
    stop: Annotated[
        Array[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        if_text(lambda stop: [stop]),
    ] = Field(default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop"))
    stop_token_ids: Array[int] = Field(default_factory=list, max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    cache_salt: str = Field(default="", max_length=MAX_SALT_LENGTH)
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)  # lower is served first

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: object) -> object:
        """Count the entries first. Pydantic would check every one before it counted them."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"Dictionary should have at most {MAX_BIASES} items")
        return biases

    @field_validator("stop")
    @classmethod
    def _without_empty_stops(cls, stops: list[str]) -> list[str]:
        return [stop for stop in stops if stop]

    def with_defaults(self, defaults: Defaults) -> Self:
        """Return the request with the server's values for the fields that it left out."""
        values = {
            "max_tokens": defaults.max_tokens and max(defaults.max_tokens, self.min_tokens),
            "temperature": defaults.temperature,
            "top_p": defaults.top_p,
            "min_p": defaults.min_p,
        }
        absent = values.keys() - self.model_fields_set
        changes = {name: values[name] for name in absent if values[name] is not None}
        return self.model_copy(update=changes)

    def submit(
        self,
        ticket: Ticket,
        prompt: Sequence[int],
        *,
        choice: int,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
        constraint: Constraint | None = None,
        default_top_p: float = 1.0,
    ) -> Generation:
        """Submit one prompt with these sampling parameters.

        A given seed is offset by `choice`, so that the answers to one prompt differ.
        """
        return ticket.submit(
            prompt,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=min(max(self.top_k, 0), len(ticket.vocabulary.tokens)),
            top_p=default_top_p if self.top_p is None else self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            seed=None if self.seed is None else self.seed + choice,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            constraint=constraint,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt or None,
            priority=self.priority,
        )


class StreamOptions(Fields):
    include_usage: bool = False


class ChoiceFields(GenerationFields):
    """The further fields of Chat Completions and Completions, whose answers list choices."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
