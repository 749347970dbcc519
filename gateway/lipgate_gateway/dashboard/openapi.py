"""The OpenAPI 3.1 document, generated from the table of operations and their types."""

from functools import cache
from importlib.metadata import version
from typing import Any

from lipgate_gateway.api.json_schemas import build_json_schemas
from lipgate_gateway.api.operations import OPERATIONS
from lipgate_gateway.dashboard import csv_export

type _JsonObject = dict[str, Any]

_SCHEMA_REF_PREFIX = "#/components/schemas/"
_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_HEALTH_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_TEXT_SCHEMA = {"type": "string"}


@cache
def build_openapi_document() -> _JsonObject:
    schemas, components = build_json_schemas(_SCHEMA_REF_PREFIX + "{name}")
    paths: _JsonObject = {}
    for name, operation in OPERATIONS.items():
        request_schema, reply_schema = schemas[name]
        description = _describe_operation(name, operation.summary, _describe_content(reply_schema))
        if operation.method == "POST":
            request_body = {"required": True, **_describe_content(request_schema)}
            description["responses"]["403"] = {"description": "The token is read-only."}
            paths[f"/api/{name}"] = {"post": description | {"requestBody": request_body}}
            continue
        parameters = _describe_query_parameters(components[request_schema["$ref"].removeprefix(_SCHEMA_REF_PREFIX)])
        paths[f"/api/{name}"] = {"get": description | {"parameters": parameters}}
        if name in csv_export.ROW_GENERATORS:
            csv_content = _describe_content(_TEXT_SCHEMA, "text/csv")
            csv_description = _describe_operation(f"{name}_csv", f"`{name}` as a CSV file.", csv_content)
            paths[f"/api/{name}.csv"] = {"get": csv_description | {"parameters": parameters}}
    metrics_content = _describe_content(_TEXT_SCHEMA, "text/plain")
    paths["/metrics"] = {"get": _describe_operation("metrics", "Prometheus metrics.", metrics_content)}
    paths["/health"] = {"get": _describe_health_check()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "lipgate gateway", "version": version("lipgate")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe_operation(operation_id: str, summary: str, success_content: _JsonObject) -> _JsonObject:
    responses = {
        "200": {"description": "Success.", **success_content},
        "400": {"description": "The request is invalid; `error` gives the cause.", **_describe_content(_ERROR_SCHEMA)},
        "401": {"description": "The token is missing or wrong."},
        "503": {"description": "Storage has failed.", **_describe_content(_ERROR_SCHEMA)},
    }
    return {"operationId": operation_id, "summary": summary, "responses": responses}


def _describe_health_check() -> _JsonObject:
    return {
        "operationId": "health",
        "summary": "Whether storage and every connection work.",
        "security": [],
        "responses": {
            "200": {"description": "Healthy.", **_describe_content(_HEALTH_SCHEMA)},
            "503": {"description": "Unhealthy.", **_describe_content(_HEALTH_SCHEMA)},
        },
    }


def _describe_content(schema: _JsonObject, media_type: str = "application/json") -> _JsonObject:
    return {"content": {media_type: {"schema": schema}}}


def _describe_query_parameters(request_schema: _JsonObject) -> list[_JsonObject]:
    return [
        {"name": name, "in": "query", "required": name in request_schema["required"], "schema": schema}
        for name, schema in request_schema["properties"].items()
    ]
