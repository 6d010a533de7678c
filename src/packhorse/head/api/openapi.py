"""Generates the OpenAPI document from the routes and their types."""

import inspect
from typing import Any

import msgspec

from packhorse.head.api.routing import KEY_HEADER, ROUTES, Call, Route, route
from packhorse.head.auth.permissions import Access
from packhorse.model.api import Problem, Receipt

_REFERENCE = "#/components/schemas/{name}"


@route("GET", "/openapi.json", Access.USER)
async def get_openapi(call: Call) -> dict[str, Any]:
    """This document."""
    return document()


def document() -> dict[str, Any]:
    routes = [each for each in ROUTES if not each.internal]
    used = (kind for each in routes for kind in (each.body, each.query, None if each.streams else each.reply))
    types = list(dict.fromkeys(filter(None, (Problem, *used))))
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for each in routes:
        paths.setdefault(each.path, {})[each.method.lower()] = _operation(each, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Packhorse", "version": "1"},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _operation(each: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind]}}}

    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": msgspec.json.schema(kind)}
        for name, kind in each.path_types.items()
    ]
    query = components[each.query.__name__] if each.query else {"properties": {}}
    parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in query["properties"].items()]
    success = {"content": {"application/octet-stream": {}}} if each.streams else content(each.reply)
    responses = {"200": {"description": "Done.", **success}, "default": {"description": "Refused.", **content(Problem)}}
    if each.reply is Receipt and "/jobs" in each.path:
        about = "A repeat of a key gets the first reply and changes nothing."
        parameters.append({"name": KEY_HEADER, "in": "header", "description": about, "schema": {"type": "string"}})
        responses["422"] = {"description": "The job failed validation, and is Failed.", **content(Receipt)}
    return {
        "operationId": each.handler.__name__,
        "summary": inspect.getdoc(each.handler),
        "description": f"For {each.access.value}. {query.get('description', '')}".strip(),
        "parameters": parameters,
        "responses": responses,
        **({"requestBody": content(each.body)} if each.body else {}),
    }
