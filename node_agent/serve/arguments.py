"""Reads a request's arguments. Anything unknown is rejected rather than ignored."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

import falcon
import msgspec

from node_agent.agent.routes import Arguments, Route
from node_agent.documents import convert
from node_agent.model.text import one_line

A = TypeVar("A", bound=Arguments)

MAX_BODY_BYTES = 65536
_REASONS = {"Object contains unknown": "UnknownField", "Object missing required": "MissingField"}


def read(route: Route[A, Any], request: falcon.Request, in_path: Mapping[str, str]) -> A:
    if route.raw_body:
        text = body(request).decode(errors="replace")
        return convert({**in_path, route.raw_body: text}, route.arguments)
    flags = {"true": True, "false": False}
    query = {name: flags.get(str(value), value) for name, value in request.params.items()}
    given, misplaced = (
        (_json_body(request), query) if route.has_body else (query, _json_body(request))
    )
    if misplaced or given.keys() & in_path.keys():
        place = "a JSON body" if route.has_body else "the query"
        raise _refusal(
            "UnknownField", f"{route.method} {route.path} takes options only in {place}."
        )
    try:
        return convert({**given, **in_path}, route.arguments)
    except msgspec.ValidationError as error:
        reasons = (reason for start, reason in _REASONS.items() if str(error).startswith(start))
        message = f"{one_line(str(error), 200)}. /openapi.json describes the options."
        raise _refusal(next(reasons, "BadField"), message) from None


def body(request: falcon.Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """Return the body, unless it is cut short or has more than `limit` bytes."""
    if (request.content_length or 0) > limit:
        raise _too_large(request, limit)
    raw = bytearray()
    try:
        while len(raw) <= limit and (chunk := request.stream.read(MAX_BODY_BYTES)):
            raw += chunk
    except (OSError, ValueError):
        raise _refusal("BadRequest", "The body is cut short.") from None
    if len(raw) > limit:
        raise _too_large(request, limit)
    return raw


def _json_body(request: falcon.Request) -> dict[str, Any]:
    """Parse the body as JSON whatever its Content-Type, since curl labels its data a form."""
    try:
        return msgspec.json.decode(body(request).strip() or b"{}", type=dict[str, Any])
    except (ValueError, RecursionError):
        raise _refusal("BadJson", "The body must be a JSON object, or empty.") from None


def _refusal(reason: str, message: str) -> falcon.HTTPError:
    return falcon.HTTPError(400, title=reason, description=message)


class SizeLimit:
    """Middleware that rejects a large body, which the server would otherwise read into memory."""

    def process_request(self, request: falcon.Request, _: falcon.Response) -> None:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large(request, MAX_BODY_BYTES)


def _too_large(request: falcon.Request, limit: int) -> falcon.HTTPError:
    """Return the 413 error, after discarding the body so that the client sees the answer."""
    with contextlib.suppress(OSError, ValueError):
        while request.stream.read(MAX_BODY_BYTES):
            pass
    cause = f"A body may have {limit} bytes."
    return falcon.HTTPError(413, title="RequestTooLarge", description=cause)
