"""Sorts a reply's tokens into reasoning, content and tool calls as they are sampled.

Markers are recognised by id, and any sequence of tokens parses. A tag that the prose only mentions
comes out as text, and structure never does. A call's arguments are valid JSON only if its markup
has one reading. Otherwise they are left unclosed, so that no client runs the wrong command.
`docs/tool-calls.md` states the rules.
"""

import re
import secrets

from finback.chat.calls import Began, CallEvent, Ended, read_calls
from finback.chat.decoding import Stop, StopStrings, utf8_decoder
from finback.chat.lookahead import (
    MAX_DETOURS,
    End,
    Item,
    Items,
    Reading,
    ThinkMarker,
    UnreadableError,
    closes_exactly,
    ends_thinking,
    is_marked,
    opens,
    text_of,
)
from finback.chat.markup import DSML, MARK, Kind, Tag, TagScanner, bare_tags
from finback.chat.prompt import Prompt
from finback.chat.prose import Prose
from finback.chat.reply import CallArguments, CallStart, Content, Delta, Reasoning, ReplyEnd
from finback.chat.signature import Signatures
from finback.chat.tokenizer import Tokenizer


class ReplyParser:
    """The reasoning and tool-call parser of one reply, which turns tokens into `Delta`s.

    Push each token, except the one that ends the sequence, until `stopped`; then call `finish`.

    Stop strings apply only to content, after the reply's first `min_tokens` tokens. With
    `one_call`, the first complete call ends the reply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stop: Stop = None,
        *,
        one_call: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self.thinking = prompt.thinking  # the next token is reasoning
        self.finish_reason: ReplyEnd | None = None  # set by `finish`
        self.cut_off = False  # a limit ended the reply, as `finish` was told
        self._tokenizer = tokenizer
        self._think_markers = {
            tokenizer.marker_id(marker.text): marker
            for marker in (ThinkMarker("<think>", False), ThinkMarker("</think>", True))
        }
        self._dsml = tokenizer.marker_id(DSML)
        self._tools = prompt.tools
        self._signatures = Signatures(prompt.schemas)
        self._one_call = one_call
        self._utf8 = utf8_decoder()
        self._scanner = TagScanner(tokenizer.format.tags)
        self._stop = StopStrings(stop, min_tokens)
        self._items = Items()
        self._prose = Prose()
        self._newlines = ""  # held back, since they may prove to be the layout of a block
        self._calls = 0
        self._call_limit_reached = False
        self._is_unreadable = False
        self._deltas: list[Delta] = []
        self._reader = self._read()

    @property
    def stopped(self) -> bool:
        """Whether the reply is complete, so that further tokens would be ignored."""
        return self._stop.stopped or self._call_limit_reached

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if any did."""
        return self._stop.found

    def push(self, token: int) -> list[Delta]:
        self._stop.count_token()
        if token in self._think_markers:
            self._scan(self._utf8.decode(b"", final=True), final=True)
            self._items.sampled.append(self._think_markers[token])
        elif token == self._dsml and self._tools:
            self._scan(self._utf8.decode(b"", final=True) + MARK)
        else:
            self._scan(self._utf8.decode(self._tokenizer.token_bytes(token)))
        next(self._reader, None)
        return self._take_deltas()

    def finish(self, *, cut_off: bool) -> list[Delta]:
        """Return the deltas that were held back, and set `finish_reason`.

        `cut_off` says that a limit, not the model, ended the reply.
        """
        self._scan(self._utf8.decode(b"", final=True))
        self._items.sampled += [*self._scanner.finish(cut_off=cut_off), End(cut_off)]
        next(self._reader, None)
        self._release_content()
        self.cut_off = cut_off and not self.stopped
        if self.cut_off or self._is_unreadable:
            self.finish_reason = "length"  # the one ending that clients take as incomplete
        else:
            self.finish_reason = "tool_calls" if self._calls else "stop"
        return self._take_deltas()

    def _scan(self, text: str, *, final: bool = False) -> None:
        if self._tools:
            self._items.sampled += self._scanner.push(text, final=final)
        elif text:
            self._items.sampled.append(text)

    def _read(self) -> Reading[None]:
        """Read the whole reply. Nothing after unreadable markup is trusted to be prose or calls."""
        index = 0
        try:
            while not isinstance(item := (yield from self._items.wait(index)), End):
                if self.stopped:
                    return
                if isinstance(item, Tag):
                    index = yield from self._read_markup(index, item)
                else:
                    index = self._read_prose(index, index + 1)
        except UnreadableError:
            self._is_unreadable = not self.stopped
        else:
            self._release_newlines()

    def _read_prose(self, start: int, end: int) -> int:
        """Pass items on as reasoning or content, and return the index after them."""
        for index, item in enumerate(self._items.sampled[start:end], start):
            if self.thinking and ends_thinking(item):
                self._release_newlines()
                self.thinking, self._prose = False, Prose()
            elif not isinstance(item, ThinkMarker) or self._follows_opening_backtick(index):
                self._prose.add(text_of(item))
                # The blank line before a block of calls belongs to the block.
                text = self._newlines + text_of(item)
                held = min(2, len(text) - len(text.rstrip("\n"))) if self._tools else 0
                self._newlines = "\n" * held
                self._emit_text(text[: len(text) - held])
        return end

    def _follows_opening_backtick(self, index: int) -> bool:
        """Whether the prose before an item has just opened a code span, and not closed code."""
        before = self._items.text_before(index, 3)
        if before.endswith("``"):
            return re.fullmatch(r"[\s(]?``", before) is not None
        return self._prose.last == "`" and self._prose.in_code

    def _read_markup(self, start: int, first: Tag) -> Reading[int]:
        """Read from a tag in the prose, as calls, debris or a mention. Return where that ends."""
        items, prose = self._items, self._prose
        index = end = start
        while isinstance(item := items[index], Tag) and item.name is None:
            if index > start and not prose.starts_line and _opens_block(items, index):
                return self._read_prose(start, index)  # a sentence ends with the tags so far
            end = index + 1
            index = yield from items.skip_space(end)
        tags = [tag for tag in items.sampled[start:end] if isinstance(tag, Tag)]
        has_block = any(not tag.closes for tag in tags)
        is_glued_block = has_block and "\n" in items.text(end, index)
        stands_alone = not prose.in_code and (prose.starts_line or is_glued_block)
        is_markup = stands_alone and not self.thinking and not isinstance(item, str)
        if is_markup and any(map(_is_unreadable_call, tags)):
            raise UnreadableError
        if opens(item, Kind.CALL) and (yield from self._has_body(index, item, has_block)):
            if stands_alone and not self.thinking:
                self._newlines = ""
                return (yield from read_calls(items, index, self._signatures, self._emit_call))
            return (yield from self._read_possible_example(start, index, stands_alone))
        if stands_alone and not self.thinking and (yield from self._opens_bare_block(start)):
            raise UnreadableError
        is_cut = isinstance(item, End) and item.cut_off
        if prose.in_code or not (first.is_marked and (first.kind or is_cut or has_block)):
            return self._read_prose(start, max(end, start + 1))
        if tags and (first.kind or is_cut) and (yield from self._is_debris(start, end, tags)):
            self._newlines = ""
            return index if isinstance(item, End) else end
        is_tag = first.kind or is_marked(item) or first.text.startswith("<")
        if prose.starts_line and not first.closes and is_tag:
            return (yield from self._read_lost_call(start, has_block))
        return self._read_prose(start, max(end, start + 1))

    def _opens_bare_block(self, start: int) -> Reading[bool]:
        """Whether a block's tag has lost its marker, and damaged calls with markers follow it."""
        items, index, depth = self._items, start + 1, 1
        tag = items[start]
        if not isinstance(tag, Tag) or tag.is_marked or tag.closes or tag.kind is not Kind.BLOCK:
            return False
        if items.detours >= MAX_DETOURS:
            return False
        items.detours += 1
        while depth and not is_marked(item := (yield from items.wait(index))):
            if isinstance(item, End):
                return False
            if isinstance(item, Tag) and item.kind is Kind.BLOCK:
                depth += -1 if item.closes else 1
            index += 1
        is_next = not items.text(start + 1, index).strip()
        return depth > 0 and (is_next or self._starts_with_bare_call(start + 1, index))

    def _starts_with_bare_call(self, start: int, end: int) -> bool:
        """Whether items begin with the tag of an offered tool's call, without its marker."""
        tag = next(bare_tags(self._items.text(start, end).lstrip()), None)
        return tag is not None and tag.start == 0 and tag.name in self._signatures

    def _has_body(self, index: int, tag: Tag, has_block: bool) -> Reading[bool]:
        """Whether a call's opening tag is followed by what a call holds, and not by a sentence."""
        following = yield from self._items.peek(index + 1)
        if isinstance(following, End):
            return has_block or tag.is_self_closing or following.cut_off
        if isinstance(following, str):
            return following.lstrip().startswith(("{", "<")) or (has_block and tag.is_self_closing)
        return isinstance(following, Tag) or tag.is_self_closing

    def _read_possible_example(self, start: int, index: int, stands_alone: bool) -> Reading[int]:
        """Read calls in the reasoning, in code or in a sentence. They count if nothing follows."""
        items = self._items
        events: list[CallEvent] = []
        is_quoted = self._follows_opening_backtick(start)
        # In the middle of a sentence, only a block's tag tells a call from an example.
        before = items.text_before(start).rstrip(" \t")
        is_in_sentence = bool(before) and not before.endswith(("\n", "</think>"))
        has_block = any(isinstance(t, Tag) and not t.closes for t in items.sampled[start:index])
        if items.detours >= MAX_DETOURS:
            return self._read_prose(start, index + 1)
        try:
            end = yield from read_calls(items, index, self._signatures, events.append)
        except UnreadableError:
            items.detours += 1
            if not stands_alone:
                return self._read_prose(start, index + 1)
            while not isinstance(item := (yield from items.wait(index)), End):
                if ends_thinking(item):
                    return self._read_prose(start, index)
                index += 1
            self._replay(events)
            raise
        if is_in_sentence and not has_block:
            return self._read_prose(start, _end_of_example(items, index, end))
        following = yield from items.peek(end)
        if isinstance(following, End):
            is_last = stands_alone or not following.cut_off
        else:
            is_last = self.thinking and ends_thinking(following)
        if is_quoted or not is_last:
            return self._read_prose(start, end)
        self._replay(events)
        return end

    def _is_debris(self, start: int, end: int, tags: list[Tag]) -> Reading[bool]:
        """Whether tags that open no call are left over from markup, and not part of a sentence."""
        prose = self._prose
        is_glued = not (prose.last.isspace() or prose.last in "'\"(")
        if all(tag.closes for tag in tags) and "\n" in self._items.text(start, end):
            return True
        if isinstance((yield from self._items.peek(end)), End):
            return prose.starts_line or is_glued
        ends_line = (yield from self._items.first_character(end)) == "\n"
        # An argument's closing tag after a word may end an example of an argument.
        is_stray = is_glued and (tags[-1].kind is not Kind.ARGUMENT or prose.last in ".!?")
        return (prose.starts_line or is_stray) and ends_line and tags[-1].closes

    def _read_lost_call(self, start: int, has_block: bool) -> Reading[int]:
        """Read from a tag that starts a line but no call: a mention, or a call past repair."""
        items = self._items
        index = yield from items.skip_space(start + 1)
        # After a block's tag and a call's, any later call may be one that an argument quotes.
        has_call = has_block and is_marked(items[index])
        is_open = opens(items[start], Kind.ARGUMENT)  # an argument has begun and not ended
        has_json = text_of(items[index]).lstrip().startswith(("{", "["))
        has_argument = is_open or has_json
        last: Item = items[start]
        while not isinstance(item := (yield from items.wait(index)), End):
            if self.thinking and ends_thinking(item):
                return self._read_prose(start, index)
            may_begin = _opens_block(items, index) or (
                opens(item, Kind.CALL) and items.starts_line(index)
            )
            if may_begin and not has_call:
                break
            if is_marked(item) and item.kind is Kind.ARGUMENT:
                is_open = not item.closes and items.starts_line(index)
                has_argument = has_argument or is_open
            if not text_of(item).isspace():
                last = item
            index += 1
        ends_as_markup = is_marked(last) and last.closes
        has_argument = has_argument or self._starts_with_bare_call(start + 1, index)
        if isinstance(item, End):
            is_lost = ends_as_markup or (has_block and has_argument)
        else:
            is_lost = is_open or (has_block and (has_argument or ends_as_markup))
            is_lost = is_lost or (has_argument and closes_exactly(last, Kind.CALL))
        if is_lost:
            raise UnreadableError
        return self._read_prose(start, index)

    def _replay(self, events: list[CallEvent]) -> None:
        self._newlines = ""
        for event in events:
            self._emit_call(event)

    def _emit_call(self, event: CallEvent) -> None:
        if self.stopped:
            return
        match event:
            case Began(name):
                self._release_content()
                self._prose = Prose()
                # Ascending ids keep a turn's calls in order with renderers that sort them.
                call_id = f"call_{self._calls:02}_{secrets.token_hex(12)}"
                self._deltas.append(CallStart(self._calls, call_id, name))
                self._deltas.append(CallArguments(self._calls, "{"))
                self._calls += 1
            case Ended():
                self._deltas.append(CallArguments(self._calls - 1, "}"))
                self._call_limit_reached = self._one_call
            case str() if event:
                self._deltas.append(CallArguments(self._calls - 1, event))

    def _emit_text(self, text: str) -> None:
        if not self.thinking:
            text = self._stop.push(text)
        if text and not self._call_limit_reached:
            self._deltas.append(Reasoning(text) if self.thinking else Content(text))

    def _release_newlines(self) -> None:
        self._emit_text(self._newlines)
        self._newlines = ""

    def _release_content(self) -> None:
        if text := self._stop.flush():
            self._deltas.append(Content(text))

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas


def _is_unreadable_call(tag: Tag) -> bool:
    """Whether a tag without a readable name was still meant to open a call."""
    return tag.is_marked and tag.kind is Kind.CALL and not tag.closes and "=" in tag.text


def _end_of_example(items: Items, start: int, end: int) -> int:
    """Return where a run of calls ends, or where a block opens after one of them."""
    last = start
    for index in range(start, end):
        if _opens_block(items, index) and closes_exactly(items[last], Kind.CALL):
            return last + 1
        if not text_of(items[index]).isspace():
            last = index
    return end


def _opens_block(items: Items, index: int) -> bool:
    """Whether an item is a block's opening tag at the start of a line."""
    item = items[index]
    is_opener = is_marked(item) and item.kind is Kind.BLOCK and not item.closes
    return is_opener and items.starts_line(index)
