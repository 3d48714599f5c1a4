"""`/openapi.json` describes the routes that the server has, and the bodies that they take."""

import re

import pytest
from jsonschema import Draft202012Validator

from finback.server.routes import api_routes

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "stop": "x", "max_tokens": 5},
    "/v1/completions": {"prompt": "Hi", "stop": ["x"]},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "system": "Be brief.", "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [20]},
}


@pytest.fixture
def document(server):
    return server.http.get("/openapi.json").json()


def validator(document, schema):
    return Draft202012Validator({**schema, "components": document["components"]})


def test_the_listed_routes_are_those_that_exist(server, document):
    listed = {(method.upper(), path) for path, item in document["paths"].items() for method in item}
    public = {(each.method, each.path) for each in api_routes() if "/page/" not in each.path}
    assert public <= listed
    for method, path in listed:
        assert "there is no route" not in server.http.request(method, path).text


def test_every_schema_is_valid_and_every_reference_resolves(server, document):
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    referred = re.findall(r'"\$ref":"([^"]*)"', server.http.get("/openapi.json").text)
    assert {each.removeprefix("#/components/schemas/") for each in referred} == set(schemas)


@pytest.mark.parametrize("path", BODIES)
def test_the_schema_and_the_server_agree(server, document, path):
    operation = document["paths"][path]["post"]
    request = validator(document, operation["requestBody"]["content"]["application/json"]["schema"])
    assert server.http.post(path, json=BODIES[path]).status_code == 200
    request.validate(BODIES[path])

    wrong = dict.fromkeys(BODIES[path], True)
    refused = server.http.post(path, json=wrong)
    assert refused.status_code == 400
    assert not request.is_valid(wrong)
    error = operation["responses"]["default"]["content"]["application/json"]["schema"]
    validator(document, error).validate(refused.json())
