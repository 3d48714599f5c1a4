"""Servers on loopback: one in this process over a scripted stage, and a real `finback serve`."""

import json
import math
import re
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import openai

from finback.server.http.listening import listen, url_of
from finback.server.keys import Keys
from finback.server.run import Server
from finback.server.settings import Settings
from support.scripted import scripted_model
from support.vocabularies import small_vocabulary
from support.waiting import PATIENCE

TRUST = ssl.create_default_context()  # each client would otherwise read the certificates again


class Clients:
    """The official SDK as `sdk`, and plain HTTP as `http`."""

    def __init__(self, url, api_key=None):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, verify=TRUST, trust_env=False)
        self.sdk = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=TRUST, trust_env=False),
        )

    def chat(self, messages="Hi", *, stream=False, **fields):
        """The reply and how it ended, in one shape whether or not it was streamed."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = {"model": "any", "messages": messages, "extra_body": fields}
        if stream:
            options = {"include_usage": True}
            with self.sdk.chat.completions.stream(**request, stream_options=options) as events:
                answer = events.until_done().current_completion_snapshot
        else:
            answer = self.sdk.chat.completions.create(**request)
        (choice,) = answer.choices
        calls = choice.message.tool_calls or []
        return {
            "reasoning": getattr(choice.message, "reasoning_content", ""),
            "content": choice.message.content or "",
            "calls": [(call.function.name, call.function.arguments) for call in calls],
            "end": choice.finish_reason,
            "usage": (answer.usage.prompt_tokens, answer.usage.completion_tokens),
        }

    def events(self, route, body):
        """The data of each event of a stream."""
        response = self.http.post(route, json={**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream")
        data = re.findall(r"^data: (.*)\n\n", response.text, re.MULTILINE)
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def close(self):
        self.sdk.close()
        self.http.close()


class Scripted(Clients):
    def __init__(self, url, model, stage, api_key):
        super().__init__(url, api_key)
        self.model = model
        self.stage = stage

    def says(self, *parts):
        """Script the next answers, from text (with markers), lists of ids, pauses and errors."""
        self.stage.script = []
        for part in parts:
            if isinstance(part, str):
                part = self.model.tokenizer.encode(part, markers=True)
            self.stage.script += part if isinstance(part, list) else [part]

    @property
    def last(self):
        return self.stage.served[-1]

    @property
    def last_prompt(self):
        return self.model.tokenizer.decode(self.last.prompt)


@contextmanager
def server_thread(model, api_key=None, **settings):
    """Serve `model` from this process, and close it afterwards. Yields the URL."""
    with model, listen("127.0.0.1", 0) as listener:
        if api_key is not None:
            settings["keys"] = Keys([api_key])
        server = Server(Settings(linger_s=math.inf, **settings), on_loopback=True)
        server.open(model)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url_of(listener, "https" if "tls" in settings else "http")
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def scripted_server(*, api_key=None, settings=None, vocabulary=None, **capacity):
    model, stage = scripted_model(vocabulary or small_vocabulary(), **capacity)
    with (
        server_thread(model, api_key, **(settings or {})) as url,
        closing(Scripted(url, model, stage, api_key)) as clients,
    ):
        yield clients


def serve_command(model, *flags):
    return [sys.executable, "-m", "finback", "serve", str(model), *flags]


@contextmanager
def server_process(model, *flags, api_key=None):
    command = serve_command(model, "--port", "0", *flags)
    if api_key:
        command += ["--api-key", api_key]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            log = ""
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+)\n", log)):
                line = process.stderr.readline()
                assert line, f"The server ended:\n{log}"
                log += line
            rest = reader.submit(process.stderr.read)
            with closing(Clients(found[1], api_key)) as clients:
                yield clients
            process.terminate()
            assert "Traceback" not in rest.result(PATIENCE)
        finally:
            process.kill()
