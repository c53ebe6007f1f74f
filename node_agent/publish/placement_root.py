"""Finds this host's root provider."""

import time
from collections.abc import Iterable

from node_agent.clients.placement import PlacementClient
from node_agent.model.errors import Refused
from node_agent.model.host import Host
from node_agent.model.provider import Provider, TreeLedger
from node_agent.policy.providers import same_host

_LONGEST_PAUSE = 1800.0


class RootFinder:
    def __init__(self, client: PlacementClient, name: str) -> None:
        self._client = client
        self.name = name
        self._first_search: float | None = None
        self._next_search = 0.0

    def by_exact_name(self, name: str) -> Provider | None:
        found = self._client.by_name(name)
        return found if found and found.parent_uuid is None else None

    def find(self, uuid: str | None, host: Host, earlier: Iterable[TreeLedger]) -> Provider | None:
        """By UUID, then by full or short name."""
        if uuid and (found := self._client.by_uuid(uuid)) and found.parent_uuid is None:
            return found
        view = host.libvirt.view
        hints = (*(tree.root_name for tree in earlier), view.hostname if view else None)
        hinted = (hint for hint in hints if hint and same_host(hint, self.name))
        for name in dict.fromkeys((self.name, *hinted, self.name.partition(".")[0])):
            if found := self.by_exact_name(name):
                return found
        return self._search() if "." not in self.name else None

    def _search(self) -> Provider | None:
        """Listing a region's providers is dear, so it gets rarer the longer it finds nothing."""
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
                "Name this host's in [placement] root_provider.",
            )
        if roots:
            return roots[0]
        self._first_search = self._first_search or now
        self._next_search = now + min((now - self._first_search) / 2, _LONGEST_PAUSE)
        return None
