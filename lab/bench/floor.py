"""The least that any agent must do about a card, to time beside what this one does."""

import time

from lab.agent import Agent, in_process
from node_agent.host.scan import buses_of, scan
from node_agent.model.pci import PciAddress
from node_agent.policy.classify import GpuRules

PAUSE = 0.75
"""An event finds the servers and the agent idle for about so long, which slows them down."""


class Floor:
    """The agent's own reader, store and client, without its loop, its policy or its threads."""

    def __init__(self, agent: Agent) -> None:
        self._core = in_process(agent.config, dry_run=False)
        self.placement = self._core.scanner.allocations.client

    def read_card(self, address: str) -> None:
        scan(self._core.sources.root, GpuRules(), buses_of([PciAddress.parse(address)]))

    def save(self) -> None:
        """Save the state once, as a write must be recorded before it is sent."""
        with self._core.store.update() as state:
            state.backend = str(time.time())
