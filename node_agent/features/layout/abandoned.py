"""Opens a host on which layouts were switched off in the middle of a restart of nova-compute."""

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.features.layout.model import Restart
from node_agent.features.layout.restarter import Restarter

_BUSY_SECONDS = 1.0


class AbandonedRestart(Reconciler):
    """Undoes the closing, and gives up the host's place. Nova and its file are left as they are."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def sync(self, result: Changes) -> None:
        result.attempt(self._reconcile)

    def start(self) -> None:
        self._agent.runner.controller("abandoned restart", self._reconcile).wake()

    def _reconcile(self) -> Requeue:
        restarter = Restarter(self._agent)
        if self._agent.dry_run or restarter.read() == Restart() or restarter.abandon():
            return DONE
        return _BUSY_SECONDS
