"""Reads the provider tree and its allocations, in as few requests as possible."""

import contextlib
import random
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace

from node_agent.clients.placement import PlacementClient
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree, TreeCopy, TreeLedger
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind
from node_agent.policy import holders, providers
from node_agent.publish.placement.root import RootFinder
from node_agent.publish.placement.tree import Tree
from node_agent.publish.publisher import ObservedState

_TRUSTED_SECONDS = 900.0

_Allocations = Mapping[str, Mapping[str, int]]
"""Each consumer's amount of each resource class."""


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


def read_tree(
    client: PlacementClient, name: str, root: Provider | None, last: ProviderTree | None = None
) -> ProviderTree:
    """Read the tree and its allocations, apart from what `last` has at the same generation."""
    if root is None:
        return ProviderTree(name)
    last = last or ProviderTree(name)
    known = {each.uuid: each for each in (last.root, *last.children) if each}
    own = providers.fence_consumer(root.uuid)

    def filled(listed: Provider) -> Provider:
        earlier = known.get(listed.uuid)
        if earlier and earlier.generation == listed.generation:
            return replace(listed, traits=earlier.traits, inventories=earlier.inventories)
        return client.fill(listed)

    def allocated(provider: Provider) -> _Allocations:
        if not provider.inventories or last.unused_at.get(provider.uuid) == provider.generation:
            return {}
        return {uuid: each for uuid, each in client.allocations(provider).items() if uuid != own}

    children = tuple(filled(each) for each in client.tree(root.uuid) if each.parent_uuid)
    allocations = {each.uuid: _totals(allocated(each)) for each in children if each.inventories}
    unused_at = {p.uuid: p.generation for p in children if allocations.get(p.uuid) == {}}
    root = filled(root)
    return ProviderTree(name, root, children, allocations, _by_class(allocated(root)), unused_at)


def _by_class(allocations: _Allocations) -> dict[str, int]:
    return dict(sum(map(Counter, allocations.values()), Counter[str]()))


def _totals(allocations: _Allocations) -> dict[str, int]:
    return {consumer: sum(amounts.values()) for consumer, amounts in allocations.items()}


class AllocationCache:
    """Keeps each provider's allocations from one resync to the next.

    A new allocation increments its provider's generation, but a release does not. So a cached
    allocation is trusted only for a while, and only as long as its guest is on that card.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._known: dict[tuple[str, int], _Allocations] = {}
        self._expiry = 0.0

    def current(self) -> dict[str, _Allocations]:
        """Return, by provider UUID, what was read at the generation that each has now."""
        keys = ((each.uuid, each.generation) for each in self._tree.providers.values())
        return {key[0]: self._known[key] for key in keys if key in self._known}

    def resume(self, copy: TreeCopy) -> None:
        """Take what was known before a restart. Hosts that start together re-read it apart."""
        self._known = {
            (each.uuid, each.generation): copy.allocations[each.uuid]
            for each in copy.providers
            if each.uuid in copy.allocations
        }
        self._expiry = time.monotonic() + random.uniform(0.1, 1) * _TRUSTED_SECONDS

    def fill(self, snapshot: Snapshot, tree: ProviderTree) -> ProviderTree:
        """Return the tree with the allocations of the devices' providers, and the root's usage."""
        on_card = defaultdict[PciAddress | None, set[str]](set)
        for holding in snapshot.usage.holdings:
            if holding.holder.kind is HolderKind.GUEST:
                on_card[holding.card].add(holding.holder.id)
        view = snapshot.host.libvirt.view
        on_host = {guest.id for guest in view.guests} if view else set()
        if time.monotonic() > self._expiry:
            self._expiry = time.monotonic() + _TRUSTED_SECONDS
            self._known = {}
        known = {}

        def look_up(provider: Provider, guests_there: Set[str]) -> _Allocations:
            key = provider.uuid, provider.generation
            found = self._known.get(key)
            if found is None or not found.keys() <= guests_there:
                found = self._tree.allocations(provider)
            known[key] = found
            return found

        for child, _, card in holders.gpu_providers(snapshot, tree):
            look_up(child, on_card[card])
        for child, _ in holders.other_pci_providers(snapshot, tree):
            look_up(child, on_host)
        allocations = {uuid: _totals(found) for (uuid, _), found in known.items()}
        usage = _by_class(look_up(tree.root, on_host)) if tree.root else None
        self._known = known
        unused_at = self._tree.unused_at
        return replace(tree, allocations=allocations, root_usage=usage, unused_at=unused_at)
