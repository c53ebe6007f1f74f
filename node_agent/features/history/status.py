"""Publishes the latest events, and when each card has had faults."""

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.features.history.recorder import Recorder
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot


class PublishedHistory(Reconciler):
    """A reconciler that adds `history` to `status.gpu`."""

    def __init__(self, agent: Agent) -> None:
        self._recorder = agent.part(Recorder)

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        summary = self._recorder.summary() or published.get("history")
        return StatusPart({} if summary is None else {"history": summary})
