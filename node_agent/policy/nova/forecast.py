"""What nova-compute will do to one of its providers at its next update or start.

Placement refuses to delete an inventory that has an allocation, and nova-compute then fails each
update, or its start. So the agent's own allocation must be gone before Nova tries that.
"""

import enum
from collections.abc import Collection

from node_agent.model.gpu import Function
from node_agent.model.nova import MdevSection, NovaConfig
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree
from node_agent.model.snapshot import Snapshot
from node_agent.policy import holders
from node_agent.policy.nova.inventory import configured_parents, section_for


class Forecast(enum.Enum):
    """The fate of an mdev provider's inventory."""

    IGNORED = enum.auto()
    """Its parent is gone, so Nova leaves it alone, reservation included."""
    KEPT = enum.auto()
    RESIZED = enum.auto()
    """Its total changes, or may."""
    DELETED = enum.auto()
    """The provider goes or gets another resource class, or that cannot be ruled out."""


def of_provider(
    snapshot: Snapshot,
    provider: Provider,
    parent: PciAddress,
    with_provider: Collection[PciAddress],
) -> Forecast:
    """Return the provider's fate. `with_provider` are all the mdev parents that have one."""
    host = snapshot.host
    if parent not in host.hardware.mdev_parents:
        return Forecast.IGNORED
    gpu = next((g for g in host.gpus if any(f.address == parent for f in g.functions)), None)
    if gpu is None:
        card = snapshot.card_of(parent)
        is_unreadable = card and card.address in host.hardware.unidentified
        return Forecast.KEPT if is_unreadable else Forecast.DELETED
    function = next(each for each in gpu.functions if each.address == parent)
    if None in function.mdev_available.values():
        return Forecast.KEPT
    if (config := host.nova.config) is None or host.nova.obstacle:
        # Nova's type is that of the card's mdevs. Without any, it could be each of its types.
        kinds = {each.type for each in gpu.mdevs if each.type} or function.mdev_available.keys()
        totals = [function.count_mdevs(k) + (function.mdev_available.get(k) or 0) for k in kinds]
        return Forecast.KEPT if totals and all(totals) else Forecast.DELETED
    section = section_for(config, parent)
    if section is None or section.type not in function.mdev_available:
        return Forecast.KEPT
    total = _total(function, section)
    if not total or provider.inventories.keys() - {section.resource_class}:
        return Forecast.DELETED
    if section.max_instances and _has_too_many(snapshot, config, section, with_provider):
        return Forecast.DELETED
    is_same = [each.total for each in provider.inventories.values()] == [total]
    # Under max_instances, Nova may prefer other parents. It creates their providers first.
    is_offered = any(each.function == parent for each in snapshot.offering.offers)
    return Forecast.KEPT if is_same and is_offered else Forecast.RESIZED


def to_be_reopened(snapshot: Snapshot, tree: ProviderTree) -> list[str]:
    """Return the reserved PCI providers that get another class, and so lose their reservation."""
    classes = {o.gpu: o.resource_class for o in snapshot.offering.offers if not o.mdev_type}
    return [
        provider.uuid
        for provider, device, card in holders.gpu_providers(snapshot, tree)
        if not device.is_mdev_parent
        and card in classes
        and any(n != classes[card] and kept.reserved for n, kept in provider.inventories.items())
    ]


def _total(parent: Function, section: MdevSection) -> int:
    return parent.count_mdevs(section.type) + (parent.mdev_available[section.type] or 0)


def _has_too_many(
    snapshot: Snapshot,
    config: NovaConfig,
    section: MdevSection,
    with_provider: Collection[PciAddress],
) -> bool:
    """Whether `max_instances` makes some providers go. Which ones depends on libvirt's order."""
    parents = [
        parent
        for gpu in snapshot.host.gpus
        for parent, its_section in configured_parents(config, gpu)
        if its_section is section and parent.address in with_provider and _total(parent, section)
    ]
    return sum(_total(each, section) for each in parents) > (section.max_instances or 0)
