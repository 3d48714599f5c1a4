"""Tool calls as the model writes them, and a tool to offer it."""

import json
import re

from finback.core.config import V4

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


def invoke(name, arguments):
    lines = [f'<｜DSML｜invoke name="{name}">']
    for key, value in arguments.items():
        is_string = isinstance(value, str)
        text = value if is_string else json.dumps(value, ensure_ascii=False)
        opening = f'<｜DSML｜parameter name="{key}" string="{json.dumps(is_string)}">'
        lines.append(f"{opening}{text}</｜DSML｜parameter>")
    return "\n".join([*lines, "</｜DSML｜invoke>"])


def respelled(text, tokenizer):
    """Return markup in V4's spelling as the model of `tokenizer` would write it."""
    if tokenizer.vocabulary.chat_format == V4:
        return text
    return re.sub("(?<=｜DSML｜)(?:tool_(?=calls)|(?=invok|param))", " ", text)


def block(*calls):
    """Return the markup of a block of calls, each given as a name and its arguments."""
    invokes = (invoke(name, arguments) for name, arguments in calls)
    return "\n".join(["\n\n<｜DSML｜tool_calls>", *invokes, "</｜DSML｜tool_calls>"])
