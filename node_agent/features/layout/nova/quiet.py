"""Watches the host for work of Nova's that a restart would lose."""

from node_agent.agent.agent import Agent
from node_agent.features.layout.nova.closing import Closing
from node_agent.features.layout.policy import in_flight


class Watch:
    """Remembers from when on each domain has been seen to run."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._running_since: dict[str, float] = {}

    def in_flight(self, closing: Closing | None) -> dict[str, str]:
        """Describe each piece of work, by its consumer's or its domain's UUID."""
        # The domains come first, so that a build which ends in between is not taken to be over.
        guests = self._agent.sources.read_activity()
        consumers = closing.consumers() if closing else {guest.id for guest in guests}
        now = self._agent.runner.clock.time()
        running = (guest.id for guest in guests if guest.is_running)
        self._running_since = {uuid: self._running_since.get(uuid, now) for uuid in running}
        return in_flight.find(consumers, guests, self._running_since, now)
