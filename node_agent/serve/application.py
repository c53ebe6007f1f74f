"""The WSGI applications: the whole API, and the probes alone."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

import falcon
from oslo_config import cfg

from node_agent.agent.loop import Watch
from node_agent.serve import arguments, errors, listeners, openapi
from node_agent.serve.handlers import Handlers, Incomplete
from node_agent.serve.probes import Probes
from node_agent.serve.routes import ROUTES, Route

if TYPE_CHECKING:
    from node_agent.features.fabric.controller import FabricController

LOG = logging.getLogger(__name__)


def start(
    conf: cfg.ConfigOpts, watch: Watch, keeper: "FabricController | None", dry_run: bool
) -> None:
    whole, probes = (errors.application(arguments.SizeLimit()) for _ in range(2))
    for application in (whole, probes):
        Probes(watch).add_to(application)
    handlers = Handlers(conf, watch, keeper.orders if keeper else None, dry_run)
    for path in dict.fromkeys(route.path for route in ROUTES):
        routes = (route for route in ROUTES if route.path == path)
        responders = {f"on_{each.method.lower()}": _responder(each, handlers) for each in routes}
        whole.add_route(path, SimpleNamespace(**responders))
    if keeper:
        from node_agent.features.fabric.api import HookRoute

        whole.add_route(HookRoute.PATH, HookRoute(keeper, handlers.seat))
    whole.add_route("/openapi.json", SimpleNamespace(on_get=_describe))
    # A dry run has no state folder, and may stand beside the real service.
    listeners.serve(conf, whole, probes, local=not dry_run)


def _responder(route: Route, handlers: Handlers) -> Callable[..., None]:
    def respond(request: falcon.Request, reply: falcon.Response, **in_path: str) -> None:
        given = arguments.read(route, request) | in_path
        try:
            reply.media = route.handler(handlers, given)
        except Incomplete as failure:
            reply.status = errors.status(failure.error)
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
