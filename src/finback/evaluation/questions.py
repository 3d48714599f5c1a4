"""Questions whose answers are certain: one set for a real model, and one for `demo`.

They are far easier than the model's limits, so that no working quantisation misses one. No answer
can be had by repeating its question, except the one that is buried in it.
"""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finback.chat.prompt import Message, Tool, encode_chat
from finback.chat.tokenizer import Tokenizer
from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.config import Vocabulary
from finback.weights.checkpoint import open_checkpoint


@dataclass(frozen=True)
class Question:
    """A conversation to continue, and the words that a right reply contains."""

    topic: str
    prompt: str
    answer: str  # a tool call is spelled as `name({"parameter": "value"})`
    tools: Sequence[Tool] = ()
    later: Sequence[Message] = ()  # the turns between the prompt and the reply
    thinking: bool = False

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}, *self.later]

    def is_answered_by(self, reply: str) -> bool:
        """Whether a reply has the answer in any case, and not inside a longer word or number."""
        pattern = rf"(?<![a-z0-9]){re.escape(self.answer.casefold())}(?![a-z0-9])"
        return re.search(pattern, reply.casefold()) is not None


@dataclass(frozen=True)
class BuriedFact:
    """A fact, and the question about it that follows `distance` tokens of other text."""

    fact: str
    prompt: str
    answer: str
    distance: int

    def question(self, tokenizer: Tokenizer, distance: int) -> Question:
        """Bury the fact at least `distance` tokens back.

        The prompt ends just inside a page. So a cached run reads few tokens again, and its reply
        depends on the snapshot that it resumed from.
        """
        bare = self._around("")
        length = len(encode_chat(tokenizer, bare.messages, thinking=False).tokens)
        page_end, filler, sentences = pages_for(length + distance) * PAGE_TOKENS, [], _sentences()
        while length <= page_end:
            filler.append(next(sentences))
            length += len(tokenizer.encode(filler[-1], markers=False))
        return self._around("".join(filler))

    def _around(self, filler: str) -> Question:
        return Question("recall", f"{self.fact}{filler} {self.prompt}", self.answer)


@dataclass(frozen=True)
class Exam:
    """All that one kind of model is asked."""

    questions: Sequence[Question]
    buried: BuriedFact
    max_logprob_gap: float  # nats between a cached run and a cold one that rounding can explain

    def transcript(self) -> list[Message]:
        """The plain questions with their answers, as one conversation whose topics alternate."""
        plain = [each for each in self.questions if not (each.tools or each.thinking)]
        topics = [list(group) for _, group in itertools.groupby(plain, lambda each: each.topic)]
        messages: list[Message] = []
        for each in filter(None, itertools.chain(*itertools.zip_longest(*topics))):
            messages += [*each.messages, {"role": "assistant", "content": each.answer}]
        return messages[:-1]


def exam_for(vocabulary: Vocabulary) -> Exam:
    """The exam for a model. A copy of `demo` is known by its vocabulary, whatever its weights."""
    return _demo_exam() if vocabulary == open_checkpoint("demo").vocabulary else _real_exam()


def _real_exam() -> Exam:
    prints = "What does this Python program print? Reply with the output alone.\n\n"
    plain = {
        "facts": {
            "What is the capital of France? Answer in one word.": "Paris",
            "Which planet of the solar system is the largest? Answer in one word.": "Jupiter",
            "In which year did the Second World War end? Reply with the year alone.": "1945",
            "Who wrote Romeo and Juliet? Reply with the name alone.": "Shakespeare",
        },
        "sums": {
            "What is 17 + 25? Reply with the number alone.": "42",
            "What is 12 times 12? Reply with the number alone.": "144",
            "What is 1000 - 250? Reply with the number alone.": "750",
        },
        "code": {
            f"{prints}print(sum([10, 20, 30]))": "60",
            f"{prints}def double(x):\n    return 2 * x\n\nprint(double(8))": "16",
            "Which keyword begins a function's definition in Python? Answer in one word.": "def",
        },
        "scripts": {
            "中国的首都是哪个城市？请只回答城市名。": "北京",  # noqa: RUF001
            "Как называется столица России? Ответь одним словом.": "Москва",
            "日本の首都はどこですか。都市名だけを漢字で答えてください。": "東京",
            "ما هي عاصمة مصر؟ أجب بكلمة واحدة.": "القاهرة",
        },
    }
    tool = _tool("get_order", "Look up the status of an order.", "order_id")
    asked, arguments = (
        "Look up order KX7731, and tell me who delivers it.",
        '{"order_id": "KX7731"}',
    )
    result = _tool_turns("get_order", arguments, '{"status": "shipped", "carrier": "Pelican"}')
    apples = "I have 3 boxes with 7 apples in each. How many apples is that? Answer in digits."
    return Exam(
        [
            *_plain(plain),
            Question("thinking", apples, "21", thinking=True),
            Question("tools", asked, f"get_order({arguments})", [tool]),
            Question("tools", asked, "Pelican", [tool], result),
        ],
        BuriedFact(
            "Read these notes. The password of the lighthouse is marigold.",
            "What is the password of the lighthouse? Answer in one word.",
            "marigold",
            distance=30_000,
        ),
        max_logprob_gap=2.0,  # wide, since a tiny change can flip an indexer's or a router's choice
    )


def _demo_exam() -> Exam:
    capitals = {
        "France": "Paris",
        "Kenya": "Nairobi",
        "Brazil": "Brasília",
        "New Zealand": "Wellington",
        "Ethiopia": "Addis Ababa",
        "Iceland": "Reykjavik",
    }
    terms = [(2, 2), (7, 12), (20, 19), (0, 13), (9, 8), (16, 5), (11, 14), (18, 6)]
    sky = "The sky is blue because air scatters blue light more than red light."
    plain = {
        "facts": {
            f"What is the capital of {country}?": f"The capital of {country} is {city}."
            for country, city in capitals.items()
        }
        | {"Why is the sky blue?": sky},
        "sums": {f"What is {a} plus {b}?": f"{a} plus {b} equals {a + b}." for a, b in terms},
    }
    tool = _tool("get_weather", "Get the weather for a city.", "city")
    asked, arguments = "What's the weather in Oslo?", '{"city": "Oslo"}'
    result = _tool_turns("get_weather", arguments, "foggy, 8°C")
    return Exam(
        [
            *_plain(plain),
            Question("thinking", "What is 3 plus 15?", "3 plus 15 equals 18.", thinking=True),
            Question("tools", asked, f"get_weather({arguments})", [tool]),
            Question("tools", asked, "It is foggy and 8 degrees in Oslo.", [tool], result),
        ],
        BuriedFact(
            "Remember the word lantern.",
            "What was the word?",
            "The word was lantern.",
            distance=600,
        ),
        max_logprob_gap=0.3,
    )


def _plain(topics: dict[str, dict[str, str]]) -> list[Question]:
    return [Question(topic, *pair) for topic, pairs in topics.items() for pair in pairs.items()]


def _tool(name: str, description: str, parameter: str) -> Tool:
    properties = {parameter: {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_turns(name: str, arguments: str, result: str) -> list[Message]:
    call = {"id": "call_0", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": result},
    ]


def _sentences() -> Iterator[str]:
    """Endless dull sentences, the same on every run. They vary, or pooling them would be easy."""
    parts = (
        ("The teacher", "A farmer", "The old doctor", "Her brother", "A young driver", "The cook"),
        ("found", "sold", "moved", "painted", "cleaned", "lost", "counted", "bought"),
        ("some chairs", "the boxes", "a table", "two doors", "the books", "a small boat"),
        ("near the school", "at the market", "behind the house", "in town", "by the road"),
        ("before dark", "last week", "in the morning", "after work", "that winter"),
    )
    choices = random.Random(0)
    while True:
        yield f" {' '.join(map(choices.choice, parts))}."
