"""Respells a conversation's messages and tools as DeepSeek's renderer takes them.

A client sends its whole history with every turn, so to refuse something in it would end the
conversation. Whatever has a reading is rendered, and the renderer gets only fields that it shows.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from finback.chat.length import Tally
from finback.core.errors import RequestError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

UNREADABLE = "[Unsupported Image]"
"""The text for an image, a sound or a file in the history or in a tool's result."""

NO_RESULT = "[No result]"
"""The result of a call that the client never answered, as when its user interrupted it."""

MAX_NAME_LENGTH = 256
"""The longest name of a tool that the reply's parser reads."""

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")

# For each type of part in the three protocols and MCP, the keys that may hold its substance.
_PART_KEYS = MappingProxyType(
    {
        **dict.fromkeys((*_TEXT_PARTS, "reasoning_text", "summary_text"), ("text", "refusal")),
        **dict.fromkeys(_THOUGHT_PARTS, ("text", "thinking", "reasoning", "data")),
        **dict.fromkeys(("image", "audio", "video"), ("source", "data", "image")),
        **dict.fromkeys(("image_url", "input_image"), ("image_url", "file_id")),
        "audio_url": ("audio_url",),
        "browser_state": ("tabs", "state_changes"),
        "computer_screenshot": ("image_url", "file_id"),
        "document": ("source",),
        "encrypted_content": ("encrypted_content",),
        "file": ("file", "data"),
        "input_audio": ("input_audio", "audio_url"),
        "input_file": ("file_data", "file_id", "file_url"),
        "resource": ("resource",),
        "search_result": ("content",),
        "tool_reference": ("tool_name",),
        "video_url": ("video_url",),
    }
)
# What such a key holds, where that is neither a string nor null.
_KEY_TYPES: Mapping[str, type | tuple[type, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("file", "input_audio", "resource", "source"), Mapping),
        **dict.fromkeys(("audio_url", "image_url", "video_url"), (Mapping, str, type(None))),
        **dict.fromkeys(("content", "state_changes", "tabs"), list),
    }
)
_FIRST_ITEMS = 256  # of a result's list, which decide whether it holds parts


def renderable_messages(messages: Sequence[Message], tally: Tally) -> list[dict[str, Any]]:
    """Return `messages` with only text in them, and with one result after each call."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise RequestError('messages must be a list, such as [{"role": "user", "content": "Hi"}].')
    newest = -1
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"messages[{index}] must be an object with a role and content.")
        if message["role"] == "user":
            newest = index
    cleaned = [
        _message(message, f"messages[{index}]", tally, is_newest=index == newest)
        for index, message in enumerate(messages)
    ]
    if cleaned and (prefix := messages[-1].get("prefix")) is not None:
        if not isinstance(prefix, bool):
            raise RequestError("The last message's prefix must be true or false.")
        cleaned[-1]["prefix"] = prefix
    return list(_with_results(cleaned))


def renderable_tools(tools: Sequence[Tool], tally: Tally) -> dict[str, dict[str, Any]]:
    """Return each tool's description and parameters by its name. The last namesake holds."""
    functions = {}
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                description, parameters = function.get("description"), function.get("parameters")
            case _:
                raise RequestError(f'tools[{index}] must have the type "function" and a name.')
        if not can_spell(name):
            raise RequestError(
                f"The name of tools[{index}] must have 1 to {MAX_NAME_LENGTH} characters, "
                "and no quotation mark or line break."
            )
        if not isinstance(description, str | None) or not isinstance(parameters, Mapping | None):
            raise RequestError(
                f"In tools[{index}], description must be a string and parameters a JSON schema."
            )
        functions[name] = {"description": description or "", "parameters": parameters or {}}
    for function in functions.values():
        tally.add(tokens=6)  # for its name, and the keys around it
        tally.add_value(function)
    return functions


def can_spell(name: str) -> bool:
    """Whether a call's markup can hold this name of a tool or a parameter."""
    return 0 < len(name) <= MAX_NAME_LENGTH and '"' not in name and "\n" not in name


def _message(given: Message, where: str, tally: Tally, *, is_newest: bool) -> dict[str, Any]:
    role = {"developer": "system", "function": "tool"}.get(given["role"], given["role"])
    if is_newest and given.get("audio"):
        raise RequestError(f"{where} has audio. This model reads only text.")
    content = given.get("content")
    if content is None and not is_newest:
        content = given.get("refusal") or (UNREADABLE if given.get("audio") else "")
    if role == "tool" and not isinstance(content, str):
        parts = result_parts(content, lambda value: _as_json(value, where, tally))
        texts, thoughts = _texts(parts, where, tally, is_newest=False)
    elif isinstance(content, Mapping) and is_part(content):
        texts, thoughts = _texts([content], where, tally, is_newest=is_newest)
    elif isinstance(content, str | list | tuple):
        texts, thoughts = _texts(content, where, tally, is_newest=is_newest)
    else:
        raise RequestError(f"{where}: content should be a string or a list of parts.")
    message: dict[str, Any] = {"role": role, "content": "\n\n".join(texts)}
    if role == "system" and len(texts) > 1:  # the renderer looks in each for a billing line
        message["content"] = [{"type": "text", "text": text} for text in texts]
    elif role == "tool":
        message["tool_call_id"] = _id(given.get("tool_call_id"))
    elif role == "assistant":
        tally.add(tokens=2)
        reasoning = given.get("reasoning_content")
        if reasoning is None:
            reasoning = given.get("reasoning")
        message["reasoning_content"] = (
            reasoning if isinstance(reasoning, str) else "\n\n".join(thoughts)
        )
        if calls := given.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise RequestError(f"{where}.tool_calls must be a list.")
            message["tool_calls"] = [_call(call, where, tally) for call in calls]
        elif function := given.get("function_call"):  # the older spelling, which has no id
            message["tool_calls"] = [_call({"function": function}, where, tally)]
    return message


def is_part(value: object) -> bool:
    """Whether a value has the shape of a part of content. A tool's own data may have a type too."""
    if not isinstance(value, Mapping) or not isinstance(kind := value.get("type"), str):
        return False
    if kind not in _PART_KEYS:
        return False
    keys = [key for key in _PART_KEYS[kind] if key in value]
    if not keys:
        return len(value) == 1
    return isinstance(value[keys[0]], _KEY_TYPES.get(keys[0], str | None))


def holds_parts(result: object) -> bool:
    """Whether a tool's result is a list of parts, and not some other JSON value."""
    if not isinstance(result, list | tuple):
        return False
    return not result or any(map(is_part, result[:_FIRST_ITEMS]))


def result_parts(result: Any, as_json: Callable[[object], str]) -> list[object]:
    """Return a tool's result as parts. Whatever is neither a part nor text is shown as JSON."""
    return [
        item
        if is_part(item)
        else {"type": "text", "text": item if isinstance(item, str) else as_json(item)}
        for item in (result if holds_parts(result) else [result])
    ]


def _texts(
    content: str | Sequence[object], where: str, tally: Tally, *, is_newest: bool
) -> tuple[list[str], list[str]]:
    """Return the text of each of a message's parts, and apart from it that of its reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    for item in [content] if isinstance(content, str) else content:
        part = {"text": item} if isinstance(item, str) else item
        if not isinstance(part, Mapping) or not isinstance(kind := part.get("type", "text"), str):
            raise RequestError(f"{where}: each part of content must be an object with a type.")
        text = part.get("text", part.get(kind))
        if kind in _TEXT_PARTS:
            if not isinstance(text, str) and (is_newest or text is not None):
                raise RequestError(f"{where}: the text of a part must be a string.")
            texts.append(text or "")
            tally.add(characters=len(texts[-1]))
        elif is_newest:
            raise RequestError(f"{where} has a part of type {kind!r}. This model reads only text.")
        elif kind not in _THOUGHT_PARTS:
            texts.append(part["text"] if isinstance(part.get("text"), str) else UNREADABLE)
        elif isinstance(text, str):
            thoughts.append(text)
    return texts, thoughts


def _call(call: object, where: str, tally: Tally) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function, **rest}:
            arguments = function.get("arguments")
        case {"function": Mapping() as nameless, **rest} if nameless.get("name") is None:
            name, arguments = "", nameless.get("arguments")  # a client lost it from a stream
        case {"custom": {"name": str(name), "input": str(text)}, **rest}:
            arguments = {"input": text}
        case _:
            raise RequestError(f"{where}.tool_calls: each call needs a function with a name.")
    tally.add(tokens=4, characters=len(name))
    if arguments is None or arguments == "":  # which the renderer would show as an argument
        arguments = "{}"
    elif isinstance(arguments, str):
        tally.add_arguments(arguments)
    else:
        arguments = _as_json(arguments, where, tally)
    function = {"name": name, "arguments": arguments}
    return {"id": _id(rest.get("id")), "type": "function", "function": function}


def _id(given: object) -> str:
    return str(given) if isinstance(given, str | int) else ""


def _as_json(value: object, where: str, tally: Tally) -> str:
    tally.add_value(value)
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{where} holds what is not JSON: {error}.") from None


def _with_results(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each assistant's turn, then its results in the order of its calls, then the rest."""
    turn: dict[str, Any] | None = None
    following: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            yield from _answered(turn, following)
            turn, following = message, []
        else:
            following.append(message)
    if turn is not None and not following:  # no result is made up for the newest calls
        yield turn
    else:
        yield from _answered(turn, following)


def _answered(
    turn: dict[str, Any] | None, following: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    calls = turn.get("tool_calls", []) if turn else []
    waiting: defaultdict[str, deque[int]] = defaultdict(deque)
    for position, call in enumerate(calls):
        waiting[call["id"]].append(position)
        # The prompt never shows an id, but the renderer sorts the calls by it.
        call["id"] = f"{position:09}"
    results: dict[int, str] = {}
    others = []
    for message in following:
        if message["role"] == "tool" and (positions := waiting.get(message["tool_call_id"])):
            results[positions.popleft()] = message["content"]
        else:
            others.append(message)
    unanswered = deque(position for position in range(len(calls)) if position not in results)
    rest = []
    for message in others:
        if message["role"] != "tool":
            rest.append(message)
        elif unanswered and not message["tool_call_id"]:
            results[unanswered.popleft()] = message["content"]
        else:  # its call has been trimmed from the history
            text = f"<tool_result>{message['content']}</tool_result>"
            rest.append({"role": "user", "content": text})
    if turn is not None:
        yield turn
    for position, call in enumerate(calls):
        content = results.get(position, NO_RESULT)
        yield {"role": "tool", "tool_call_id": call["id"], "content": content}
    yield from rest
