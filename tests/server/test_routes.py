"""The routes that do not generate, the key, and taking a port."""

import openai
import pytest

from finback.core.errors import OptionError
from finback.server.run import listen, serve
from support.dsml import WEATHER
from support.serving import scripted_server


def test_models(server):
    (card,) = server.sdk.models.list()
    assert (card.id, card.max_model_len) == ("scripted", server.model.ctx)
    assert server.sdk.models.retrieve("any/name") == card


def test_tokenize_and_detokenize(server):
    text = "<think>hello 杭"
    answer = server.http.post("/tokenize", json={"prompt": text}).json()
    assert (answer["count"], len(answer["tokens"]), answer["tokens"][0]) == (6, 6, 4)
    assert server.http.post("/detokenize", json=answer).json() == {"prompt": text}


def test_tokenize_gives_the_prompt_of_a_chat(server):
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": [WEATHER]}
    server.chat(**request)
    assert server.http.post("/tokenize", json=request).json()["tokens"] == server.last.prompt


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), ("/v1/completions", 405)])
def test_a_wrong_route_is_named(server, path, status):
    response = server.http.get(path)
    assert response.status_code == status
    assert f"GET {path}" in response.json()["error"]["message"]


def test_the_key_guards_all_but_health():
    with scripted_server(api_key="sesame") as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        for route in ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"):
            assert server.http.post(route, json={}).status_code == 401
        for wrong in (b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            assert (
                server.http.get("/v1/models", headers={"Authorization": wrong}).status_code == 401
            )
        with pytest.raises(openai.AuthenticationError, match="API key is missing or wrong"):
            server.sdk.with_options(api_key="wrong").models.list()
        assert not server.stage.served
        assert server.chat()["end"] == "stop"
        assert server.http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200


def must_not_load():
    pytest.fail("the weights were loaded")


def test_a_port_in_use_is_reported_before_the_load():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OptionError, match=rf"Port {port} on 127\.0\.0\.1 is in use"):
            serve(must_not_load, port=port)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"port": 65536}, "--port"), ({"api_key": ""}, "--api-key"), ({"api_key": "é"}, "--api-key")],
)
def test_bad_options_are_reported_before_the_load(options, cause):
    with pytest.raises(OptionError, match=cause):
        serve(must_not_load, **{"port": 0, **options})
