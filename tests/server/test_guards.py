"""The key, `Host` and `Origin`, CORS, and the limits on a body."""

import http.client
import json
from contextlib import closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient

from finback.chat import json_text
from finback.server.app import App
from finback.server.http import body
from finback.server.http.admission import Admission
from finback.server.settings import Settings
from support.routes import GET_ROUTES, POST_ROUTES
from support.serving import scripted_server
from support.waiting import PATIENCE

SITE = "https://chat.example"


@pytest.fixture(scope="module")
def keyed():
    named = {"allowed_hosts": ("LLM.example",), "cors_origins": (SITE,)}
    with scripted_server(api_key="sesame", settings=named) as server:
        yield server


def test_the_key_guards_all_but_health_and_the_pages_files(keyed):
    for path in ("/health", "/", "/static/main.js"):
        assert keyed.http.get(path).status_code == 200
    for path in ("/metrics", "/status", "/v1/models", "/static/%2e%2e/status", "/x", *GET_ROUTES):
        assert keyed.http.get(path).status_code == 401
    for path in POST_ROUTES:
        assert keyed.http.post(path, json={}).status_code == 401


def test_only_the_right_key_passes_in_either_header(keyed):
    for wrong in (b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
        assert keyed.http.get("/v1/models", headers={"Authorization": wrong}).status_code == 401
    with pytest.raises(openai.AuthenticationError, match="API key is missing or wrong"):
        keyed.sdk.with_options(api_key="wrong").models.list()
    assert keyed.chat()["end"] == "stop"
    assert keyed.http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
        ("Host", "llm.example", 403),
        ("Host", "localhost.other.example", 403),
        ("Host", "127.0.0.1.other.example:8000", 403),
        ("Host", "[", 403),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", SITE, 403),
        ("Origin", "null", 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, header, value, status):
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers={header: value})
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_refusals_on_anthropics_routes_have_its_shape(keyed):
    for host, kind in [("localhost", "authentication_error"), ("a.example", "permission_error")]:
        answer = keyed.http.post("/v1/messages", json={}, headers={"Host": host}).json()
        assert (answer["type"], answer["error"]["type"]) == ("error", kind)


def test_an_allowed_host_passes_as_host_and_as_origin(keyed):
    for headers in ({"Host": "llm.EXAMPLE:443"}, {"Origin": "https://llm.example"}):
        assert keyed.http.get("/health", headers=headers).status_code == 200
    assert keyed.http.get("/health", headers={"Host": "a.llm.example"}).status_code == 403


def test_beyond_loopback_any_host_passes_but_only_its_own_pages(server):
    app = App(Settings(), on_loopback=False)
    app.open(Admission(server.model, Settings(max_queue=0)))
    client = TestClient(app, base_url="http://box.example:8000")
    assert client.get("/health", headers={"Origin": "http://box.example:8000"}).status_code == 200
    assert client.get("/health", headers={"Origin": SITE}).status_code == 403


def test_cors_is_only_for_the_origins_named(keyed, server):
    def preflight(target, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        response = target.http.options("/v1/completions", headers={"Origin": origin, **asks})
        return response.is_success, response.headers.get("access-control-allow-origin")

    assert preflight(keyed, SITE) == (True, SITE)
    assert preflight(keyed, "https://other.example") == preflight(server, SITE) == (False, None)
    refused = keyed.http.get("/v1/models", headers={"Origin": SITE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, SITE)


def test_a_large_body_is_refused_before_it_is_sent(server):
    address = server.url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("POST", "/tokenize", headers={"Content-Length": body.MAX_BYTES + 1})
        response = connection.getresponse()
        assert response.status == 413
        assert "32 MiB" in json.load(response)["error"]["message"]


def test_a_body_of_unstated_length_has_the_same_limit(server):
    def send(size):
        parts = [b'{"prompt": "a"}'.ljust(size - 1), b" "]
        return server.http.post("/tokenize", content=iter(parts)).status_code

    assert (send(body.MAX_BYTES), send(body.MAX_BYTES + 1)) == (200, 413)


def test_the_limit_on_nesting_is_exact(server):
    def send(levels):
        unused = "[" * (levels - 1) + "]" * (levels - 1)
        return server.http.post("/tokenize", content=f'{{"prompt": "a", "x": {unused}}}')

    assert send(body.MAX_NESTING).status_code == 200
    assert "100 levels" in send(body.MAX_NESTING + 1).json()["error"]["message"]


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


AWKWARD = st.text('[]{}"\\a', max_size=6)


def containers(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=2)


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(AWKWARD, containers, max_leaves=6))
def test_brackets_in_strings_are_not_nesting(value):
    assert json_text.depth(json_text.punctuation(json.dumps(value).encode())) == depth(value)
