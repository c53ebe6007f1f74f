"""The WSGI applications, and the one form that all their errors take."""

import http
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import falcon
from oslo_config import cfg

from node_agent.model.errors import AgentError, BadInput, Unreachable
from node_agent.operations.watch import Watch
from node_agent.serve import arguments, listeners, openapi
from node_agent.serve.handlers import Handlers, Incomplete
from node_agent.serve.probes import Probes
from node_agent.serve.routes import ROUTES, Route

if TYPE_CHECKING:
    from node_agent.operations.fabric.orders import Orders

LOG = logging.getLogger(__name__)

_CALLERS_MISTAKES = {
    **dict.fromkeys(("BadAddress", "BadReason", "BadSize"), 400),
    **dict.fromkeys(("NoSuchGpu", "NoSuchHost", "NoSuchPartition", "FabricOff"), 404),
}


def start(conf: cfg.ConfigOpts, watch: Watch, fabric: "Orders | None", dry_run: bool) -> None:
    whole, probes = _application(), _application()
    for application in (whole, probes):
        Probes(watch).add_to(application)
    handlers = Handlers(conf, watch, fabric, dry_run)
    for path in dict.fromkeys(route.path for route in ROUTES):
        routes = (route for route in ROUTES if route.path == path)
        responders = {f"on_{each.method.lower()}": _responder(each, handlers) for each in routes}
        whole.add_route(path, SimpleNamespace(**responders))
    whole.add_route("/openapi.json", SimpleNamespace(on_get=_describe))
    # A dry run has no state folder, and may stand beside the real service.
    listeners.serve(conf, whole, probes, local=not dry_run)


def _responder(route: Route, handlers: Handlers) -> Callable[..., None]:
    def respond(request: falcon.Request, reply: falcon.Response, **in_path: str) -> None:
        given = arguments.read(route, request) | in_path
        try:
            reply.media = route.handler(handlers, given)
        except Incomplete as failure:
            reply.status = _status(failure.error)
            reply.media = failure.document | {
                "reason": failure.error.reason,
                "message": str(failure.error),
            }
        finally:
            if route.method != "GET":
                LOG.info("API: %s %r %r", route.method, request.path, given)

    return respond


def _describe(_: falcon.Request, reply: falcon.Response) -> None:
    reply.media = openapi.document()


def _status(error: AgentError) -> int:
    """Bad input that is not the caller's lies in the agent's own configuration."""
    own = 503 if isinstance(error, Unreachable | BadInput) else 409
    return _CALLERS_MISTAKES.get(error.reason, own)


def _application() -> falcon.App[falcon.Request, falcon.Response]:
    application = falcon.App(middleware=[arguments.SizeLimit()])
    application.add_error_handler(Exception, _unexpected)
    application.add_error_handler(AgentError, _failed)
    application.req_options.keep_blank_qs_values = True
    application.set_error_serializer(_serialize)
    return application


def _serialize(_: falcon.Request, reply: falcon.Response, error: falcon.HTTPError) -> None:
    phrase = http.HTTPStatus(error.status_code).phrase
    named = error.title and error.title.isalpha()
    reason = error.title if named else phrase.title().replace(" ", "")
    reply.content_type = falcon.MEDIA_JSON
    reply.media = {"reason": reason, "message": error.description or f"{phrase}."}


def _failed(_: falcon.Request, __: falcon.Response, error: AgentError, ___: Any) -> None:
    raise falcon.HTTPError(_status(error), title=error.reason, description=str(error))


def _unexpected(request: falcon.Request, _: falcon.Response, error: Exception, __: Any) -> None:
    LOG.error("%s %r failed unexpectedly", request.method, request.path, exc_info=error)
    raise falcon.HTTPError(500, title="Unexpected", description="See the agent's log.")
