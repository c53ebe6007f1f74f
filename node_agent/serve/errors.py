"""Gives every WSGI application the same JSON error format."""

import http
import logging
from typing import Any

import falcon

from node_agent.agent.changes import Failure
from node_agent.documents import to_json
from node_agent.model.errors import AgentError, BadInput, Unreachable

LOG = logging.getLogger(__name__)

_CALLERS_MISTAKES = {
    **dict.fromkeys(("BadAddress", "BadGuest", "BadReason", "BadSize"), 400),
    **dict.fromkeys(("NotFound", "NoSuchGpu", "NoSuchHost", "NoSuchPartition", "FabricOff"), 404),
}


def status(error: AgentError) -> int:
    """Return an error's HTTP status. BadInput is 503 if it lies in the agent's configuration."""
    own = 503 if isinstance(error, Unreachable | BadInput) else 409
    return _CALLERS_MISTAKES.get(error.reason, own)


def application(*middleware: Any) -> falcon.App[falcon.Request, falcon.Response]:
    made = falcon.App(middleware=list(middleware))
    made.add_error_handler(Exception, _unexpected)
    made.add_error_handler(AgentError, _failed)
    made.req_options.keep_blank_qs_values = True
    made.set_error_serializer(_serialize)
    return made


def _serialize(_: falcon.Request, reply: falcon.Response, error: falcon.HTTPError) -> None:
    phrase = http.HTTPStatus(error.status_code).phrase
    named = error.title and error.title.isalpha()
    reason = error.title if named else phrase.title().replace(" ", "")
    reply.content_type = falcon.MEDIA_JSON
    reply.media = {"reason": reason, "message": error.description or f"{phrase}."}


def _failed(_: falcon.Request, reply: falcon.Response, error: AgentError, __: Any) -> None:
    reply.status, reply.media = status(error), to_json(Failure.of(error))


def _unexpected(request: falcon.Request, _: falcon.Response, error: Exception, __: Any) -> None:
    LOG.error("%s %r failed unexpectedly", request.method, request.path, exc_info=error)
    raise falcon.HTTPError(500, title="Unexpected", description="See the agent's log.")
