"""Two real servers behind HAProxy, with the configuration in deploy/."""

import json
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest

from support.cluster import Nodes, free_port, in_background
from support.protocols import PROTOCOLS
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.faults

CONFIG = Path(__file__).resolve().parents[1] / "deploy" / "haproxy.cfg"
# A turn may read the last 128 tokens again, so 90% takes a history of ten times that.
HISTORY_TOKENS = 1400
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


class Router:
    """HAProxy and its two replicas, on free ports of loopback."""

    def __init__(self, folder, stack):
        if not (program := shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")):
            pytest.skip("needs haproxy")
        nodes = stack.enter_context(closing(Nodes(folder)))
        flags = ["--devices", "cpu", "--ctx", 8192, "--port", 0]
        self.replicas = [nodes.start("serve", "demo", *flags) for _ in range(2)]
        self.urls = [each.says(r"Serving .* at (http://\S+)") for each in self.replicas]
        self.url = f"http://127.0.0.1:{free_port()}"
        text = CONFIG.read_text()
        for port, url in enumerate([self.url, *self.urls], 8000):
            assert text.count(f"127.0.0.1:{port}\n") == 1
            text = text.replace(f"127.0.0.1:{port}\n", f"127.0.0.1:{httpx.URL(url).port}\n")
        (folder / CONFIG.name).write_text(text)
        process = stack.enter_context(subprocess.Popen([program, "-f", folder / CONFIG.name]))
        stack.callback(process.kill)
        client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.http = stack.enter_context(client)
        self.sdk = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="any", max_retries=0, http_client=self.http
        )
        eventually(lambda: self._answers(process))

    def _answers(self, process):
        assert process.poll() is None
        try:
            return self.http.get("/health").is_success
        except httpx.ConnectError:
            return False

    def readings(self, name):
        return [self.http.get(f"{url}/status").json()["engine"][name] for url in self.urls]

    def replica_of(self, path, body, **headers):
        """Send a request as Python's `json` writes it, and find which replica sampled for it."""
        before = self.readings("sampled_tokens")
        headers = {"content-type": "application/json", **headers}
        self.http.post(path, content=json.dumps(body), headers=headers).raise_for_status()
        after = self.readings("sampled_tokens")
        (replica,) = [index for index in range(2) if after[index] > before[index]]
        return replica


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with ExitStack() as stack:
        yield Router(tmp_path_factory.mktemp("replicas"), stack)


def user(content):
    return {"role": "user", "content": content}


def opening(router, number):
    """A first message that shares no page with another conversation's."""
    sentence = f"{number} plus {number} is a sum. "
    tokens = router.http.post("/tokenize", json={"prompt": sentence * 10}).json()["count"]
    return sentence * (10 * HISTORY_TOKENS // tokens + 1)


class Resent:
    """A conversation whose client sends its whole history with each turn."""

    def __init__(self, client):
        self.client, self.history = client, []

    def turn(self, text, stream):
        self.history.append(user(text))
        answer = self.client.ask(self.history, stream=stream, thinking=False, limit=8)
        self.history.append({"role": "assistant", "content": answer.content or "."})
        return SimpleNamespace(cached=answer.cached, tokens=sum(answer.usage))


class Stored:
    """A conversation that is continued with `previous_response_id`."""

    def __init__(self, sdk):
        self.responses, self.id = sdk.responses, openai.omit

    def turn(self, text, stream):
        request = {"model": "any", "input": text, "previous_response_id": self.id}
        request |= {"max_output_tokens": 16, "reasoning": {"effort": "none"}, "stream": stream}
        response = self.responses.create(**request)
        if stream:
            response = list(response)[-1].response
        self.id, usage = response.id, response.usage
        assert self.responses.retrieve(self.id).id == self.id
        cached = usage.input_tokens_details.cached_tokens
        return SimpleNamespace(cached=cached, tokens=usage.total_tokens)


def test_eight_conversations_stay_with_their_caches(router):
    clients = [protocol(router) for protocol in PROTOCOLS]
    talks = [Resent(client) for client in clients * 2] + [Stored(router.sdk), Stored(router.sdk)]
    assert len(talks) == 8
    openings = [opening(router, number) for number in range(8)]

    def turns(texts, round_number):
        pairs = enumerate(zip(talks, texts, strict=True), round_number)
        going = [in_background(talk.turn, text, bool(n % 2)) for n, (talk, text) in pairs]
        return [each.result(PATIENCE) for each in going]

    last = turns(openings, 0)
    assert not any(each.cached for each in last)
    assert min(router.readings("prefilled_tokens")) > 2 * HISTORY_TOKENS
    for round_number in range(1, 4):
        before, last = last, turns(["What is 2 plus 2?"] * 8, round_number)
        shares = [now.cached / then.tokens for then, now in zip(before, last, strict=True)]
        assert min(shares) >= 0.9
    for client in clients:
        client.close()


def chat(*messages, **fields):
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields}


def responses(items):
    return "/v1/responses", {"input": items, "max_output_tokens": 16}


SYSTEM = {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "Yes."}
PADDING = {"metadata": {"padding": "x" * 3_000_000}}
TURNS = {
    "after a shared system prompt": lambda text: (
        chat(SYSTEM, user(text)),
        chat(SYSTEM, user([{"type": "text", "text": text}]), REPLY, user("And?")),
    ),
    "in escaped text": lambda text: (
        chat(user(f'\\u "你好" \U0001f40b {text}')),
        chat(user(f'\\u "你好" \U0001f40b {text}'), REPLY, user("And?")),
    ),
    "in a body beyond the buffer": lambda text: (chat(user(text)), chat(user(text), **PADDING)),
    "in a response's input": lambda text: (
        responses(text),
        responses([user([{"type": "input_text", "text": text}]), REPLY, user("And?")]),
    ),
    "in a field": lambda text: (
        chat(user("The same"), prompt_cache_key=text),
        chat(user("A summary"), prompt_cache_key=text),
    ),
}


def test_a_session_header_outranks_the_body(router):
    requests = [chat(user(f"Another text {number}")) for number in range(3)]
    assert len({router.replica_of(*each, **{"x-session-id": "one"}) for each in requests}) == 1


@pytest.mark.parametrize("kind", TURNS)
def test_a_conversation_is_known_by_its_key(router, kind):
    firsts, seconds = zip(*(TURNS[kind](f"{kind} {n}") for n in range(4)), strict=True)
    homes = [router.replica_of(*request) for request in firsts]
    assert set(homes) == {0, 1}
    # In this order, a router that took turns would send them elsewhere.
    for index in (0, 2, 1, 3, 3):
        assert router.replica_of(*seconds[index]) == homes[index]


def test_tokens_stream_through_and_leaving_cancels_the_work(router):
    path, body = chat(user("Go on."), **ENDLESS)
    before = sum(router.readings("sampled_tokens"))
    with router.http.stream("POST", path, json={**body, "stream": True}) as response:
        assert next(response.iter_lines()).startswith("data: ")
    with pytest.raises(httpx.ReadTimeout):
        router.http.post(path, json=body, timeout=1)
    eventually(lambda: router.readings("used_slots") == [0, 0])
    assert sum(router.readings("sampled_tokens")) - before < ENDLESS["max_tokens"]


def test_a_killed_replica_loses_only_its_open_requests(tmp_path):
    with ExitStack() as stack:
        router = Router(tmp_path, stack)
        talks = [chat(user(f"Conversation {number}")) for number in range(8)]
        homes = [router.replica_of(*talk) for talk in talks]
        streams = []
        for replica in range(2):
            path, body = talks[homes.index(replica)]
            body = {**body, "max_tokens": 300, "ignore_eos": True, "stream": True}
            lines = stack.enter_context(router.http.stream("POST", path, json=body)).iter_lines()
            next(lines)
            streams.append(lines)
            router.replicas[replica].signal(signal.SIGSTOP)  # so that it cannot finish first

        router.replicas[0].kill()
        router.replicas[1].signal(signal.SIGCONT)
        # These come before the router's health checks can have noticed.
        replies = [in_background(router.http.post, path, json=body) for path, body in talks]
        assert [reply.result(PATIENCE).status_code for reply in replies] == [200] * 8
        with pytest.raises(httpx.TransportError):
            list(streams[0])
        assert "data: [DONE]" in list(streams[1])
