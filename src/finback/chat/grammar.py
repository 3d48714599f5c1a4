"""The grammars of structured output, in llguidance's dialect of Lark.

A call's arguments are not one JSON text but a tag for each, so a tool's schema is taken apart into
a rule for each property. Whatever cannot be enforced is refused.
"""

import json
from collections.abc import Iterator, Mapping

from finback.chat.call_forms import CallForm, call_forms
from finback.chat.markup import Kind, Spellings
from finback.chat.schema import ANNOTATIONS, Schema, bare, check_size, respelled, standalone
from finback.core.errors import RequestError

MAX_TOTAL_VALUES = 100_000
"""The most JSON values in all of a request's tools, where each parameter that differs from the
others counts with the definitions that it reaches."""

# Free whitespace would let a model that has lost its way pad the JSON until the limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_RAW_KEYWORDS = frozenset({"maxLength", "minLength", "type"})


def answer_grammar(
    schema: Schema | None, block: str | None, dsml: int | None, *, strict: bool = True
) -> str:
    """Return the grammar of all that follows the thinking.

    It allows JSON that fits `schema`, or a block of calls as `block_rules` defines it. Unless
    `strict`, the keywords and formats that cannot be enforced are passed over.
    """
    options = []
    if schema is not None:
        check_size(schema)
        options.append(_json(schema, strict=strict))
    if block is not None:
        # The prompt format always writes the blank line, so the next turn extends this one.
        options.append(f'"\\n\\n<" <[{dsml}]> block')
    return f"start: {' | '.join(options)}\n{block or ''}"


def block_grammar(block: str) -> str:
    """Return the grammar of the rest of a block of calls that the model opened unforced."""
    return f"start: block\n{block}"


def block_rules(
    tools: Mapping[str, Schema | None], dsml: int, tags: Spellings, *, one_call: bool
) -> str:
    """Return the Lark rules that define `block`, a block of calls to `tools`.

    A tool without a schema takes any arguments.

    Each rule ends with the `<` or `</` before a marker, since the lexer cannot take text back.
    """
    mark = f"<[{dsml}]>"
    block, call, argument = tags[Kind.BLOCK], tags[Kind.CALL], tags[Kind.ARGUMENT]
    calls = []
    values = _Values(argument)
    for name, schema in tools.items():
        opening = _literal(f'{call} name="{name}">\n')
        ways = ["any_argument*"] if schema is None else values.argument_lists(name, schema, mark)
        calls += [f'{opening} {arguments} "</" {mark} "{call}>\\n"' for arguments in ways]
    any_value = f'{_RAW_OPENING} /(?s:.*)<\\// | {_JSON_OPENING} {_json({})} "</"'
    return (
        f'block: "{block}>\\n" call{"" if one_call else "+"} "</" {mark} "{block}>"\n'
        f'call: "<" {mark} ({" | ".join(calls)})\n'
        f'any_argument: "<" {mark} /{argument} name="[^"\\n]{{1,256}}" string="/ ({any_value}) '
        f'{mark} "{argument}>\\n"\n'
        f"{''.join(values.rules)}"
    )


def _literal(text: str) -> str:
    return json.dumps(text)


_RAW_OPENING, _JSON_OPENING = _literal('true">'), _literal('false">')


class _Values:
    """The rules for the values of tools' parameters. Parameters with one schema share a rule."""

    def __init__(self, word: str) -> None:
        self._word = word  # what follows the marker in an argument's tags
        self.rules: list[str] = []
        self._size = 0

    def argument_lists(self, tool: str, schema: Schema, mark: str) -> list[str]:
        """Return the grammar of each way to call a tool. No other argument is allowed."""
        check_size(schema)
        names: dict[str, str] = {}  # a `$ref` has its meaning only within one tool
        return [
            " ".join(self._arguments(form, schema, names, mark))
            for form in call_forms(tool, schema)
        ]

    def _arguments(
        self, form: CallForm, root: Schema, names: dict[str, str], mark: str
    ) -> Iterator[str]:
        for name, schema in form.properties.items():
            self._grow(check_size({name: schema}))
            value = respelled(bare(schema), strict=True)
            key = json.dumps(value)
            if key not in names:
                whole = standalone(value, root)
                self._grow(check_size(whole) if whole["$defs"] else 0)
                names[key] = f"value_{len(self.rules)}"
                self.rules.append(f"{names[key]}: {_json(whole)}\n")
            spellings = [f"{_RAW_OPENING} {raw}" for raw in _raw_strings(value)]
            spellings.append(f'{_JSON_OPENING} {names[key]} "</"')
            opening = _literal(f'{self._word} name="{name}" string="')
            rule = f'"<" {mark} {opening} ({" | ".join(spellings)}) {mark} "{self._word}>\\n"'
            yield rule if name in form.required else f"({rule})?"

    def _grow(self, values: int) -> None:
        self._size += values
        if self._size > MAX_TOTAL_VALUES:
            raise RequestError(
                f"Cannot enforce tools whose parameters have more than {MAX_TOTAL_VALUES} JSON "
                "values, counting a definition for each parameter that refers to it."
            )


def _raw_strings(schema: object) -> Iterator[str]:
    """Yield patterns for the strings that fit `schema`, raw as the model writes them.

    A raw string has no quotes or escapes.

    Strings with rules that are not covered here, such as a pattern, must be written as JSON.
    """
    if not isinstance(schema, Mapping):
        return
    keywords = schema.keys() - ANNOTATIONS
    kinds = schema.get("type", "string")
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        for option in schema["anyOf"]:
            yield from _raw_strings(option)
    elif keywords - {"type"} in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        if isinstance(values, list):
            yield from (_literal(f"{value}</") for value in values if isinstance(value, str))
    elif keywords <= _RAW_KEYWORDS:
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        if type(shortest) is int and (longest is None or type(longest) is int):
            yield f"/(?s:.{{{shortest},{'' if longest is None else longest}}})<\\//"


def _json(schema: Schema, *, strict: bool = True) -> str:
    options = {**_LAYOUT, "lenient": not strict}
    return f"%json {json.dumps({**respelled(schema, strict=strict), 'x-guidance': options})}"
