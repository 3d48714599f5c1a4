"""Sorts a reply's tokens into reasoning, content and tool calls as they are sampled.

Markers are recognised by id. Any sequence of tokens parses: a marker or a tag that is out of place
comes out as text. A call's arguments are valid JSON unless the reply ends in the middle of them
or their markup is broken. Then they are left unclosed, so that no client runs half a command.
"""

import json
import secrets
from enum import Enum, auto
from typing import NoReturn

from finback.chat.decoding import Stop, StopStrings, utf8_decoder
from finback.chat.markup import DSML, MARK, Tag, TagScanner
from finback.chat.prompt import Prompt
from finback.chat.reply import CallArguments, CallStart, Content, Delta, Reasoning, ReplyEnd
from finback.chat.tokenizer import Tokenizer


class _Inside(Enum):
    PROSE = auto()  # reasoning or content
    BLOCK = auto()  # between calls
    CALL = auto()  # between arguments
    STRING = auto()  # an argument that is emitted as it arrives
    JSON = auto()  # an argument that is held until it can be checked


class ReplyParser:
    """The reasoning and tool-call parser of one reply, which turns tokens into `Delta`s.

    Push each token, except the one that ends the sequence, until `stopped`; then call `finish`.

    Stop strings apply to content only. With `one_call`, the first complete call ends the reply.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, stop: Stop = None, *, one_call: bool = False
    ) -> None:
        self.thinking = prompt.thinking  # the next token is reasoning
        self.finish_reason: ReplyEnd | None = None  # set by `finish`
        self._tokenizer = tokenizer
        self._think_end = tokenizer.marker_id("</think>")
        self._dsml = tokenizer.marker_id(DSML)
        self._tools = prompt.tools
        self._one_call = one_call
        self._utf8 = utf8_decoder()
        self._scanner = TagScanner()
        self._stop = StopStrings(stop)
        self._inside = _Inside.PROSE
        self._held = ""  # whitespace that may prove to be layout, or a JSON argument so far
        self._calls = 0
        self._arguments = 0  # how many the current call has so far
        self._call_limit_reached = False
        self._deltas: list[Delta] = []

    @property
    def stopped(self) -> bool:
        """Whether the reply is complete, so that further tokens would be ignored."""
        return self._stop.stopped or self._call_limit_reached

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if any did."""
        return self._stop.found

    def push(self, token: int) -> list[Delta]:
        if token == self._think_end and self.thinking and not self._in_argument:
            self._drain()
            self.thinking = False
        elif token == self._dsml and self._tools:
            self._scan(self._utf8.decode(b"", final=True) + MARK)
        else:
            self._scan(self._utf8.decode(self._tokenizer.token_bytes(token)))
        return self._take_deltas()

    def finish(self, *, cut_off: bool) -> list[Delta]:
        """Return the deltas that were held back, and set `finish_reason`.

        `cut_off` says that a limit, not the model, ended the reply.
        """
        self._scan(self._utf8.decode(b"", final=True))
        if cut_off and self._inside is not _Inside.PROSE:
            self._scanner.flush()  # half a tag
        self._drain()
        if self._inside is _Inside.JSON:
            self._emit_arguments(self._take_held())
        elif self._inside is _Inside.CALL and not cut_off:
            self._end_call()  # only the closing tags are missing
        self._release_content()
        if cut_off and not self.stopped:
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if self._calls else "stop"
        return self._take_deltas()

    @property
    def _in_argument(self) -> bool:
        return self._inside in (_Inside.STRING, _Inside.JSON)

    def _scan(self, text: str) -> None:
        for item in self._scanner.push(text) if self._tools else [text]:
            self._read(item)

    def _drain(self) -> None:
        """Flush the decoder and the scanner at the end of the reasoning or of the reply.

        No character or tag spans either end.
        """
        self._scan(self._utf8.decode(b"", final=True))
        self._read(self._scanner.flush())
        if self._inside is _Inside.PROSE:
            self._emit_text(self._take_held())

    def _read(self, item: str | Tag) -> None:
        if self.stopped:
            return
        if isinstance(item, str):
            self._read_text(item)
        elif not self._read_tag(item):
            self._read_text(item.text)

    def _read_text(self, text: str) -> None:
        match self._inside:
            case _Inside.PROSE:
                # The blank line before a block of calls belongs to the block.
                text = self._take_held() + text
                newlines = min(2, len(text) - len(text.rstrip("\n"))) if self._tools else 0
                self._held = "\n" * newlines
                self._emit_text(text[: len(text) - newlines])
            case _Inside.BLOCK | _Inside.CALL if text.strip():  # only layout belongs here
                self._inside = _Inside.PROSE
                self._read_text(text)
            case _Inside.BLOCK | _Inside.CALL | _Inside.JSON:
                self._held += text
            case _Inside.STRING:
                self._emit_arguments(_quoted(text)[1:-1])

    def _read_tag(self, tag: Tag) -> bool:
        """Act on a tag, or return False if it is out of place."""
        inside = self._inside
        match tag.kind:
            case "/parameter" if self._in_argument:
                self._emit_arguments(
                    '"' if inside is _Inside.STRING else _as_json(self._take_held())
                )
                self._enter(_Inside.CALL)
            case _ if self._in_argument:
                return False
            case "parameter" if inside is _Inside.CALL:
                self._enter(_Inside.STRING if tag.is_string else _Inside.JSON)
                comma = ", " if self._arguments else ""
                self._emit_arguments(
                    f"{comma}{_quoted(tag.name)}: " + ('"' if tag.is_string else "")
                )
                self._arguments += 1
            case "invoke":  # the block's opening tag may be missing, or the last call's closing one
                if inside is _Inside.CALL:
                    self._end_call()
                self._start_call(tag.name)
            case "/invoke" if inside is _Inside.CALL:
                self._end_call()
            case "tool_calls" if inside is _Inside.PROSE:
                self._enter(_Inside.BLOCK)
            case "/tool_calls" if inside is not _Inside.PROSE:
                if inside is _Inside.CALL:
                    self._end_call()
                self._enter(_Inside.BLOCK)
            case _:
                return False
        return True

    def _enter(self, inside: _Inside) -> None:
        """Change the parser's state at a tag, and drop the whitespace before the tag."""
        self._held = ""
        self._release_content()
        self._inside = inside

    def _start_call(self, name: str) -> None:
        self._enter(_Inside.CALL)
        if not self.stopped:
            # Ascending ids keep a turn's calls in order with renderers that sort them.
            call_id = f"call_{self._calls:02}_{secrets.token_hex(12)}"
            self._deltas.append(CallStart(self._calls, call_id, name))
            self._calls += 1
            self._arguments = 0
            self._emit_arguments("{")

    def _end_call(self) -> None:
        self._emit_arguments("}")
        self._enter(_Inside.BLOCK)
        self._call_limit_reached = self._one_call

    def _emit_text(self, text: str) -> None:
        if not self.thinking:
            text = self._stop.push(text)
        if text:
            self._deltas.append(Reasoning(text) if self.thinking else Content(text))

    def _release_content(self) -> None:
        if text := self._stop.flush():
            self._deltas.append(Content(text))

    def _emit_arguments(self, text: str) -> None:
        if text and not self.stopped:
            self._deltas.append(CallArguments(self._calls - 1, text))

    def _take_held(self) -> str:
        held, self._held = self._held, ""
        return held

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(value: str) -> str:
    """Return an argument's value as JSON: unchanged if it is JSON already, and else quoted.

    Leaving it unchanged keeps the digits of its numbers.
    """
    try:
        json.loads(value, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return _quoted(value)
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
