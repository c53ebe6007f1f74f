"""The cached copy of one provider tree, and the writes that change it."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace

from node_agent.clients.placement import PlacementClient
from node_agent.model.errors import AgentError
from node_agent.model.outcome import Change, Report, describe_difference
from node_agent.model.provider import Consumer, Inventory, Provider, TreeCopy
from node_agent.policy.providers import device_of, fence_consumer
from node_agent.publish.placement.inventory_writer import InventoryWriter

SYSTEM = "placement"

_CHECKS_BETWEEN_READS = 30


class Interrupted(Exception):
    """A pass has been cut short, so that a new fence can go first."""


class Tree:
    """A provider tree as last read. Writes are reported, and a dry run changes only this copy."""

    def __init__(
        self,
        client: PlacementClient,
        report: Report,
        dry_run: bool,
        has_new_fence: Callable[[], bool],
    ) -> None:
        self.providers: dict[str, Provider] = {}
        self.unread: set[str] = set()
        """The providers that are only listed. Their traits and inventories are not known."""
        self._has_new_fence = has_new_fence
        self._client = client
        self._report = report
        self._dry_run = dry_run
        self._unused_at: dict[str, int] = {}
        self._traits: set[str] = set()
        self._classes: set[str] = set()
        self._standard: dict[str, bool] = {}
        self._checks = 0
        self._confirmed: tuple[dict[str, Provider], str | None] = {}, None
        """The providers as a listing has last confirmed them, and that listing's date."""
        self._bulk = InventoryWriter(client)

    @property
    def root(self) -> Provider | None:
        return next((each for each in self.providers.values() if each.parent_uuid is None), None)

    @property
    def children(self) -> dict[str, Provider]:
        return {uuid: each for uuid, each in self.providers.items() if each.parent_uuid}

    @property
    def unused_at(self) -> dict[str, int]:
        return dict(self._unused_at)

    def load(self, root_uuid: str | None) -> None:
        """Read the tree: one request, and two more for each provider whose generation changed."""
        self.relist(root_uuid)
        for uuid in sorted(self.unread):
            self._fill(uuid)

    def relist(self, root_uuid: str | None) -> None:
        """List the tree, and leave each child whose generation has changed in `unread`."""
        known = {} if self._dry_run else self.providers
        providers = {}
        unread = set()
        for listed in self._client.tree(root_uuid) if root_uuid else ():
            uuid = listed.uuid
            last = known.get(uuid)
            if last and last.generation == listed.generation and uuid not in self.unread:
                providers[uuid] = replace(listed, traits=last.traits, inventories=last.inventories)
            elif listed.parent_uuid is None:
                providers[uuid] = self._client.fill(listed)
            else:
                providers[uuid] = listed
                unread.add(uuid)
        self.providers = providers
        self.unread = unread
        self._unused_at = {uuid: at for uuid, at in self._unused_at.items() if uuid in providers}

    def recheck(self, root_uuid: str, uuids: Set[str]) -> bool:
        """Learn whether these providers have changed. Return whether that took a listing.

        Asking for one provider is quicker than any listing, and stays so however large the tree.
        """
        if len(uuids) == 1 and not (self._dry_run or self.unread):
            (uuid,) = uuids
            if self._client.by_uuid(uuid) == _as_listed(self.providers[uuid]):
                return False
        self.relist(root_uuid)
        return True

    def fill(self, uuids: Set[str]) -> None:
        """Read these providers, if they are unread."""
        for uuid in sorted(self.unread & uuids):
            self.yield_to_new_fence()
            self._fill(uuid)

    def yield_to_new_fence(self) -> None:
        """Raise Interrupted if a fence is waiting. Call it only where a pass may stop."""
        if self._has_new_fence():
            raise Interrupted

    def is_unchanged(self, names: Set[str]) -> bool:
        """Whether the tree is as last read, and these traits all still exist. It asks only once.

        A trait that a provider has cannot be deleted. The others are forbidden in the listing,
        which Placement refuses if one is unknown. That would hide a new provider with such a
        trait, so now and then the answer is no.
        """
        root, self._checks = self.root, (self._checks + 1) % _CHECKS_BETWEEN_READS
        if not (root and self._checks and names <= self._traits) or self._dry_run or self.unread:
            return False
        unused = set(names).difference(*(each.traits for each in self.providers.values()))
        listing = self._client.tree_without(root.uuid, unused)
        bare = {uuid: _as_listed(provider) for uuid, provider in self.providers.items()}
        if listing is None or {each.uuid: each for each in listing.providers} != bare:
            return False
        self._confirmed = dict(self.providers), listing.modified
        return True

    def copy(self, allocations: Mapping[str, Mapping[str, Mapping[str, int]]]) -> TreeCopy | None:
        """Return what is worth keeping for a restart, if a listing has confirmed it as it is."""
        providers, modified = self._confirmed
        if modified is None or providers != self.providers:
            return None
        standard = frozenset(name for name, exists in self._standard.items() if exists)
        known = frozenset(self._traits), frozenset(self._classes), standard
        return TreeCopy(tuple(providers.values()), modified, allocations, *known)

    def resume(self, copy: TreeCopy, names: Set[str]) -> bool:
        """Take a copy from before a restart, if one listing shows that it is still true.

        A provider that was made anew can reach the same generation again, but not the same date.
        """
        self.providers = {each.uuid: each for each in copy.providers}
        self.unread = set()
        self._traits = set(copy.traits)
        self._classes = set(copy.classes)
        is_true = False
        try:
            is_true = self.is_unchanged(names) and self._confirmed[1] == copy.modified
        finally:
            if not is_true:
                self.providers = {}
                self.forget_names()
        if is_true:
            self._standard = dict.fromkeys(copy.standard_traits, True)
            unused = (p for p in copy.providers if copy.allocations.get(p.uuid) == {})
            self._unused_at = {each.uuid: each.generation for each in unused}
        return is_true

    def forget_names(self) -> None:
        """Forget which traits and classes exist, since someone may have deleted an unused one."""
        self._traits, self._classes = set(), set()

    def check_traits(self, names: Set[str]) -> None:
        """Learn which traits exist. The first call lists all, so a new card needs few requests."""
        if self._traits:
            self._traits = (self._traits - names) | self._client.existing_traits(names)
        else:
            self._classes = self._client.resource_classes()
            self._traits = self._client.custom_traits()

    def has_standard_trait(self, name: str) -> bool:
        """Whether this Placement knows the trait. Only an upgrade adds one, so it is asked once."""
        if name not in self._standard:
            self._standard[name] = bool(self._client.existing_traits([name]))
        return self._standard[name]

    def ensure_traits(self, names: Set[str]) -> None:
        for name in sorted(names - self._traits):
            if self._dry_run or self._client.create_trait(name):
                self._changed("create trait", name)
            self._traits.add(name)

    def in_use(self, provider: Provider) -> bool:
        has_children = any(each.parent_uuid == provider.uuid for each in self.providers.values())
        return has_children or bool(self.allocations(provider))

    def allocations(self, provider: Provider) -> dict[str, dict[str, int]]:
        """Return each consumer's amounts, apart from the agent's own.

        An allocation raises the generation, so a provider that had none need not be asked again.
        """
        if not provider.inventories or self._unused_at.get(provider.uuid) == provider.generation:
            return {}
        self.yield_to_new_fence()
        found = self._client.allocations(provider)
        found.pop(self._consumer_uuid, None)
        if not found:
            self._unused_at[provider.uuid] = provider.generation
        return found

    def own_consumer(self) -> Consumer:
        return self._client.consumer(self._consumer_uuid)

    def set_allocations(
        self,
        consumer: Consumer,
        wanted: Mapping[str, Mapping[str, int]],
        reopened: Sequence[Provider] = (),
    ) -> None:
        """Set the agent's own allocation, and in the same step the inventories of `reopened`."""
        if wanted == consumer.amounts and not reopened:
            return
        if self._dry_run:
            self.providers |= {each.uuid: each for each in reopened}
        elif reopened:
            self._client.reshape(reopened, consumer, wanted)
            self.load(reopened[0].parent_uuid)
        else:
            self._client.set_allocations(consumer, wanted)
            # If someone else has written too, the true generation is higher, and the next write
            # is refused.
            for provider in (self.providers[uuid] for uuid in wanted if uuid not in self.unread):
                self._keep(replace(provider, generation=provider.generation + 1))
        for uuid, provider in sorted(self.providers.items(), key=lambda item: item[1].name):
            if (amounts := wanted.get(uuid, {})) != consumer.amounts.get(uuid, {}):
                detail = " ".join(f"{name}={amount}" for name, amount in sorted(amounts.items()))
                action = "allocate the free part of" if amounts else "drop the allocation on"
                self._changed(action, provider.name, detail)

    def create(self, provider: Provider) -> Provider:
        created = self._keep(provider if self._dry_run else self._client.create(provider))
        self._unused_at[created.uuid] = created.generation
        self._changed("create provider", provider.name)
        return created

    def delete(self, provider: Provider) -> None:
        if not self._dry_run:
            self._client.delete(provider)
        del self.providers[provider.uuid]
        self._changed("delete provider", provider.name)

    def set_traits(self, provider: Provider, traits: frozenset[str]) -> Provider:
        if traits == provider.traits:
            return provider
        if self._dry_run:
            updated = replace(provider, traits=traits)
        else:
            updated = self._client.set_traits(provider, traits)
        self._changed("set traits of", provider.name, describe_difference(provider.traits, traits))
        return self._keep(updated)

    def set_inventories(self, provider: Provider, wanted: Mapping[str, Inventory]) -> Provider:
        if wanted == provider.inventories:
            return provider
        if self._dry_run:
            updated = replace(provider, inventories=wanted)
        else:
            self._ensure_classes(wanted.keys() - provider.inventories.keys())
            updated = self._client.set_inventories(provider, wanted)
        return self._inventory_changed(updated)

    def set_all_inventories(self, wanted: Sequence[Provider]) -> dict[str, AgentError]:
        """Give many providers these inventories. Return each failure by the provider's UUID."""
        errors = {}
        if not self._dry_run:
            for each in wanted:
                self._ensure_classes(
                    each.inventories.keys() - self.providers[each.uuid].inventories.keys()
                )
        # The reshaper raises a generation by two. On a whole card, that would look like a tenant
        # whom nobody has seen, so only mdev providers go through it.
        of_mdevs = [provider for provider in wanted if self._is_mdev_parent(provider)]
        others = [provider for provider in wanted if provider not in of_mdevs]
        outcomes: list[Provider | AgentError] = [*of_mdevs, *others]
        if not self._dry_run:
            outcomes = self._bulk.write(of_mdevs, may_reshape=True) if of_mdevs else []
            outcomes += self._bulk.write(others, may_reshape=False)
        for provider, outcome in zip((*of_mdevs, *others), outcomes, strict=True):
            if isinstance(outcome, AgentError):
                errors[provider.uuid] = outcome
            else:
                self._inventory_changed(outcome)
        return errors

    def _fill(self, uuid: str) -> None:
        self.providers[uuid] = self._client.fill(self.providers[uuid])
        self.unread.remove(uuid)

    def _is_mdev_parent(self, provider: Provider) -> bool:
        device = device_of(self.root.name, provider.name) if self.root else None
        return bool(device and device.is_mdev_parent)

    def _inventory_changed(self, updated: Provider) -> Provider:
        detail = " ".join(
            f"{name}={each.total}" + (f" (reserved {each.reserved})" if each.reserved else "")
            for name, each in sorted(updated.inventories.items())
        )
        self._changed("set inventory of", updated.name, detail)
        return self._keep(updated)

    def _ensure_classes(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._classes):
            self._client.create_resource_class(name)
            self._classes.add(name)

    @property
    def _consumer_uuid(self) -> str:
        return fence_consumer(self.root.uuid if self.root else "")

    def _keep(self, provider: Provider) -> Provider:
        """Take the result of one of the agent's own writes, which add no guest's allocation."""
        earlier = self.providers.get(provider.uuid)
        if earlier and (
            not earlier.inventories or self._unused_at.get(provider.uuid) == earlier.generation
        ):
            self._unused_at[provider.uuid] = provider.generation
        self.providers[provider.uuid] = provider
        return provider

    def _changed(self, action: str, subject: str, detail: str = "") -> None:
        self._report(Change(SYSTEM, action, subject, detail))


def _as_listed(provider: Provider) -> Provider:
    return replace(provider, traits=frozenset(), inventories={})
