"""The API's handlers. Each calls the operation behind the command of the same name."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from oslo_config import cfg

from node_agent.agent import fencing, survey, sync
from node_agent.agent.doctor import doctor
from node_agent.agent.loop import Watch
from node_agent.features.fabric import settings
from node_agent.features.fleet.policy import report
from node_agent.features.fleet.preflight import preflight
from node_agent.features.lifecycle.decommission import decommission
from node_agent.features.lifecycle.onboard import onboard
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.text import one_line
from node_agent.policy import details
from node_agent.policy.describe import Json
from node_agent.policy.doctor import audit
from node_agent.state.locks import OPERATION

if TYPE_CHECKING:
    from node_agent.features.fabric.partitions import Partitions

Arguments = Mapping[str, Any]

_WAITING_AT_MOST = 3
_SEAT_SECONDS = 2.0
"""Several guests may be started at once. This is less than a probe waits."""


class Incomplete(Exception):
    """An operation has failed, and has a document that says how far it came."""

    def __init__(self, error: AgentError, document: Json) -> None:
        self.error = error
        self.document = document


class Handlers:
    def __init__(
        self, conf: cfg.ConfigOpts, watch: Watch, fabric: "Partitions | None", dry_run: bool
    ) -> None:
        self._conf = conf
        self._watch = watch
        self._orders = fabric
        self._dry_run = dry_run
        self._seats = threading.Semaphore(_WAITING_AT_MOST)

    def gpus(self, _: Arguments) -> Json:
        snapshot = self._watch.look_now()
        return details.inventory(snapshot.host, snapshot.health)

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
        with self.seat():
            return onboard(self._conf, self._is_dry(given)).document()

    def preflight(self, given: Arguments) -> Json:
        # In turn too, so that the service never holds two fleets in memory.
        with self.seat(), survey.open_store(self._conf, self._dry_run).exclusively(OPERATION):
            return report.document(preflight(self._conf, given.get("host")))

    def decommission(self, given: Arguments) -> Json:
        with self.seat():
            return _complete(decommission(self._conf, self._is_dry(given)), self._is_dry(given))

    def partitions(self, _: Arguments) -> Json:
        with self._fabric() as orders:
            document, result = orders.partitions()
        return document | {"warnings": result.warnings}

    def activate(self, given: Arguments) -> Json:
        dry_run = self._is_dry(given)
        with self._fabric() as orders:
            answer = orders.activate(int(given["size"]), None, given.get("strategy"), dry_run)
        return _complete(answer[1], dry_run, answer[0])

    def activate_named(self, given: Arguments) -> Json:
        with self._fabric() as orders:
            document, result = orders.activate(None, _partition(given), None, self._is_dry(given))
        return _complete(result, self._is_dry(given), document)

    def deactivate(self, given: Arguments) -> Json:
        force, dry_run = given.get("force", False), self._is_dry(given)
        with self._fabric() as orders:
            document, result = orders.deactivate(_partition(given), force, dry_run)
        return _complete(result, dry_run, document)

    def recover(self, given: Arguments) -> Json:
        with self._fabric() as orders:
            document, result = orders.recover(self._is_dry(given))
        return _complete(result, self._is_dry(given), document)

    @contextlib.contextmanager
    def _fabric(self) -> Iterator["Partitions"]:
        if self._orders is None:
            raise settings.switched_off()
        with self.seat(_SEAT_SECONDS):
            yield self._orders

    def _is_dry(self, given: Arguments) -> bool:
        return self._dry_run or bool(given.get("dryRun"))

    @contextlib.contextmanager
    def seat(self, patience: float = 0) -> Iterator[None]:
        """Callers that wait for their turn must leave threads for the probes."""
        if not self._seats.acquire(timeout=patience):
            raise OPERATION.on_timeout()
        try:
            yield
        finally:
            self._seats.release()


def _partition(given: Arguments) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", given["partition"]):
        cause = f"{one_line(given['partition'], 40)!r} is no partition's id"
        raise BadInput("NoSuchPartition", cause, "See GET /v1/fabric/partitions.")
    return int(given["partition"])


def _complete(result: sync.Result, dry_run: bool, fields: Json | None = None) -> Json:
    document = (fields or {}) | result.document(dry_run)
    if result.errors:
        raise Incomplete(max(result.errors, key=lambda error: error.exit_status), document)
    return document
