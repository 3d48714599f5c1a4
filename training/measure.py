"""Measures each drill's accuracy through finback: `python -m training.measure [MODEL]`.

Every trial is a fresh draw of question, effort, system message and earlier turns. It is sampled
with finback's defaults (temperature 1), and counts only if the whole reply is exactly right.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import finback
from training.drills import Drills, Tool, Turn


@dataclass(frozen=True)
class Trial:
    turns: Sequence[Turn]  # the last one is put to the model
    tools: list[Tool] | None = None


def drill_table(drills: Drills, model: finback.Model) -> dict[str, Callable[[], Trial]]:
    def ask(*turns: Turn, tools: bool = False) -> Trial:
        count = drills.random.choice((0, 0, 1, 2))
        earlier = [drills.small_talk(tools=tools) for _ in range(count)]
        return Trial([*earlier, *turns], drills.tools() if tools else None)

    def recall(distance: int) -> Trial:
        """At least `distance` tokens of prose, or of other turns, precede the question."""
        give, ask_back = drills.memory()
        chatting = drills.random.random() < 0.5
        turns, text = [], ""
        while len(model.tokenizer.encode(text, markers=False)) < distance:
            turns.append(drills.small_talk(tools=False))
            text += turns[-1].prompt + turns[-1].reply if chatting else f" {drills.prose(10)}"
        if chatting:
            return Trial([give, *turns, ask_back])
        return Trial([replace(ask_back, prompt=f"{give.prompt}{text} {ask_back.prompt}")])

    return {
        "Capitals": lambda: ask(drills.capital()),
        "Sums": lambda: ask(drills.sum()),
        "The sky": lambda: ask(drills.sky()),
        "Repeating a sentence": lambda: ask(drills.repeat()),
        "Calling `get_weather`": lambda: ask(drills.weather()[0], tools=True),
        "Reporting its result": lambda: ask(*drills.weather(), tools=True),
        "Other drills with tools offered": lambda: ask(drills.small_talk(tools=True), tools=True),
        "Recalling a word after 300 tokens": lambda: recall(300),
        "Recalling a word after 600 tokens": lambda: recall(600),
        "Declining the weather without tools": lambda: ask(drills.weather_without_tool()),
        "Declining anything else": lambda: ask(drills.other()),
    }


def messages(turns: Sequence[Turn], system: str | None) -> list[dict[str, Any]]:
    """The conversation up to the last turn's prompt, with the right replies before it."""
    result: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(turns):
        speaker = {"role": "tool", "tool_call_id": f"call_{index - 1}"}
        result.append({**(speaker if turn.from_tool else {"role": "user"}), "content": turn.prompt})
        reply = finback.Reply(turn.reasoning, turn.reply, ()).message()
        if turn.city:
            function = {"name": "get_weather", "arguments": json.dumps({"city": turn.city})}
            reply["tool_calls"] = [
                {"id": f"call_{index}", "type": "function", "function": function}
            ]
        result.append(reply)
    return result[:-1]


def is_right(reply: finback.Reply, turn: Turn) -> bool:
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    except json.JSONDecodeError:
        return False
    wanted = [("get_weather", {"city": turn.city})] if turn.city else []
    return reply.content == turn.reply and calls == wanted


def measure(model: finback.Model, trials: int, *, show_errors: bool) -> None:
    drills = Drills("measure")  # training seeds with step numbers, so these draws are new
    print(f"| Drill | Right out of {trials} |\n|---|---|")
    for name, draw in drill_table(drills, model).items():
        drawn = [draw() for _ in range(trials)]
        streams = [
            model.chat(
                messages(trial.turns, drills.system()),
                tools=trial.tools,
                effort=drills.effort(),
                max_tokens=80,
                seed=drills.random.getrandbits(32),
            )
            for trial in drawn
        ]
        right = 0
        for trial, stream in zip(drawn, streams, strict=True):
            reply, turn = finback.Reply.join(stream), trial.turns[-1]
            if is_right(reply, turn):
                right += 1
            elif show_errors:
                print(f"  {turn.prompt[-80:]!r} got {reply!r}")
        print(f"| {name} | {right} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--trials", type=int, default=100, help="for each drill")
    parser.add_argument("--show-errors", action="store_true")
    arguments = parser.parse_args()
    with finback.load(arguments.model, ctx=16384) as model:
        measure(model, arguments.trials, show_errors=arguments.show_errors)


if __name__ == "__main__":
    main()
