"""`generate` and `chat`, over scripted tokens."""

import asyncio

import pytest

import finback
from support.dsml import WEATHER, block
from support.scripted import Pause, scripted_model
from support.vocabularies import byte_tokens, small_vocabulary

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def scripted():
    model, stage = scripted_model(small_vocabulary(), slots=1)
    with model:
        yield model, stage


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "né END more", "stop"),
        ({"stop": ["END"]}, "né ", "stop"),
        ({"stop": "END", "max_tokens": 6}, "né EN", "length"),
    ],
)
def test_generate_streams_whole_characters_and_says_why_it_ended(scripted, options, text, reason):
    model, stage = scripted
    stage.script = byte_tokens("né END more".encode())
    stream = model.generate("<｜User｜>a", **options)
    assert "".join(stream) == text
    assert (list(stream), stream.finish_reason) == ([], reason)
    assert stage.served[0].prompt == [2, *byte_tokens(b"a")]


def test_chat_sorts_a_reply_into_reasoning_content_and_calls(scripted):
    model, stage = scripted
    said = "Hm.</think>One moment." + block(("get_weather", {"city": "Oslo"}))
    stage.script = model.tokenizer.encode(said, markers=True)
    stream = model.chat(HELLO, tools=[WEATHER], temperature=0.5)
    reply = finback.Reply.join(stream)
    assert (reply.reasoning, reply.content) == ("Hm.", "One moment.")
    assert [call.arguments for call in reply.tool_calls] == ['{"city": "Oslo"}']
    assert stream.finish_reason == "tool_calls"
    assert (stage.served[0].sampling.temperature, stage.served[0].sampling.top_p) == (0.5, 0.95)


def by_a_stop_string(model):
    assert list(model.chat(HELLO, thinking=False, stop="b")) == [finback.Content("a")]


def by_leaving_the_loop(model):
    for _ in model.generate([9]):
        break


def by_closing_it_unread(model):
    model.generate([9]).close()


def by_dropping_it_unread(model):
    model.generate([9])
    model.chat(HELLO)


@pytest.mark.parametrize(
    "end_early",
    [by_a_stop_string, by_leaving_the_loop, by_closing_it_unread, by_dropping_it_unread],
)
def test_a_stream_that_ends_early_stops_the_work(scripted, end_early):
    model, stage = scripted
    with Pause() as pause:
        stage.script = [*byte_tokens(b"abc"), pause, *byte_tokens(b"d" * 100)]
        end_early(model)
    list(model.submit([9], max_tokens=1))  # gets the one slot only when the other has left it
    assert all(served.sampled <= 4 for served in stage.served)


@pytest.mark.parametrize("chat", [False, True])
def test_a_cancelled_stream_says_so(scripted, chat):
    model, stage = scripted
    with Pause() as pause:
        stage.script = [*byte_tokens(b"abc"), pause, *byte_tokens(b"d" * 100)]
        stream = model.chat(HELLO) if chat else model.generate([9])
        next(stream)
        stream.generation.cancel()
    list(stream)
    assert stream.finish_reason == "cancelled"


def test_a_bad_request_raises_before_anything_is_read(scripted):
    model, stage = scripted
    with pytest.raises(finback.RequestError, match="empty"):
        model.generate("")
    with pytest.raises(finback.RequestError, match="stop"):
        model.chat(HELLO, stop=[""])
    with pytest.raises(finback.ContextLengthError):
        model.chat([{"role": "user", "content": "x" * model.ctx}])
    assert stage.served == []


@pytest.mark.parametrize("chat", [False, True])
def test_async_for_gives_what_for_does(scripted, chat):
    model, stage = scripted
    stage.script = byte_tokens("né END more".encode())

    def start():
        return model.chat(HELLO, thinking=False, stop="END") if chat else model.generate([9])

    async def read():
        async with start() as stream:
            return [piece async for piece in stream], stream.finish_reason

    assert asyncio.run(read()) == (list(start()), "stop")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("said", [b"", b"ab\xc3"])  # the last byte is no character yet
def test_a_waiting_task_leaves_its_loop_free_and_cancelling_it_stops_the_work(scripted, chat, said):
    model, stage = scripted

    async def read(stream):
        return [piece async for piece in stream]

    async def cancel_a_reader(stream):
        reader = asyncio.create_task(read(stream))
        await asyncio.sleep(0)  # it reads all that has come, and then waits
        reader.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reader

    with Pause() as pause:
        stage.script = [*byte_tokens(said), pause, *byte_tokens(b"d" * 100)]
        stream = model.chat(HELLO) if chat else model.generate([9])
        pause.wait()
        asyncio.run(cancel_a_reader(stream))
    stage.script = []
    list(model.submit([9], max_tokens=1))  # gets the one slot only when the other has left it
    assert stage.served[0].sampled <= len(said) + 1
    assert (list(stream), stream.finish_reason) == ([], "cancelled")
