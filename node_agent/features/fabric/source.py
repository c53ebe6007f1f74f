"""Puts the NVSwitch board into each snapshot, without asking Fabric Manager.

That is asked only for the partitions of a card that is to be changed.
"""

from collections.abc import Callable

from node_agent.agent.parts import Source
from node_agent.features.fabric.model import Board
from node_agent.features.fabric.state import FabricFiles
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Links


class BoardSource(Source):
    """A source of the board as this process last saw it, or else as it is stored."""

    def __init__(self, state_path: str, ask_for_links: Callable[[Snapshot], Links]) -> None:
        self._ask_for_links = ask_for_links
        self.seen: Board | None = None
        self._files = FabricFiles(state_path)

    def read(self) -> Board | None:
        try:
            return self.seen or self._files.board()
        except AgentError:  # The next session with Fabric Manager reports it.
            return None

    def read_links(self, snapshot: Snapshot) -> Links:
        return self._ask_for_links(snapshot)
