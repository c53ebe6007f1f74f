"""The OpenAPI document, made from the routes' typed arguments and results."""

from collections.abc import Iterable
from typing import Any

import msgspec

from node_agent import __version__
from node_agent.agent.changes import Failure
from node_agent.agent.routes import Route
from node_agent.documents import Document
from node_agent.model.plain_json import Json

_FAILURES = {
    "400": "The request is malformed.",
    "404": "There is no such GPU, host or partition, or the feature is switched off.",
    "409": "Refused, or without effect. Exit status 1 of the command.",
    "413": "The body is too large.",
    "503": "A server cannot be reached, or the agent is set up wrongly.",
}


class Status(Document):
    """A probe's answer."""

    status: str


def document(routes: Iterable[Route[Any, Any]]) -> Json:
    public = [each for each in routes if not each.raw_body]
    (failure, status, *results), schemas = _schemas(Failure, Status, *(r.result for r in public))
    failures = {code: _answer(text, failure) for code, text in _FAILURES.items()}
    probe = {"200": _answer("Done.", status), "503": _answer("The probe failed.", failure)}
    text = {"200": _answer("Done.", {"type": "string"}, "text/plain")}
    paths: Json = {
        path: {"get": {"operationId": name, "summary": summary, "responses": responses}}
        for path, name, summary, responses in (
            ("/healthz", "healthz", "Whether the agent is still scanning the host", probe),
            ("/readyz", "readyz", "Whether it has read the host, too", probe),
            ("/metrics", "metrics", "Prometheus metrics", text),
            ("/openapi.json", "openapi", "This document", {"200": _answer("Done.", {})}),
        )
    }
    for route, result in zip(public, results, strict=True):
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.run.__name__,
            "summary": str(route.run.__doc__).partition("\n")[0].rstrip("."),
            "responses": {"200": _answer("Done.", result), **failures},
            **_arguments(route, schemas),
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "hypervisor-node-agent", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas},
    }


def _arguments(route: Route[Any, Any], schemas: Json) -> Json:
    """Return the parameters and the body, and add the schemas to which they refer.

    The fields that the path names are parameters.
    """
    referred = _schemas(route.arguments)[1]
    body = referred.pop(route.arguments.__name__)
    schemas |= referred
    places = dict.fromkeys(() if route.has_body else body["properties"], "query")
    places |= dict.fromkeys(route.path_fields, "path")
    parameters = [
        {
            "name": name,
            "in": place,
            "required": place == "path",
            "schema": body["properties"].pop(name),
        }
        for name, place in places.items()
    ]
    body["required"] = [name for name in body.get("required", ()) if name not in places]
    content = {
        "required": bool(body["required"]),
        "content": {"application/json": {"schema": body}},
    }
    return {"parameters": parameters, **({"requestBody": content} if route.has_body else {})}


def _schemas(*kinds: type) -> tuple[tuple[Json, ...], Json]:
    return msgspec.json.schema_components(
        kinds, schema_hook=lambda _: {"type": "string"}, ref_template="#/components/schemas/{name}"
    )


def _answer(text: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": text, "content": {media_type: {"schema": schema}}}
