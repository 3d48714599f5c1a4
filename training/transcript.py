"""Writes drills in DeepSeek V4's chat format."""

import json
from typing import Any

from deepseek_recipe import (
    ChatCompletionRequest,
    ConversionOptions,
    DeepseekV4Encoding,
    ModelVersion,
)

from training.drills import Tool, Turn

BOS, EOS, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
USER, ASSISTANT, REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
THINK, END_THINK, DSML = "<think>", "</think>", "｜DSML｜"


def opening(effort: str, system: str | None, tools: list[Tool] | None) -> str:
    """All that precedes the first user turn, as DeepSeek's own encoder renders it."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": "?"})
    body: dict[str, Any] = {"model": "demo", "messages": messages, "reasoning_effort": effort}
    if tools:
        body["tools"] = tools
    options = ConversionOptions().with_model_alias("demo", ModelVersion.DeepseekV4Pro)
    conversation = ChatCompletionRequest(json.dumps(body)).convert(options).conversation
    return DeepseekV4Encoding().render_conversation(conversation).prompt.partition(USER)[0]


def question(turn: Turn, *, thinking: bool) -> str:
    text = f"<tool_result>{turn.prompt}</tool_result>" if turn.from_tool else turn.prompt
    return USER + text + ASSISTANT + (THINK if thinking else END_THINK)


def answer(turn: Turn, *, thinking: bool) -> str:
    reasoning = turn.reasoning + END_THINK if thinking else ""
    return reasoning + turn.reply + (_weather_call(turn.city) if turn.city else "") + EOS


def _weather_call(city: str) -> str:
    return (
        f"\n\n<{DSML}tool_calls>\n"
        f'<{DSML}invoke name="get_weather">\n'
        f'<{DSML}parameter name="city" string="true">{city}</{DSML}parameter>\n'
        f"</{DSML}invoke>\n"
        f"</{DSML}tool_calls>"
    )
