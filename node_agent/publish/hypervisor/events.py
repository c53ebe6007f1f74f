"""Records a Kubernetes Event for each change of a GPU's health or fence."""

import logging

from node_agent.clients.hypervisors import HypervisorClient
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Change, Report
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import transitions
from node_agent.state.store import Store

LOG = logging.getLogger(__name__)


class EventRecorder:
    """Sends each Event once, by noting in the state what has been reported."""

    def __init__(
        self, client: HypervisorClient, store: Store, report: Report, dry_run: bool
    ) -> None:
        self._client = client
        self._store = store
        self._report = report
        self._dry_run = dry_run
        self._refused = False

    def record_changes(self, current: Hypervisor, snapshot: Snapshot) -> None:
        """Send the Events that are due. Each is noted first, so that only one process sends it."""
        state = self._store.read()
        if state.history.fenced != snapshot.health.fenced:
            return  # A command has changed the fences since this snapshot. A newer one follows.
        for each in transitions.since(state.announced, snapshot):
            with self._store.update(urgent=True) as state:
                earlier = state.announced.get(each.topic)
                transitions.note(state.announced, each.topic, each.summary)
            if earlier != each.summary and each.reason:
                self._send(current, each, earlier)

    def _send(self, current: Hypervisor, each: transitions.Transition, earlier: str | None) -> None:
        try:
            if not self._dry_run:
                self._client.record_event(current, each.reason, each.message, bool(each.summary))
        except Unreachable:
            with self._store.update(urgent=True) as state:
                transitions.note(state.announced, each.topic, earlier)
            raise
        except AgentError as error:
            if not self._refused:
                LOG.warning("Cannot record Kubernetes Events. %s", error)
            self._refused = True
        else:
            self._report(Change("hypervisor", "record event", each.reason, f"for {each.address}"))
