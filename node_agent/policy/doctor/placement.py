"""Checks that Placement's tree agrees with the machine, Nova's configuration and the guests."""

from collections import Counter
from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree
from node_agent.model.text import counted, listed, one_line
from node_agent.model.usage import HolderKind
from node_agent.policy import capacity, providers
from node_agent.policy.doctor import causes
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import MANAGED_BY_NOVA
from node_agent.policy.providers import Device

TREE_CODES = frozenset(
    {
        Code.PCI_REPORTING_TURNED_OFF,
        Code.PROVIDER_DEVICE_GONE,
        Code.PROVIDER_DUPLICATE,
        Code.PROVIDER_OVERSTOCKED,
        Code.PROVIDER_MISSING,
        Code.ALLOCATION_MISMATCH,
    }
)

_NO_ROOT = (
    "nova-compute creates it when it starts. If that has run for some minutes, read its log, and "
    "check [placement] root_provider."
)

_Children = list[tuple[Provider, Device]]
"""The child providers that have inventory, each with the device that its name stands for."""


def check(context: AuditContext, tree: ProviderTree) -> list[Finding]:
    return causes.reduce(context, _check(context, tree), context.snapshot.all_findings)


def _check(context: AuditContext, tree: ProviderTree) -> Iterator[Finding]:
    children = [
        (child, device)
        for child in tree.children
        if tree.root
        and child.inventories
        and (device := providers.device_of(tree.root.name, child.name))
    ]
    yield from _gone(context, children)
    yield from _duplicates(context, children)
    yield from _overstocked(context, children)
    yield from _missing(context, tree, [device for _, device in children])
    yield from _allocations(context, tree, children)
    reported = [c.name for c in tree.children if c.inventories and MANAGED_BY_NOVA in c.traits]
    if reported and context.config_is_whole and not context.config.report_in_placement:
        yield Finding(
            Code.PCI_REPORTING_TURNED_OFF,
            None,
            f"[pci] report_in_placement is off, but Nova has reported {_names(reported)}, so "
            "nova-compute will not start.",
            "Set report_in_placement = true again.",
        )


def _gone(context: AuditContext, children: _Children) -> Iterator[Finding]:
    by_card: dict[PciAddress, list[str]] = {}
    for child, device in children:
        if device.function not in context.host.hardware.addresses:
            card = context.card_at(device.function) or device.function
            by_card.setdefault(card, []).append(child.name)
    for card, names in by_card.items():
        yield Finding(
            Code.PROVIDER_DEVICE_GONE,
            card,
            f"Placement still has {_names(names)}, whose device is gone.",
            "Bring the device back. If it was removed for good, move its guests, delete the "
            "provider, and restart nova-compute at once.",
        )


def _duplicates(context: AuditContext, children: _Children) -> Iterator[Finding]:
    by_card: dict[PciAddress, list[tuple[str, Device]]] = {}
    for child, device in children:
        if card := context.cards.get(device.function):
            by_card.setdefault(card.address, []).append((child.name, device))
    for gpu in context.gpus:
        own = by_card.get(gpu.address, [])
        # Each VF is an mdev parent of its own. Any other provider stands for the whole card.
        per_vf = [name for name, d in own if d.is_mdev_parent and d.function != gpu.address]
        whole = [name for name, _ in own if name not in per_vf]
        if len(whole) + bool(per_vf) > 1:
            yield Finding(
                Code.PROVIDER_DUPLICATE,
                gpu.address,
                f"{gpu.address} can be booked twice, through {_names(whole + per_vf)}.",
                "Offer it in one way and by one service, then delete the other provider and "
                "restart nova-compute at once.",
            )


def _overstocked(context: AuditContext, children: _Children) -> Iterator[Finding]:
    """Report a card with more vGPUs in Placement than it can carry and than nova.conf explains."""
    for gpu in context.gpus:
        offers = context.mdev_offers(gpu)
        kinds = [k for k in gpu.mdev_types if any(each.mdev_type == k.name for each in offers)]
        if len(kinds) != 1 or kinds[0].max_instances is None:
            continue
        offered = sum(
            inventory.total - inventory.reserved
            for child, device in children
            if device.is_mdev_parent and context.cards.get(device.function) is gpu
            for inventory in child.inventories.values()
        )
        existing = gpu.count_mdevs(kinds[0].name)
        limit = existing + (capacity.at_most_available(gpu, kinds[0]) or 0)
        if offered > max(limit, sum(each.total for each in offers)):
            yield Finding(
                Code.PROVIDER_OVERSTOCKED,
                gpu.address,
                f"Placement offers {counted(offered, 'vGPU')} on {gpu.address}, which can carry "
                f"{limit} of {kinds[0].name}.",
                "Restart nova-compute if nova.conf has changed. It does not remove the providers "
                "of addresses that are no longer listed: delete those first.",
            )


def _missing(context: AuditContext, tree: ProviderTree, devices: list[Device]) -> Iterator[Finding]:
    # Under max_instances, which VFs get a provider depends on libvirt's order. So compare by card.
    present = {(context.card_at(each.function), each.is_mdev_parent) for each in devices}
    wanted = {
        (each.gpu, bool(each.mdev_type)) for each in context.offers if each.gpu in context.cards
    }
    remedy = (
        "Run `node-agent sync`." if context.builds else "Restart nova-compute, and read its log."
    )
    if tree.root is None:
        if wanted:
            message = (
                f"Placement has no root provider for {one_line(tree.name)}, so no GPU is offered."
            )
            yield Finding(
                Code.PROVIDER_MISSING, None, message, remedy if context.builds else _NO_ROOT
            )
        return
    for card, as_vgpu in sorted(wanted - present):
        way = "as vGPU" if as_vgpu else "by PCI"
        message = f"{card} is offered {way}, but has no provider under {one_line(tree.root.name)}."
        yield Finding(Code.PROVIDER_MISSING, card, message, remedy)


def _allocations(
    context: AuditContext, tree: ProviderTree, children: _Children
) -> Iterator[Finding]:
    if context.libvirt is None:
        return
    held: dict[Device, Counter[str]] = {}
    for guest, devices in context.snapshot.usage.held_by(HolderKind.GUEST).items():
        for each in devices:
            if each.card and each.function and each.function in context.cards:
                device = Device(each.function, True) if each.mdev else Device(each.card, False)
                held.setdefault(device, Counter())[guest.id] += 1
    for child, device in children:
        gpu = context.cards.get(device.function)
        booked, actual = Counter(tree.allocations.get(child.uuid, {})), held.get(device, Counter())
        differences = [
            f"{one_line(consumer, 40)} is allocated {booked[consumer]} and holds {actual[consumer]}"
            for consumer in sorted(booked.keys() | actual.keys())
            if booked[consumer] != actual[consumer]
        ]
        if gpu and differences:
            yield Finding(
                Code.ALLOCATION_MISMATCH,
                gpu.address,
                f"On {one_line(child.name)}, {listed(differences)}.",
                "A build or a migration looks like this while it lasts. If it stays, run "
                "nova-manage placement audit and heal_allocations.",
            )


def _names(names: list[str]) -> str:
    return listed(map(one_line, names))
