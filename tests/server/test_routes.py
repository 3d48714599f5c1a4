"""The routes that do not generate."""

import pytest

from support.dsml import WEATHER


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
