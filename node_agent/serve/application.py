"""The WSGI applications: the whole API, and the probes alone."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import falcon

from node_agent.agent import fencing, inventory, sync
from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.feature import Feature, build_agent
from node_agent.agent.loop import ReconcileLoop
from node_agent.agent.routes import FROM_COMMAND, Arguments, ChangeArguments, Route
from node_agent.documents import to_json
from node_agent.serve import arguments, errors, openapi
from node_agent.serve.probes import Probes
from node_agent.state.locks import operation_in_progress

LOG = logging.getLogger(__name__)

CORE_ROUTES: tuple[Route[Any, Any], ...] = (
    *(inventory.gpus, inventory.findings, sync.sync, sync.withdraw),
    *(fencing.fences, fencing.fence, fencing.unfence, fencing.forget),
    *(fencing.fence_all, fencing.unfence_all),
)
_SLOTS = 3
"""How many requests may wait for a lock. The server's other threads stay free for the probes."""


class Applications:
    """Serves the routes of the core and of the features from the service's Agent."""

    def __init__(self, agent: Agent, loop: ReconcileLoop, features: Sequence[Feature]) -> None:
        self._agent = agent
        self._features = features
        self._slots = threading.Semaphore(_SLOTS)
        self._routes = (*CORE_ROUTES, *(route for each in features for route in each.routes()))
        self.whole, self.probes = (errors.application(arguments.SizeLimit()) for _ in range(2))
        for application in (self.whole, self.probes):
            Probes(agent, loop).add_to(application)
        for path in dict.fromkeys(route.path for route in self._routes):
            responders = {
                f"on_{route.method.lower()}": functools.partial(self._respond, route)
                for route in self._routes
                if route.path == path
            }
            self.whole.add_route(path, SimpleNamespace(**responders))
        self.whole.add_route("/openapi.json", SimpleNamespace(on_get=self._describe))

    def _respond(
        self, route: Route[Any, Any], request: falcon.Request, reply: falcon.Response, **path: str
    ) -> None:
        given = arguments.read(route, request, path)
        if route.method != "GET" and not route.raw_body:
            LOG.info("API: %s %r %r", route.method, request.path, to_json(given))
        with self._slot(route.slot_seconds), self._agent_for(given) as agent:
            result = route.run(agent, given)
        reply.media = to_json(result)
        if isinstance(result, Changes) and result.errors:
            worst = max(result.errors, key=lambda failure: failure.exit_status)
            reply.status = errors.status(worst.error())
            if not request.get_header(FROM_COMMAND):
                reply.media |= to_json(worst)

    def _describe(self, _: falcon.Request, reply: falcon.Response) -> None:
        reply.media = openapi.document(self._routes)

    def _agent_for(self, given: Arguments) -> AbstractContextManager[Agent]:
        """Return the service's agent, or for a dry run one that works on a copy of the state."""
        if isinstance(given, ChangeArguments) and (given.dry_run or self._agent.dry_run):
            return contextlib.closing(build_agent(self._agent.settings, self._features, True))
        return contextlib.nullcontext(self._agent)

    @contextlib.contextmanager
    def _slot(self, seconds: float | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if seconds is not None:
                if not self._slots.acquire(timeout=seconds):
                    raise operation_in_progress()
                stack.callback(self._slots.release)
            yield
