"""Finds this host's root provider."""

import time
from collections.abc import Mapping

from node_agent.clients.placement import PlacementClient
from node_agent.model.errors import Refused
from node_agent.model.host import Host
from node_agent.model.provider import Provider, TreeLedger
from node_agent.policy.providers import is_own, libvirt_name
from node_agent.state.store import Store

_LONGEST_PAUSE = 1800.0


class RootFinder:
    """Looks up the root provider by UUID or by name, and remembers which it found."""

    def __init__(self, client: PlacementClient, name: str) -> None:
        self._client = client
        self.name = name
        self._first_search: float | None = None
        self._next_search = 0.0

    def by_exact_name(self, name: str) -> Provider | None:
        found = self._client.by_name(name)
        return found if found and found.parent_uuid is None else None

    def remembered(self, trees: Mapping[str, TreeLedger]) -> Provider | None:
        uuids = (uuid for uuid, tree in trees.items() if tree.found_for == self.name)
        return self._by_uuid(next(uuids, None))

    def remember(self, root: Provider, store: Store) -> None:
        """Record the root, so that it can be found while the Hypervisor is unreadable."""
        known = store.read().trees.get(root.uuid)
        if known is None or known.found_for != self.name:
            with store.update(urgent=True) as state:
                for tree in state.trees.values():
                    tree.found_for = None
                state.trees.setdefault(root.uuid, TreeLedger(root.name)).found_for = self.name

    def find(
        self, uuid: str | None, host: Host, trees: Mapping[str, TreeLedger]
    ) -> Provider | None:
        """Find the root by UUID, then as remembered, then by the host's full or short name."""
        if found := self._by_uuid(uuid) or self.remembered(trees):
            return found
        names = (self.name, libvirt_name(host, self.name), self.name.partition(".")[0])
        for name in dict.fromkeys(names):
            if found := self.by_exact_name(name):
                return found
        return self._search() if "." not in self.name else None

    def refuse_second_tree(self, root: Provider, trees: Mapping[str, TreeLedger]) -> None:
        for uuid in trees.keys() - {root.uuid}:
            if any(each.parent_uuid and is_own(each) for each in self._client.tree(uuid)):
                raise Refused(
                    "SecondTree",
                    f"The agent has built a tree for these GPUs under {trees[uuid].root_name}, "
                    f"and one under {root.name} would book them twice",
                    "Run `node-agent withdraw --providers`, and then sync.",
                )

    def _by_uuid(self, uuid: str | None) -> Provider | None:
        found = self._client.by_uuid(uuid) if uuid else None
        return found if found and found.parent_uuid is None else None

    def _search(self) -> Provider | None:
        """Search all providers for the host's FQDN. That is costly, so misses make it rarer."""
        now = time.monotonic()
        if now < self._next_search:
            return None
        names = sorted(self._client.names_under(self.name))
        # A child's name is its root's, an underscore and the device.
        candidates = [n for n in names if not any(n.startswith(f"{other}_") for other in names)]
        roots = [*filter(None, map(self.by_exact_name, candidates))]
        if len(roots) > 1:
            raise Refused(
                "RootAmbiguous",
                f"{' and '.join(root.name for root in roots)} could each be {self.name}",
                "Set [placement] root_provider to this host's root provider.",
            )
        if roots:
            return roots[0]
        self._first_search = self._first_search or now
        self._next_search = now + min((now - self._first_search) / 2, _LONGEST_PAUSE)
        return None
