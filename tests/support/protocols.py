"""One way to hold a conversation over each chat protocol, through its official SDK."""

import json
from dataclasses import dataclass, field

import anthropic

from support.waiting import PATIENCE


@dataclass
class Answer:
    reasoning: str
    content: str
    calls: list  # names, and arguments: parsed, or None where they are unclosed
    end: str  # in the words of Chat Completions
    usage: tuple  # the whole prompt, and the reply
    cached: int = field(compare=False)
    history: list = field(compare=False, repr=False)  # the SDK's own objects, to send back
    call_ids: list = field(compare=False, repr=False)


def anthropic_sdk(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=server.sdk.api_key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


class Protocol:
    """A chat protocol's client. Tools are in Chat's shape, and `force` is True or a name."""

    def __init__(self, server):
        self.server = server

    def ask(self, history="Hi", *, stream=False, thinking=True, limit=2000, **options):
        if isinstance(history, str):
            history = [{"role": "user", "content": history}]
        functions = [tool["function"] for tool in options.pop("tools", ())]
        force, schema = options.pop("force", None), options.pop("schema", None)
        request = self.request(history, thinking, limit, functions, force, schema)
        request = {name: value for name, value in request.items() if value}
        return self.send({"model": "any", **request, "extra_body": options}, stream, history)

    def close(self):
        pass


class Chat(Protocol):
    route = "/v1/chat/completions"

    def request(self, history, thinking, limit, functions, force, schema):
        named = {"type": "function", "function": {"name": force}}
        return {
            "messages": history,
            "reasoning_effort": "low" if thinking else "none",
            "max_completion_tokens": limit,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": "required" if force is True else force and named,
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        }

    def send(self, request, stream, history):
        completions = self.server.sdk.chat.completions
        if stream:
            with completions.stream(**request, stream_options={"include_usage": True}) as events:
                answer = events.until_done().current_completion_snapshot
        else:
            answer = completions.create(**request)
        (choice,) = answer.choices
        calls = choice.message.tool_calls or []
        return Answer(
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(call.function.name, _parsed(call.function.arguments)) for call in calls],
            choice.finish_reason,
            (answer.usage.prompt_tokens, answer.usage.completion_tokens),
            answer.usage.prompt_tokens_details.cached_tokens,
            [*history, choice.message],
            [call.id for call in calls],
        )

    def results(self, pairs):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in pairs]


class Responses(Protocol):
    route = "/v1/responses"

    def request(self, history, thinking, limit, functions, force, schema):
        named = {"type": "function", "name": force}
        return {
            "input": history,
            "reasoning": {"effort": "low" if thinking else "none"},
            "max_output_tokens": limit,
            "tools": [{"type": "function", **function} for function in functions],
            "tool_choice": "required" if force is True else force and named,
            "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        }

    def send(self, request, stream, history):
        answer = self._streamed(request) if stream else self.server.sdk.responses.create(**request)
        thoughts = [item for item in answer.output if item.type == "reasoning"]
        calls = [item for item in answer.output if item.type == "function_call"]
        return Answer(
            "".join(part.text for item in thoughts for part in item.content),
            answer.output_text,
            [(call.name, _parsed(call.arguments)) for call in calls],
            "length" if answer.status == "incomplete" else "tool_calls" if calls else "stop",
            (answer.usage.input_tokens, answer.usage.output_tokens),
            answer.usage.input_tokens_details.cached_tokens,
            [*history, *answer.output],
            [call.call_id for call in calls],
        )

    def _streamed(self, request):
        """The last event holds the whole response, which the deltas before it must add up to."""
        with self.server.sdk.responses.stream(**request) as stream:
            events = list(stream)
        answer = events[-1].response
        for item in answer.output:
            own = [e for e in events if hasattr(e, "delta") and e.item_id == item.id]
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            for kind in {e.type for e in own} or [None]:  # reasoning also comes as a summary
                assert "".join(e.delta for e in own if e.type == kind) == whole
        return answer

    def results(self, pairs):
        kind = "function_call_output"
        return [{"type": kind, "call_id": id, "output": text} for id, text in pairs]


class Messages(Protocol):
    route = "/v1/messages"

    def __init__(self, server):
        super().__init__(server)
        self.sdk = anthropic_sdk(server)

    def request(self, history, thinking, limit, functions, force, schema):
        output = {"format": {"type": "json_schema", "schema": schema}} if schema else {}
        renamed = {"parameters": "input_schema"}
        return {
            "messages": history,
            "thinking": {"type": "adaptive" if thinking else "disabled"},
            "output_config": {"effort": "low", **output},
            "max_tokens": limit,
            "tools": [{renamed.get(key, key): f[key] for key in f} for f in functions],
            "tool_choice": {"type": "any"}
            if force is True
            else force and {"type": "tool", "name": force},
        }

    def send(self, request, stream, history):
        if stream:
            with self.sdk.messages.stream(**request) as events:
                texts = {}
                for event in events:
                    if event.type == "content_block_delta" and hasattr(event.delta, "partial_json"):
                        texts[event.index] = texts.get(event.index, "") + event.delta.partial_json
                answer = events.get_final_message()
        else:
            answer = self.sdk.messages.create(**request)
        calls = [block for block in answer.content if block.type == "tool_use"]
        inputs = map(_parsed, texts.values()) if stream else (call.input or None for call in calls)
        cached = answer.usage.cache_read_input_tokens
        ends = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
        return Answer(
            "".join(block.thinking for block in answer.content if block.type == "thinking"),
            "".join(block.text for block in answer.content if block.type == "text"),
            [(call.name, arguments) for call, arguments in zip(calls, inputs, strict=True)],
            ends[answer.stop_reason],
            (answer.usage.input_tokens + cached, answer.usage.output_tokens),
            cached,
            [*history, {"role": "assistant", "content": answer.content}],
            [call.id for call in calls],
        )

    def results(self, pairs):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in pairs]
        return [{"role": "user", "content": blocks}]

    def close(self):
        self.sdk.close()


PROTOCOLS = (Chat, Responses, Messages)
