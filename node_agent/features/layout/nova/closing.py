"""Closes the host to new builds with Placement's rights alone, by taking its free memory."""

import itertools

from node_agent.clients.placement import PlacementClient
from node_agent.model.errors import Refused, Stale
from node_agent.model.provider import Provider
from node_agent.policy import inventories, providers

_MEMORY = "MEMORY_MB"
_MOST_CONSUMERS = 64
"""One consumer can have no more than the host's memory, so each unit of overcommit needs one."""
_ATTEMPTS = 8


class Closing:
    """The agent's allocations on one root. Their UUIDs follow from the root's, so none is lost."""

    def __init__(self, client: PlacementClient, root_uuid: str) -> None:
        self._client = client
        self._root_uuid = root_uuid
        numbers = range(_MOST_CONSUMERS)
        self._own = [providers.closing_consumer(root_uuid, number) for number in numbers]

    def close(self) -> bool:
        """Take all free memory, also what a guest has left since. Return whether any was free."""
        was_open = False
        lost_races = 0
        while (root := self._root()) and (share := self._next_share(root)):
            was_open = True
            consumer, amount = share
            try:
                self._client.set_allocations(
                    self._client.consumer(consumer), {root.uuid: {_MEMORY: amount}}
                )
            except Stale:  # A build has taken some of it first.
                lost_races += 1
                if lost_races == _ATTEMPTS:
                    raise
        return was_open

    def open(self) -> bool:
        """Give the memory back. Return whether the agent had any."""
        root = self._client.by_uuid(self._root_uuid)
        allocations = self._client.allocations(root) if root else {}
        held = [uuid for uuid in self._own if uuid in allocations]
        for uuid in held:
            self._client.set_allocations(self._client.consumer(uuid), {})
        return bool(held)

    def consumers(self) -> set[str]:
        """Return everyone else who has an allocation in the tree."""
        found = itertools.chain(*map(self._client.allocations, self._client.tree(self._root_uuid)))
        return set(found) - {*self._own, providers.fence_consumer(self._root_uuid)}

    def _root(self) -> Provider | None:
        root = self._client.by_uuid(self._root_uuid)
        return self._client.fill(root) if root else None

    def _next_share(self, root: Provider) -> tuple[str, int] | None:
        """Return a consumer that can take more of the free memory, and what it is then to have."""
        memory = root.inventories.get(_MEMORY)
        taken = {c: n.get(_MEMORY, 0) for c, n in self._client.allocations(root).items()}
        free = inventories.free(root.inventories, {_MEMORY: sum(taken.values())}).get(_MEMORY)
        if not (memory and free):
            return None
        for consumer in self._own:
            if (present := taken.get(consumer, 0)) < memory.max_unit:
                return consumer, min(present + free, memory.max_unit)
        cause = f"The memory of {root.name} is overcommitted more than {_MOST_CONSUMERS} times"
        raise Refused("CannotClose", cause, "Lower its allocation ratio.")
