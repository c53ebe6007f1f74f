"""The API's routes. Each calls the operation behind the command of the same name."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from node_agent.model.errors import AgentError
from node_agent.operations import fencing, survey, sync
from node_agent.operations.decommission import decommission
from node_agent.operations.doctor import doctor
from node_agent.operations.onboard import onboard
from node_agent.operations.preflight import preflight
from node_agent.operations.turns import OPERATION
from node_agent.operations.watch import Watch
from node_agent.policy import details
from node_agent.policy.describe import Json
from node_agent.policy.doctor import audit
from node_agent.policy.drain import report
from node_agent.policy.health.annotation import REASON_LIMIT

Arguments = Mapping[str, Any]

_DRY_RUN = {"dryRun": {"type": "boolean", "description": "Change nothing."}}
_WAITING_AT_MOST = 3


class Incomplete(Exception):
    """An operation has failed, and has a document that says how far it came."""

    def __init__(self, error: AgentError, document: Json) -> None:
        self.error = error
        self.document = document


class Handlers:
    def __init__(self, conf: cfg.ConfigOpts, watch: Watch, dry_run: bool) -> None:
        self._conf = conf
        self._watch = watch
        self._dry_run = dry_run
        self._seats = threading.Semaphore(_WAITING_AT_MOST)

    def gpus(self, _: Arguments) -> Json:
        intent = self._watch.look_now()
        return details.inventory(intent.host, intent.health)

    def findings(self, _: Arguments) -> Json:
        found = doctor(self._conf, self._watch.look_now().host)
        return {"findings": [audit.describe(each) for each in found]}

    def fences(self, _: Arguments) -> Json:
        return {"fences": self._watch.fences()}

    def fence(self, given: Arguments) -> Json:
        dry_run = self._is_dry(given)
        outcome = fencing.fence(self._conf, given["address"], given["reason"], dry_run)
        return _complete(outcome.result, dry_run, outcome.document())

    def unfence(self, given: Arguments) -> Json:
        dry_run = self._is_dry(given)
        outcome = fencing.unfence(self._conf, given["address"], given.get("force", False), dry_run)
        return _complete(outcome.result, dry_run, outcome.document())

    def forget(self, given: Arguments) -> Json:
        outcome = fencing.forget(self._conf, given["address"], self._is_dry(given))
        return _complete(outcome.result, self._is_dry(given), outcome.document())

    def onboard(self, given: Arguments) -> Json:
        with self._seat():
            return onboard(self._conf, self._is_dry(given)).document()

    def preflight(self, given: Arguments) -> Json:
        # In turn too, so that the service never holds two fleets in memory.
        with self._seat(), survey.open_store(self._conf, self._dry_run).exclusively(OPERATION):
            return report.document(preflight(self._conf, given.get("host")))

    def decommission(self, given: Arguments) -> Json:
        with self._seat():
            return _complete(decommission(self._conf, self._is_dry(given)), self._is_dry(given))

    def _is_dry(self, given: Arguments) -> bool:
        return self._dry_run or bool(given.get("dryRun"))

    @contextlib.contextmanager
    def _seat(self) -> Iterator[None]:
        """Callers that wait for their turn must leave threads for the probes."""
        if not self._seats.acquire(blocking=False):
            raise OPERATION.on_timeout()
        try:
            yield
        finally:
            self._seats.release()


def _complete(result: sync.Result, dry_run: bool, fields: Json | None = None) -> Json:
    document = (fields or {}) | result.document(dry_run)
    if result.errors:
        raise Incomplete(max(result.errors, key=lambda error: error.exit_status), document)
    return document


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[[Handlers, Arguments], Json]
    summary: str
    answer: str
    """The name of its schema."""
    options: Mapping[str, Json] = field(default_factory=dict)
    """JSON schemas. They are in the query of a DELETE, and else in the body."""
    required: tuple[str, ...] = ()

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")


_REASON = {"reason": {"type": "string", "minLength": 1, "maxLength": REASON_LIMIT}}
_FORCE = {"force": {"type": "boolean", "description": "Release others' reservations too."}}
_HOST = {
    "host": {"type": "string", "minLength": 1, "maxLength": 253, "description": "Another host."}
}

ROUTES = (
    Route("GET", "/v1/gpus", Handlers.gpus, "List the GPUs", "Inventory"),
    Route(
        "DELETE",
        "/v1/gpus/{address}",
        Handlers.forget,
        "Forget a GPU that was removed",
        "Order",
        _DRY_RUN,
    ),
    Route("GET", "/v1/findings", Handlers.findings, "Audit the host", "Findings"),
    Route("GET", "/v1/fences", Handlers.fences, "List the fences", "Fences"),
    Route(
        "PUT",
        "/v1/fences/{address}",
        Handlers.fence,
        "Fence a GPU",
        "Order",
        _REASON | _DRY_RUN,
        ("reason",),
    ),
    Route(
        "DELETE",
        "/v1/fences/{address}",
        Handlers.unfence,
        "Unfence a GPU",
        "Order",
        _FORCE | _DRY_RUN,
    ),
    Route(
        "POST", "/v1/onboard", Handlers.onboard, "Run the onboarding checks", "Onboarding", _DRY_RUN
    ),
    Route("POST", "/v1/preflight", Handlers.preflight, "Plan an eviction", "Drain", _HOST),
    Route(
        "POST",
        "/v1/decommission",
        Handlers.decommission,
        "Decommission the host",
        "Changes",
        _DRY_RUN,
    ),
)
