"""`/openapi.json`, made from the same types that validate requests."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from commutator.frontend.apis import APIS

_OBJECT = {"schema": {"type": "object"}}
_ERROR = {
    "description": "The request failed",
    "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
}
_READ_ONLY = {
    "/v1/models": "List the models that have a worker",
    "/v1/models/{model}": "Describe one model",
    "/status": "Give what the live page shows",
    "/health": "Say whether some model can answer",
    "/live": "Say that the frontend runs",
}


@cache
def openapi_document() -> dict[str, Any]:
    requests = [api.request for api in APIS.values()]
    references, schemas = msgspec.json.schema_components(requests, ref_template="#/components/schemas/{name}")
    paths: dict[str, Any] = {path: {"get": _operation(summary)} for path, summary in _READ_ONLY.items()}
    paths["/v1/models/{model}"]["parameters"] = [
        {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    for path in ("/health", "/live"):
        paths[path]["get"]["security"] = []
    paths["/health"]["get"]["responses"]["503"] = {"description": "None can", "content": {"application/json": _OBJECT}}
    for (path, api), reference in zip(APIS.items(), references, strict=True):
        operation = _operation(api.summary)
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": reference}}}
        if "stream" in api.request.__struct_fields__ and not path.endswith("count_tokens"):
            operation["responses"]["200"]["content"]["text/event-stream"] = {"schema": {"type": "string"}}
        paths[path] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "commutator", "version": version("commutator")},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(summary: str) -> dict[str, Any]:
    success = {"description": "Success", "content": {"application/json": _OBJECT}}
    return {"summary": summary, "responses": {"200": success, "default": _ERROR}}
