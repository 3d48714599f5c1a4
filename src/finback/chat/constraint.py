"""Structured output: token masks that hold a reply to a schema, a pattern, a call or a budget.

Compiling is the slow part, and happens in the caller's thread. The engine's thread only steps a
matcher, for which llguidance bounds the work and releases the GIL.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from llguidance import LLMatcher, LLParserLimits

from finback.chat.grammar import answer_grammar, block_grammar, block_rules
from finback.chat.markup import DSML
from finback.chat.patterns import counted_strings, rehearse
from finback.chat.prompt import Prompt
from finback.chat.rules import Rules
from finback.chat.schema import Schema, respelled
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import EngineError, RequestError

MAX_REHEARSALS = 32
"""The most patterns that are tried for one request. The others can still fail in the reply."""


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
        self.block: LLMatcher | None = None  # takes over at a marker that begins a line
        # Why a matcher gave up in a reply. The other choices then end without repeating its work.
        self.failure: RequestError | None = None
        self._rehearsed: set[str] = set()
        block = None
        if self.dsml is not None and (rules.must_call or rules.strict or rules.schema is not None):
            block = self._compile_block(rules, self.dsml)
        if rules.must_call or rules.schema is not None:
            schema = None if rules.must_call else rules.schema
            grammar = answer_grammar(schema, block, self.dsml, strict=rules.strict_schema)
            if schema is not None:
                self._rehearse(schema, strict=rules.strict_schema)
            self.answer = self._compile(grammar, "the schema")
        elif rules.regex is not None:
            self.answer = self._compile_regex(rules.regex)

    def start(self) -> "ReplyConstraint | None":
        """Return a fresh constraint for one generation, or None if any reply would do."""
        is_free = self.answer is None and self.block is None and self.budget is None
        return None if is_free else ReplyConstraint(self)

    @contextmanager
    def taking_blame(self) -> Iterator[None]:
        """Wrap the reading of a reply, so that rules that fail in it are the request's error."""
        try:
            yield
        except EngineError:
            if self.failure is None:
                raise
            raise self.failure from None

    def _compile_regex(self, regex: str) -> LLMatcher:
        is_counted = any(counted_strings({"pattern": regex}))
        matcher = self._compile(LLMatcher.grammar_from_regex(regex), "the regular expression")
        if is_counted:
            trial = matcher.deep_copy()
            rehearse(trial, self.tokenizer)
            if trial.is_error():
                raise RequestError(f"Cannot enforce the regular expression: {_cause(trial)}")
        return matcher

    def _compile_block(self, rules: Rules, dsml: int) -> str:
        """Set the matcher of a block of calls, and return the block's Lark rules.

        A forced call also keeps to a schema that is not strict, where that is possible.
        """
        tags = self.tokenizer.format.tags

        def compile_with(schemas: Mapping[str, Schema]) -> str:
            tools = {name: schemas.get(name) for name in rules.tools}
            block = block_rules(tools, dsml, tags, one_call=rules.one_call)
            for schema in schemas.values():
                self._rehearse(schema, strict=True)
            self.block = self._compile(block_grammar(block), "the tools' parameters")
            return block

        strict = {name: schema for name, schema in rules.tools.items() if name in rules.strict}
        closed = {
            name: schema
            for name, schema in rules.tools.items()
            if rules.must_call
            and schema.get("properties")
            and not schema.get("additionalProperties")
        }
        # Too large a total is refused here, before any tool is compiled alone.
        block_rules(strict, dsml, tags, one_call=True)
        with suppress(RequestError):
            return compile_with(strict | closed)
        possible = {}
        for name, schema in (strict | closed).items():
            try:
                block = block_rules({name: schema}, dsml, tags, one_call=True)
                self._rehearse(schema, strict=True)
                self._compile(block_grammar(block), f"the parameters of the tool {name!r}")
                possible[name] = schema
            except RequestError:
                if name in strict:
                    raise
        with suppress(RequestError):
            return compile_with(possible)
        return compile_with(strict)

    def _rehearse(self, schema: Schema, *, strict: bool) -> None:
        """Refuse a schema with a pattern that exhausts the grammar engine within a few tokens."""
        for string in counted_strings(respelled(schema, strict=strict)):
            key = json.dumps(string)
            if key in self._rehearsed or len(self._rehearsed) >= MAX_REHEARSALS:
                continue
            matcher = self._matcher(answer_grammar(string, None, None))
            if not matcher.is_error():  # the whole schema may not depend on this part
                rehearse(matcher, self.tokenizer)
                if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
                    raise RequestError(
                        f"Cannot enforce the pattern {string['pattern']!r}: {_cause(matcher)}"
                    )
            self._rehearsed.add(key)

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(
            self.tokenizer.token_trie,
            grammar,  # Lark, or llguidance's own JSON
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),  # verbose errors would quote the reply
        )

    def _compile(self, grammar: str, subject: str) -> LLMatcher:
        matcher = self._matcher(grammar)
        matcher.compute_bitmask()  # the first mask is the slowest, and can still fail
        if matcher.is_error():
            raise RequestError(f"Cannot enforce {subject}: {_cause(matcher)}")
        return matcher


class ReplyConstraint:
    """The `Constraint` of one generation, which gives the engine a mask for each next token.

    Reasoning and free text are left alone, except that the end-of-sequence token is masked while
    JSON or a call is still required.

    A call that starts inside the reasoning is held to its schema like any other. A marker within
    a line is a mention, and starts nothing.
    """

    def __init__(self, rules: CompiledRules) -> None:
        self._rules = rules
        self._thinking = rules.thinking
        self._budget = rules.budget
        self._answer = rules.answer and rules.answer.deep_copy()
        self._block = rules.block and rules.block.deep_copy()
        self._matcher = None if self._thinking else self._answer
        self._line = b""  # the first two bytes of the free text's current line
        vocabulary = rules.tokenizer.vocabulary
        self._eos = vocabulary.eos
        self._size = len(vocabulary.tokens)
        self._all_but_eos = _mask(self._size, [self._eos], invert=True) if self._answer else None

    def allowed(self) -> bytes | None:
        if self._matcher is not None:
            self._check(self._matcher)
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
        elif token == self._rules.dsml and self._line in (b"", b"<"):
            self._matcher, self._budget = self._block, None
        elif self._thinking and token == self._rules.think_end:
            self._matcher, self._budget, self._thinking = self._answer, None, False
            self._line = b""
        else:
            text = self._line + self._rules.tokenizer.token_bytes(token)
            self._line = text.rpartition(b"\n")[2][:2]
            if self._budget:
                self._budget -= 1

    def _check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            cause = f"The reply could not be held to its schema: {_cause(matcher)}"
            self._rules.failure = RequestError(cause)
        if self._rules.failure is not None:
            raise self._rules.failure


def _mask(size: int, tokens: Iterable[int], *, invert: bool = False) -> bytes:
    """Return a bitmask of `size` bits that allows only `tokens`, or with `invert` all others."""
    bits = sum(1 << token for token in tokens)
    if invert:
        bits ^= (1 << size) - 1
    return bits.to_bytes(-(-size // 8), "little")


def _cause(matcher: LLMatcher) -> str:
    """Return a matcher's error, without references to a grammar that the client never saw."""
    cause, _, rest = matcher.get_error().partition("\n")
    if cause.endswith("regex parse error:") and (fault := re.search(r"^error: (.+)", rest, re.M)):
        cause = f"{cause} {fault[1]}"
    if cause.startswith("NoExtension"):
        return "nothing can satisfy it"
    return re.sub(r"^at \d+\(\d+\): ", "", cause)
