"""Reads the provider tree and its allocations, in as few requests as possible."""

import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from node_agent.clients.placement import PlacementClient
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.provider import Provider, ProviderTree, TreeLedger
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind
from node_agent.policy import holders, providers
from node_agent.publish.placement.root import RootFinder
from node_agent.publish.placement.tree import Tree
from node_agent.publish.publisher import ObservedState

_TRUSTED_SECONDS = 900.0


def find_root(
    client: PlacementClient,
    settings: Settings,
    observed: ObservedState,
    host: Host,
    trees: Mapping[str, TreeLedger],
) -> Provider | None:
    """Find the root as the publisher would. Kubernetes is asked only if nothing is remembered."""
    finder, facts = RootFinder(client, settings.root_provider), observed.hypervisor.value
    uuid = facts.provider_uuid if facts else None
    if not (uuid or observed.hypervisor.tried.is_set()):
        if root := finder.remembered(trees):
            return root
        uuid = _hypervisor_id(settings)
    return finder.find(uuid or settings.placement.root_uuid, host, trees)


def _hypervisor_id(settings: Settings) -> str | None:
    """Return the root's UUID from the Hypervisor. On failure return None, so its name is used."""
    if not settings.kubernetes.enabled:
        return None
    from node_agent.clients.hypervisors import connected

    with contextlib.suppress(AgentError), connected(settings) as client:
        return client.get().provider_uuid
    return None


def read_tree(client: PlacementClient, name: str, root: Provider | None) -> ProviderTree:
    """Read the whole tree and its allocations, without any cache."""
    listed = client.tree(root.uuid) if root else []
    children = tuple(client.fill(each) for each in listed if each.parent_uuid)
    own = providers.fence_consumer(root.uuid) if root else None
    allocations = {
        each.uuid: _totals({c: n for c, n in client.allocations(each).items() if c != own})
        for each in children
        if each.inventories
    }
    if root is None:
        return ProviderTree(name, None, children, allocations)
    root = client.fill(root)
    usage = _by_class(client.allocations(root) if root.inventories else {})
    return ProviderTree(name, root, children, allocations, usage)


def _by_class(allocations: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, allocations.values()), Counter[str]()))


def _totals(allocations: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    return {consumer: sum(amounts.values()) for consumer, amounts in allocations.items()}


class AllocationCache:
    """Keeps each provider's allocations from one resync to the next.

    A new allocation increments its provider's generation, but a release does not. So a cached
    allocation is trusted only for a while, and only as long as its guest is on that card.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._known: dict[tuple[str, int], dict[str, int]] = {}
        self._of_root: tuple[tuple[str, int], dict[str, dict[str, int]]] | None = None
        self._expiry = 0.0

    def fill(self, snapshot: Snapshot, tree: ProviderTree) -> ProviderTree:
        """Return the tree with the allocations of the GPUs' providers, and the root's usage."""
        held = snapshot.usage.held_by(HolderKind.GUEST)
        trusted = {(guest.id, each.card) for guest, found in held.items() for each in found}
        if time.monotonic() > self._expiry:
            self._expiry, trusted = time.monotonic() + _TRUSTED_SECONDS, set()
            self._of_root = None
        known = {}
        for child, _, card in holders.gpu_providers(snapshot, tree):
            key = child.uuid, child.generation
            found = self._known.get(key) if child.inventories else {}
            if found is None or any((consumer, card) not in trusted for consumer in found):
                found = _totals(self._tree.allocations(child))
            known[key] = found
        self._known = known
        allocations = {uuid: found for (uuid, _), found in known.items()}
        usage = self._usage(snapshot, tree.root) if tree.root else None
        return replace(tree, allocations=allocations, root_usage=usage)

    def _usage(self, snapshot: Snapshot, root: Provider) -> dict[str, int]:
        view = snapshot.host.libvirt.view
        guests = {guest.id for guest in view.guests} if view else set()
        key = root.uuid, root.generation
        if not (self._of_root and self._of_root[0] == key and self._of_root[1].keys() <= guests):
            self._of_root = key, self._tree.allocations(root)
        return _by_class(self._of_root[1])
