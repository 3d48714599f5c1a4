"""A full queue, and a crowd of clients of which some leave."""

import http.client
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from finback.api import Model
from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.placement import Capacity, Placement
from support.fake_stage import VOCAB, Brake, FakeStage, alone
from support.scripted import Pause
from support.serving import Clients, scripted_server, server_thread
from support.vocabularies import small_vocabulary
from support.waiting import PATIENCE, eventually

CLIENTS = 64


def open_requests(clients):
    return clients.http.get("/status").json()["open_requests"]


def test_a_full_queue_refuses_until_there_is_room():
    with scripted_server(slots=1, settings={"max_queue": 2}) as server:
        for _ in range(4):  # a request that the engine refuses must give its place back
            assert server.http.post("/v1/completions", json={"prompt": [-1]}).status_code == 400
        with ThreadPoolExecutor(3) as pool, Pause() as pause:
            server.says(pause, "ok")
            admitted = [pool.submit(server.chat) for _ in range(3)]
            eventually(lambda: open_requests(server) == 3)
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError, match="queue is full") as refusal:
                    server.chat(stream=stream)
                assert refusal.value.response.headers["retry-after"] == "5"
            assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert [each.result()["reasoning"] for each in admitted] == ["ok"] * 3
        assert server.chat()["reasoning"] == "ok"


def text_of(response, stream):
    if not stream:
        return json.load(response)["choices"][0]["text"]
    *chunks, last = (line[6:] for line in response if line.startswith(b"data: "))
    assert last == b"[DONE]\n"
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


@pytest.mark.parametrize("scarce_pages", [False, True])
def test_a_crowd_gets_its_own_answers_and_leaves_nothing_behind(scarce_pages):
    """With a long context, the work of a client that left would outlast the test if it went on."""
    ctx = 4 * PAGE_TOKENS if scarce_pages else 2**20
    capacity = Capacity(ctx=ctx, chunk=256, slots=8, pages=pages_for(ctx) + 1)
    brake, started = Brake(), threading.Event()
    stage = FakeStage(capacity, before_step=brake)
    placement = Placement(stages=(), capacity=capacity, reason="Fake.")
    model = Model("fake", small_vocabulary(), placement, stage)

    def client(number):
        rng = random.Random(number)
        prompt = rng.choices(range(VOCAB), k=PAGE_TOKENS - rng.randrange(1, 20))
        leaves, stream, length = number % 3 == 0, rng.random() < 0.5, rng.randrange(1, 60)
        request = {"prompt": prompt, "seed": number, "stream": stream, "ignore_eos": True}
        request["max_tokens"] = ctx if leaves else length
        address = url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(request))
            assert started.wait(PATIENCE)
            if not leaves:
                text = text_of(connection.getresponse(), stream)
                assert text == model.tokenizer.decode(alone(prompt, number, length))
            elif stream:
                with connection.getresponse() as response:
                    response.read(100 * rng.randrange(10))
            else:
                eventually(lambda: model.stats().sampled_tokens >= 5 * length)

    with (
        ThreadPoolExecutor(CLIENTS) as pool,  # first, so that after a failure the server frees it
        server_thread(model) as url,
        closing(Clients(url)) as monitor,
    ):
        crowd = pool.map(client, range(CLIENTS), timeout=2 * PATIENCE)
        eventually(lambda: open_requests(monitor) == CLIENTS)
        brake.open()
        started.set()
        list(crowd)
        eventually(lambda: open_requests(monitor) == model.stats().used_slots == 0)
        eventually(lambda: model.stats().waiting == model.stats().used_slots == 0)
        stats = model.stats()
        assert (stats.used_pages, bool(stats.preemptions)) == (0, scarce_pages)
        assert monitor.http.get("/health").status_code == 200
