"""A `Model`: an engine over a stage, with a tokenizer. `finback.load` makes one."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, SupportsIndex, TypedDict, Unpack

from finback.api.rules import ResponseFormat, ToolChoice, reply_rules
from finback.api.stream import Stream, reply_deltas, text_deltas
from finback.chat.constraint import CompiledRules
from finback.chat.decoding import Stop, TextDecoder
from finback.chat.parser import ReplyParser
from finback.chat.prompt import Message, Tool, encode_chat
from finback.chat.reply import Delta
from finback.chat.tokenizer import Tokenizer
from finback.core.config import Vocabulary
from finback.core.errors import EngineError, RequestError
from finback.core.placement import LOCAL, ExpertReport, Placement
from finback.core.sampling import Constraint, Sampling, whole_number
from finback.engine.cache.settings import CacheSettings
from finback.engine.engine import Engine, Stats
from finback.engine.generation import FORKED, Generation
from finback.engine.logits_processor import LogitsProcessor, checked_stop_tokens
from finback.engine.speculation.settings import Speculation
from finback.stage.interface import Replannable, Stage, StageHealth

if TYPE_CHECKING:
    from torch import Tensor

_log = logging.getLogger(__name__)


class TextOptions(TypedDict, total=False):
    """The options that `generate` and `chat` pass on to `Model.submit`."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    ignore_eos: bool
    repetition_penalty: float
    min_tokens: int
    stop_token_ids: Iterable[int]
    cache_salt: str | None


class Model:
    """A loaded model. Requests may come from any number of threads and tasks, and are batched.

    `load` makes one. The constructor takes any `Stage`, so a scripted one can stand in for weights.
    It belongs to the process that made it. In a forked child, using it raises `EngineError`.
    """

    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        placement: Placement,
        stage: Stage,
        cache: CacheSettings | None = None,
        speculation: Speculation | None = None,
        decoder_lead: int = 0,
    ) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self._placement = placement
        self._replanner = stage if isinstance(stage, Replannable) else None
        self._stage = stage
        self._pid = os.getpid()
        devices = [(each.node, each.device) for each in placement.stages]
        self._engine = Engine(
            stage,
            placement.capacity,
            vocab=len(vocabulary.tokens),
            eos=vocabulary.eos,
            devices=max(len(set(devices)), 1),
            blocking=devices == [(LOCAL, "cpu")],
            cache=cache,
            speculation=speculation,
            decoder_lead=decoder_lead,
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.vocabulary)

    @property
    def placement(self) -> Placement:
        """Where each layer runs. With `replan` it changes as workers are lost and return."""
        return self._replanner.placement if self._replanner else self._placement

    @placement.setter
    def placement(self, placement: Placement) -> None:  # a plain attribute in release 0.1
        self._placement = placement

    @property
    def ctx(self) -> int:
        """The length of the longest sequence, prompt and answer together."""
        return self.placement.capacity.ctx

    @property
    def failure(self) -> str | None:
        """Why no request can be served (closed, failed, or short of a worker), or else None."""
        return FORKED if self._forked else self._engine.failure

    @property
    def fatal(self) -> bool:
        """Whether a step has failed for good, so that only loading the model again can help."""
        return self._forked or self._engine.fatal

    def stats(self) -> Stats:
        """Report the queue, the use of slots, pages and the prefix cache, and token totals."""
        self._refuse_fork()
        return self._engine.stats()

    def submit(
        self,
        token_ids: Iterable[SupportsIndex],
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        logprobs: int | None = None,
        ignore_eos: bool = False,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        constraint: Constraint | None = None,
        prompt_logprobs: int | None = None,
        priority: int = 0,
        group: Hashable | None = None,
        repetition_penalty: float = 1.0,
        min_tokens: int = 0,
        stop_token_ids: Iterable[int] = (),
        cache_salt: str | None = None,
    ) -> Generation:
        """Queue a request and return at once. An invalid one raises `RequestError` here.

        `max_tokens` is clamped to the room left in the context. With no seed, each request gets
        a fresh one. `prompt_logprobs` fills the generation's `prompt_scores`, with that many
        alternatives for each token.

        `repetition_penalty` counts the prompt's tokens too, and the other penalties do not. Each of
        `stop_token_ids` ends the answer as the end-of-sequence token does, and none of those is
        sampled before `min_tokens` others. Only requests with one `cache_salt` share cached tokens.

        A lower `priority` is served first, as in vLLM. Requests with one `group`, such as the
        choices of one HTTP request, count as one when slots are shared out.
        """
        self._refuse_fork()
        sampling = Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=secrets.randbits(64) if seed is None else seed,
            logprobs=logprobs,
        )
        stop_tokens = checked_stop_tokens(stop_token_ids, self._engine.vocab)
        logits_processor = LogitsProcessor(
            logit_bias=logit_bias,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repetition_penalty=repetition_penalty,
            min_tokens=min_tokens,
            end_tokens=stop_tokens | {self.vocabulary.eos},
            constraint=constraint,
            vocab=self._engine.vocab,
        )
        if (
            min_tokens
            and max_tokens is not None
            and min_tokens > whole_number("max_tokens", max_tokens)
        ):
            raise RequestError(f"min_tokens is {min_tokens}, but max_tokens is only {max_tokens}")
        if min_tokens >= self.ctx:
            raise RequestError(f"min_tokens is {min_tokens}, but the context is only {self.ctx}")
        return self._engine.submit(
            token_ids,
            sampling,
            max_tokens=max_tokens,
            ignore_eos=ignore_eos,
            stop_tokens=stop_tokens,
            logits_processor=logits_processor,
            prompt_logprobs=prompt_logprobs,
            priority=priority,
            group=group,
            cache_salt=cache_salt,
        )

    def generate(
        self,
        prompt: str | Iterable[SupportsIndex],
        *,
        stop: Stop = None,
        **options: Unpack[TextOptions],
    ) -> Stream[str]:
        """Continue raw text or token ids. Nothing is added, and markers in the text are obeyed."""
        decoder = TextDecoder(self.tokenizer, stop)
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, markers=True)
        generation = self.submit(prompt, **options)
        return Stream(generation, text_deltas(generation, decoder))

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        response_format: ResponseFormat | None = None,
        thinking: bool | None = None,
        effort: str | int | None = None,
        stop: Stop = None,
        **options: Unpack[TextOptions],
    ) -> Stream[Delta]:
        """Answer a conversation in OpenAI's shapes. `Reply.join` makes the deltas one message.

        `tool_choice` and `response_format` are enforced token by token, as the server does.
        """
        offered = () if tools is None or tool_choice == "none" else tools
        rules = reply_rules(response_format, tool_choice, offered)
        prompt = encode_chat(
            self.tokenizer,
            messages,
            tools=offered,
            thinking=thinking,
            effort=effort,
            schema=rules.schema,
        )
        rules.check(messages)
        constraint = CompiledRules(self.tokenizer, prompt, rules).start()
        parser = ReplyParser(self.tokenizer, prompt, stop, one_call=rules.one_call)
        options.setdefault("top_p", prompt.top_p)
        generation = self.submit(prompt.tokens, constraint=constraint, **options)
        return Stream(generation, reply_deltas(generation, parser))

    def logits(self, token_ids: Iterable[SupportsIndex], chunk: int | None = None) -> Tensor:
        """Run a fresh sequence, at most `chunk` tokens a step: f32 [n, vocab] on the CPU."""
        self._refuse_fork()
        import torch

        return torch.cat(self._engine.logits(token_ids, chunk))

    def peak_bytes(self) -> int:
        """The most memory that the process has held on the model's device."""
        self._refuse_fork()
        return self._stage.peak_bytes()

    def stage_health(self) -> tuple[StageHealth, ...]:
        """Say of each of `placement.stages` whether it is alive, and give its peak memory.

        It waits for no device and no worker, so a worker's peak is the last that it reported.
        """
        self._refuse_fork()
        return self._stage.health()

    def expert_report(self) -> ExpertReport:
        """Count the whole model's hot and cold experts, and the hits in layers that offload."""
        self._refuse_fork()
        stages = self.placement.stages
        lookups = self._stage.expert_report() if any(s.hybrid for s in stages) else ExpertReport()
        hot, cold = sum(s.hot_experts for s in stages), sum(s.cold_experts for s in stages)
        return replace(lookups, hot=hot, cold=cold)

    def close(self) -> None:
        """Fail the open requests, stop the engine's thread and free the memory."""
        if self._forked:  # the workers and the disk cache are the parent's
            return
        try:
            if self.failure is None and any(stage.hybrid for stage in self.placement.stages):
                _log.info("Experts: %s.", self.expert_report())
        finally:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def _refuse_fork(self) -> None:
        if self._forked:
            raise EngineError(FORKED)
