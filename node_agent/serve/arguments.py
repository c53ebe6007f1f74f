"""Checks a request against its route. What is not understood is refused, never ignored."""

import contextlib
import json
from typing import Any

import falcon

from node_agent.model.text import one_line
from node_agent.serve.routes import Route

MAX_BODY_BYTES = 65536


def read(route: Route, request: falcon.Request) -> dict[str, Any]:
    body, query = _body(request), dict(request.params)
    given, misplaced = (body, query) if route.has_body else (query, body)
    if misplaced:
        place = "a JSON body" if route.has_body else "the query"
        raise _refusal(
            "UnknownField", f"{route.method} {route.path} takes options only in {place}."
        )
    if not route.has_body:
        given = {name: {"true": True, "false": False}.get(str(v), v) for name, v in given.items()}
    for name, value in given.items():
        if name not in route.options:
            known = ", ".join(route.options) or "none"
            raise _refusal(
                "UnknownField", f"{one_line(name, 40)!r} is no option; there are: {known}."
            )
        _check(name, value, route.options[name])
    if missing := [name for name in route.required if name not in given]:
        raise _refusal("MissingField", f"{missing[0]} is needed.")
    return given


def _body(request: falcon.Request) -> dict[str, Any]:
    """Whatever type it claims, since curl calls its data a form."""
    try:
        raw = request.stream.read(MAX_BODY_BYTES + 1)
        if len(raw) > MAX_BODY_BYTES:
            raise _too_large(request)
        document = json.loads(raw) if raw.strip() else {}
    except (OSError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise _refusal("BadJson", "The body must be a JSON object, or empty.")
    return document


def _check(name: str, value: object, schema: dict[str, Any]) -> None:
    if schema["type"] == "boolean":
        if not isinstance(value, bool):
            raise _refusal("BadField", f"{name} must be true or false.")
    elif schema["type"] == "integer":
        if isinstance(value, bool) or value not in range(schema["minimum"], schema["maximum"] + 1):
            bounds = f"{schema['minimum']} to {schema['maximum']}"
            raise _refusal("BadField", f"{name} must be a whole number from {bounds}.")
    elif "enum" in schema:
        if value not in schema["enum"]:
            raise _refusal("BadField", f"{name} must be one of {', '.join(schema['enum'])}.")
    elif not (isinstance(value, str) and schema["minLength"] <= len(value) <= schema["maxLength"]):
        lengths = f"{schema['minLength']} to {schema['maxLength']}"
        raise _refusal("BadField", f"{name} must be a string of {lengths} characters.")


def _refusal(reason: str, message: str) -> falcon.HTTPError:
    return falcon.HTTPError(400, title=reason, description=message)


class SizeLimit:
    """For every route, since the server would else read an unwanted body into memory whole."""

    def process_request(self, request: falcon.Request, _: falcon.Response) -> None:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large(request)


def _too_large(request: falcon.Request) -> falcon.HTTPError:
    with contextlib.suppress(OSError, ValueError):
        while request.stream.read(MAX_BODY_BYTES):
            pass
    limit = f"A body may have {MAX_BODY_BYTES} bytes."
    return falcon.HTTPError(413, title="RequestTooLarge", description=limit)
