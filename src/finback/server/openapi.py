"""`GET /openapi.json`: the routes, with the schemas of the models that validate their bodies."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema
from starlette.routing import compile_path

from finback.core.version import installed_version
from finback.server.protocol.fields import if_text
from finback.server.routes import ApiRoute

_SCHEMES: Mapping[str, Mapping[str, str]] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

_VIEWS: Mapping[str, str] = {
    "/health": "Tell whether a request could be served",
    "/status": "Describe the server's health, load and placement",
    "/metrics": "List the series for Prometheus",
    "/v1/models": "List the model",
    "/v1/models/{name}": "Describe the model",
    "/openapi.json": "Describe the API",
}

_ERROR: Mapping[str, Any] = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {"type": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}


class _Generator(GenerateJsonSchema):
    """A generator of schemas with each of a field's names, and strings that are short forms."""

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        described = super().model_fields_schema(schema)
        properties = described["properties"]
        for field in schema["fields"].values():
            choices = field.get("validation_alias")
            paths = choices if isinstance(choices, list) else []
            names = [path[0] for path in paths if isinstance(path, list) and len(path) == 1]
            for name in names[1:]:  # pydantic lists only the first
                properties[name] = properties[names[0]]
        return described

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        described, validator = super().function_before_schema(schema), schema["function"]
        if validator["type"] == "no-info" and validator["function"].__qualname__.startswith(
            f"{if_text.__name__}."
        ):
            return {"anyOf": [{"type": "string"}, described]}
        return described


def openapi_document(routes: Sequence[ApiRoute], *, keyed: bool) -> dict[str, Any]:
    """Describe the API in OpenAPI 3.1. Replies are given by their media types alone."""
    models = dict.fromkeys(route.request for route in routes if route.request)
    references, schemas = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    paths = {path: {"get": _operation(path, summary)} for path, summary in _VIEWS.items()}
    paths["/health"]["get"]["security"] = []
    paths["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}
    for route in routes:
        if route.method == "POST" and route.request is None:
            continue  # its body is not public
        operation = _operation(route.path, route.summary)
        if route.request:
            body = {"application/json": {"schema": references[route.request, "validation"]}}
            operation["requestBody"] = {"required": True, "content": body}
            if "stream" in route.request.model_fields and "count_tokens" not in route.path:
                operation["responses"]["200"]["content"]["text/event-stream"] = {}
        _, path, _ = compile_path(route.path)
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "finback", "version": installed_version() or "unknown"},
        "paths": paths,
        "components": {
            "schemas": {**schemas["$defs"], "Error": _ERROR},
            "securitySchemes": _SCHEMES,
        },
        "security": [{name: []} for name in _SCHEMES] if keyed else [],
    }


def _operation(path: str, summary: str) -> dict[str, Any]:
    _, _, names = compile_path(path)
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {
        "summary": summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ],
        "responses": {
            "200": {"description": "The answer", "content": {"application/json": {}}},
            "default": {"description": "An error, in the route's protocol", "content": error},
        },
    }
