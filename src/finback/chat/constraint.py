"""Structured output: token masks that hold a reply to a schema, a call or a thinking budget.

Compiling is the slow part, and happens in the caller's thread. The engine's thread only steps a
matcher, for which llguidance bounds the work and releases the GIL.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLParserLimits

from finback.chat.grammar import Schema, answer_grammar, block_grammar, block_rules
from finback.chat.markup import DSML
from finback.chat.prompt import Prompt
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a request demands of its reply: a JSON schema, tool calls or a thinking budget."""

    schema: Schema | None = None  # the content must be JSON that fits this
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each callable tool's parameters
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit
    must_call: bool = False
    one_call: bool = False
    thinking_budget: int | None = None  # the most tokens of reasoning


class CompiledRules:
    """A request's `Rules` as llguidance matchers, compiled once for all of its choices.

    The constructor raises `RequestError` for rules that cannot be enforced.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, rules: Rules) -> None:
        self.tokenizer = tokenizer
        self.thinking = prompt.thinking
        self.budget = rules.thinking_budget if prompt.thinking else None
        self.think_end = tokenizer.marker_id("</think>")
        self.dsml = tokenizer.marker_id(DSML) if rules.tools else None
        self.answer: LLMatcher | None = None  # takes over when the thinking ends
        self.block: LLMatcher | None = None  # takes over at a marker in free text
        block = None
        if self.dsml is not None and (rules.must_call or rules.strict or rules.schema is not None):
            schemas = {name: self._enforced(name, rules, self.dsml) for name in rules.tools}
            block = block_rules(schemas, self.dsml, one_call=rules.one_call)
            self.block = self._compile(block_grammar(block), "the tools' parameters")
        if rules.must_call or rules.schema is not None:
            schema = None if rules.must_call else rules.schema
            self.answer = self._compile(answer_grammar(schema, block, self.dsml), "the schema")

    def start(self) -> "ReplyConstraint | None":
        """Return a fresh constraint for one generation, or None if any reply would do."""
        is_free = self.answer is None and self.block is None and self.budget is None
        return None if is_free else ReplyConstraint(self)

    def _enforced(self, name: str, rules: Rules, dsml: int) -> Schema | None:
        """Return the schema that a tool's arguments are held to, or None if they are free.

        A forced call also keeps to a schema that is not strict, where that is possible.
        """
        schema = rules.tools[name]
        is_closed = schema.get("properties") and not schema.get("additionalProperties")
        if name not in rules.strict and not (rules.must_call and is_closed):
            return None
        try:
            block = block_rules({name: schema}, dsml, one_call=True)
            self._compile(block_grammar(block), f"the parameters of the tool {name!r}")
        except RequestError:
            if name in rules.strict:
                raise
            return None
        return schema

    def _compile(self, grammar: str, subject: str) -> LLMatcher:
        matcher = LLMatcher(
            self.tokenizer.token_trie,
            LLMatcher.grammar_from_lark(grammar),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),  # verbose errors would quote the reply
        )
        matcher.compute_bitmask()  # the first mask is the slowest, and can still fail
        if matcher.is_error():
            raise RequestError(f"Cannot enforce {subject}: {_cause(matcher)}")
        return matcher


class ReplyConstraint:
    """The `Constraint` of one generation, which gives the engine a mask for each next token.

    Reasoning and free text are left alone, except that the end-of-sequence token is masked while
    JSON or a call is still required.

    A call that starts inside the reasoning is held to its schema like any other.
    """

    def __init__(self, rules: CompiledRules) -> None:
        self._rules = rules
        self._thinking = rules.thinking
        self._budget = rules.budget
        self._answer = rules.answer and rules.answer.deep_copy()
        self._block = rules.block and rules.block.deep_copy()
        self._matcher = None if self._thinking else self._answer
        vocabulary = rules.tokenizer.vocabulary
        self._eos = vocabulary.eos
        self._size = len(vocabulary.tokens)
        self._all_but_eos = _mask(self._size, [self._eos], invert=True) if self._answer else None

    def allowed(self) -> bytes | None:
        if self._matcher is not None:
            mask = self._matcher.compute_bitmask()
            self._check(self._matcher)
            return mask
        if self._budget == 0 and self._rules.think_end is not None:
            return _mask(self._size, [self._rules.think_end])
        return self._all_but_eos

    def advance(self, token: int) -> None:
        if self._matcher is not None:
            if not (token == self._eos and self._matcher.is_accepting()):
                self._matcher.consume_token(token)
                self._check(self._matcher)
        elif token == self._rules.dsml:
            self._matcher, self._budget = self._block, None
        elif self._thinking and token == self._rules.think_end:
            self._matcher, self._budget, self._thinking = self._answer, None, False
        elif self._budget:
            self._budget -= 1

    @staticmethod
    def _check(matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise RequestError(f"The reply could not be held to its schema: {_cause(matcher)}")


def _mask(size: int, tokens: Iterable[int], *, invert: bool = False) -> bytes:
    """Return a bitmask of `size` bits that allows only `tokens`, or with `invert` all others."""
    bits = sum(1 << token for token in tokens)
    if invert:
        bits ^= (1 << size) - 1
    return bits.to_bytes(-(-size // 8), "little")


def _cause(matcher: LLMatcher) -> str:
    """Return a matcher's error, without references to a grammar that the client never saw."""
    cause = matcher.get_error().partition("\n")[0]
    if cause.startswith("NoExtension"):
        return "nothing can satisfy it"
    return re.sub(r"^at \d+\(\d+\): ", "", cause)
