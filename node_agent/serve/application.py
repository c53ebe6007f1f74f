"""The WSGI applications, and the one form that all their errors take."""

import http
import logging
from typing import Any

import falcon
from oslo_config import cfg

from node_agent.model.errors import AgentError, BadInput, Unreachable
from node_agent.operations.watch import Watch
from node_agent.serve import listeners
from node_agent.serve.probes import Probes

LOG = logging.getLogger(__name__)


def start(conf: cfg.ConfigOpts, watch: Watch, dry_run: bool) -> None:
    whole, probes = _application(), _application()
    for application in (whole, probes):
        Probes(watch).add_to(application)
    # A dry run has no state folder, and may stand beside the real service.
    listeners.serve(conf, whole, probes, local=not dry_run)


def _application() -> falcon.App[falcon.Request, falcon.Response]:
    application = falcon.App()
    application.add_error_handler(Exception, _unexpected)
    application.add_error_handler(AgentError, _failed)
    application.set_error_serializer(_serialize)
    return application


def _serialize(_: falcon.Request, reply: falcon.Response, error: falcon.HTTPError) -> None:
    phrase = http.HTTPStatus(error.status_code).phrase
    named = error.title and error.title.isalpha()
    reason = error.title if named else phrase.title().replace(" ", "")
    reply.content_type = falcon.MEDIA_JSON
    reply.media = {"reason": reason, "message": error.description or f"{phrase}."}


def _failed(_: falcon.Request, __: falcon.Response, error: AgentError, ___: Any) -> None:
    status = 503 if isinstance(error, Unreachable | BadInput) else 409
    raise falcon.HTTPError(status, title=error.reason, description=str(error))


def _unexpected(request: falcon.Request, _: falcon.Response, error: Exception, __: Any) -> None:
    LOG.error("%s %r failed unexpectedly", request.method, request.path, exc_info=error)
    raise falcon.HTTPError(500, title="Unexpected", description="See the agent's log.")
