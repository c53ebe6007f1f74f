"""What Placement would let a new guest have of this host's cards."""

from collections import Counter
from collections.abc import Sequence

from node_agent.features.fleet.model import SIZE_CLASSES
from node_agent.features.fleet.status_documents import RoomStatus, SlotsStatus
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Offer
from node_agent.policy import holders, inventories, traits
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.providers import Device, is_novas

_FLAVORS_TRAITS = ("CUSTOM_", "HW_")


class Stock:
    """The last reading of the provider tree. Where there is none, it limits nothing."""

    def __init__(self, context: AuditContext) -> None:
        snapshot = self._snapshot = context.snapshot
        tree = snapshot.placement.tree if snapshot.placement else None
        found = holders.gpu_providers(snapshot, tree) if tree else ()
        self._providers = {device: provider for provider, device, _ in found}
        others = holders.other_pci_providers(snapshot, tree) if tree else ()
        self._other_providers = {function: provider for provider, function in others}
        self._allocations = tree.allocations if tree else {}
        self._builds = context.builds
        of_root = tree.root.traits if tree and tree.root else frozenset()
        self.is_disabled = traits.DISABLED in of_root
        self.other_root_traits = {
            each for each in of_root - snapshot.root_traits if each.startswith("CUSTOM_")
        }
        """The root's custom traits that `status.gpu.traits` does not have."""

    def room(self) -> dict[str, RoomStatus]:
        """Return the host's free CPUs, memory and disk, where Nova reports them."""
        tree = self._snapshot.placement.tree if self._snapshot.placement else None
        if not (tree and tree.root and is_novas(tree.root)) or tree.root_usage is None:
            return {}
        free = inventories.free(tree.root.inventories, tree.root_usage)
        return {
            name: RoomStatus(free.get(name, 0), inventory.max_unit)
            for name, inventory in sorted(tree.root.inventories.items())
            if name in SIZE_CLASSES
        }

    def limit(self, slots: SlotsStatus, offers: Sequence[Offer]) -> SlotsStatus:
        """Add how a flavor asks for these offers, and leave only those free that it can get."""
        if not offers:
            return slots
        providers = [self._providers.get(Device(o.function, bool(o.mdev_type))) for o in offers]
        left = list(map(self._left, offers, providers))
        # A fenced card's slots are counted as fenced, and so are not taken away here.
        is_fenced = self._snapshot.health.gpus[offers[0].gpu].is_fenced
        sellable = slots.free if is_fenced else min(slots.free, sum(left))
        largest = max(offer.total for offer in offers) if is_fenced else max(left)
        slots.reserved = slots.free - sellable
        slots.free = sellable
        slots.idle = min(slots.idle, sellable)
        slots.per_provider = largest if largest < sellable else None
        slots.resource_class = offers[0].resource_class
        slots.traits = sorted(self._traits(offers[0], providers[0]))
        return slots

    def taken_of_other_devices(self) -> tuple[Counter[PciAddress], Counter[PciAddress]]:
        """Return how much is allocated of each device that is no GPU, and how much more reserved.

        Nova reserves a device for one use while it is allocated, and that counts only once.
        """
        allocated, reserved = Counter[PciAddress](), Counter[PciAddress]()
        for function, provider in self._other_providers.items():
            allocated[function] = self._allocated(provider)
            in_all = sum(inventory.total for inventory in provider.inventories.values())
            closed = sum(inventory.reserved for inventory in provider.inventories.values())
            reserved[function] = min(closed, in_all - allocated[function])
        return allocated, reserved

    def _left(self, offer: Offer, provider: Provider | None) -> int:
        if provider is None or offer.resource_class not in provider.inventories:
            return offer.total  # It is about to be reported.
        used = {offer.resource_class: self._allocated(provider)}
        return inventories.free(provider.inventories, used).get(offer.resource_class, 0)

    def _allocated(self, provider: Provider) -> int:
        return sum(self._allocations.get(provider.uuid, {}).values())

    def _traits(self, offer: Offer, provider: Provider | None) -> set[str]:
        """Return the traits that the provider has, or those that it is going to get."""
        found = provider.traits if provider else offer.traits
        card = self._snapshot.card_of(offer.gpu)
        if card and (self._builds or offer.mdev_type):
            found |= card.traits
        return {each for each in found if each.startswith(_FLAVORS_TRAITS)}
