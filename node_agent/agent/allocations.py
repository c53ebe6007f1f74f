"""The agent's connection to Placement, and its latest reading of the provider tree."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from node_agent.clients.pace import Pace
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.provider import NOT_READ_YET, TreeLedger, TreeReading
from node_agent.policy.owners import CYBORG_TRAIT
from node_agent.publish.publisher import ObservedState

if TYPE_CHECKING:
    from node_agent.clients.placement import PlacementClient


class Allocations:
    """Placement as a source. The client is made, and imported, when it is first needed."""

    def __init__(self, settings: Callable[[], Settings], observed: ObservedState) -> None:
        self._settings = settings
        self._observed = observed
        self.pace = Pace(lambda: settings().discovery.interval)
        self.latest = TreeReading(None, NOT_READ_YET) if settings().placement_login else None
        """It is None where the agent has no credentials for Placement."""

    @cached_property
    def client(self) -> "PlacementClient":
        from node_agent.clients.placement import PlacementClient
        from node_agent.clients.placement_session import PlacementSession

        log_in = self._settings().placement_login
        assert log_in, "the configuration was loaded without credentials"
        return PlacementClient(PlacementSession(log_in(), self.pace))

    def read(self, host: Host, ledgers: Mapping[str, TreeLedger]) -> TreeReading:
        """Read the tree now. After a failure, the reading has the last tree and the error."""
        from node_agent.publish.placement import reader

        settings = self._settings()
        last = self.latest.tree if self.latest else None
        try:
            root = reader.find_root(self.client, settings, self._observed, host, ledgers)
            return TreeReading(reader.read_tree(self.client, settings.root_provider, root, last))
        except AgentError as error:
            return TreeReading(last, error)


def users_in(reading: TreeReading | None) -> object:
    """Return the part of a reading that says who has the cards, for comparing two readings."""
    tree = reading.tree if reading else None
    allocations = tree.allocations if tree else {}
    children = tree.children if tree else ()
    in_use = {uuid: consumers for uuid, consumers in allocations.items() if consumers}
    cyborgs = {child.name for child in children if CYBORG_TRAIT in child.traits}
    return reading and str(reading.error), in_use, cyborgs
