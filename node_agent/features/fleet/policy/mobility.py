"""Builds `status.gpu.mobility`, which this host publishes for its own drain and for others'."""

import copy
from collections.abc import Mapping, Sequence

from node_agent.features.fleet.model import MDEV, VENDOR_VGPU, VF, WHOLE
from node_agent.features.fleet.policy import other_devices
from node_agent.features.fleet.policy.stock import Stock
from node_agent.features.fleet.status_documents import (
    AliasStatus,
    CardMobility,
    GuestMobility,
    LayoutStatus,
    Mobility,
    NeedStatus,
    SlotsStatus,
)
from node_agent.model.gpu import Function, Gpu, Health, MdevType
from node_agent.model.health import GpuHealth
from node_agent.model.nova import TYPE_PCI, TYPE_PF
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Offer
from node_agent.model.usage import LEAVING, HolderKind, Holding, Unit
from node_agent.model.virt import Guest
from node_agent.policy import memo, usage
from node_agent.policy.capacity import available_instances
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova import matching
from node_agent.policy.nova.matching import Match
from node_agent.policy.traits import is_partition_class
from node_agent.policy.usage import Handout

_MOST_ALIASES = 200


def describe(
    context: AuditContext, nova_version: str | None, skips_version_check: bool = False
) -> Mobility:
    """Return the cards and the guests. While the guests are unknown, the cards have no slots."""
    snapshot = context.snapshot
    stock = Stock(context)
    guests = None
    if view := context.libvirt:
        by_holder = snapshot.usage.held_by(HolderKind.GUEST)
        held = {holder.id: holdings for holder, holdings in by_holder.items()}
        guests = [_guest(context, guest, held.get(guest.id, [])) for guest in view.guests]
    return Mobility(
        nova_version=nova_version or None,
        decommissioned=bool(snapshot.lifecycle.decommission),
        disabled=stock.is_disabled,
        other_traits=sorted(stock.other_root_traits),
        aliases=_aliases(context),
        room=stock.room(),
        cards=[_card(context, stock, verdict) for verdict in snapshot.health.gpus.values()],
        other_devices=other_devices.describe(context, stock),
        permits_post_copy=bool(context.config.post_copy),
        leaves_for_older_hypervisor=skips_version_check,
        guests=guests,
    )


def _aliases(context: AuditContext) -> list[AliasStatus]:
    config = context.config
    # The option belongs on the controllers. A host that reports to Placement implies it.
    in_placement = config.pci_in_placement
    if in_placement is None:
        in_placement = config.report_in_placement
    return [
        AliasStatus(
            name=alias.name,
            vendor=alias.vendor,
            product=alias.product,
            device_type=alias.device_type,
            resource_class=alias.resource_class,
            traits=sorted(alias.traits),
            numa_policy=alias.numa_policy,
            in_placement=bool(in_placement),
            live_migratable=alias.live_migratable,
        )
        for alias in (*config.aliases, *config.refused_aliases)[:_MOST_ALIASES]
    ]


def _card(context: AuditContext, stock: Stock, verdict: GpuHealth) -> CardMobility:
    address = verdict.address
    found = context.snapshot.usage
    card = found.cards[address]
    taken = tuple(held for held in found.holdings if held.card == address)
    unsure = usage.why_not_give_out(found, Unit((address,)), Handout.COUNT) and not card.fences
    is_unfit = verdict.is_fenced or (card.unhealthy and card.answers and not card.fences)
    described = CardMobility(
        gpu=str(address),
        id=str(verdict.id),
        model=f"{verdict.vendor} {verdict.model}",
        numa_node=verdict.numa_node,
        driver_version=context.host.nameplate(address).driver_version,
        firmware_version=context.host.nameplate(address).firmware,
        fenced=verdict.fence_holds,
        fenced_by=list(verdict.fence.sources) if verdict.fence and verdict.is_fenced else [],
        held=bool(taken),
        unhealthy=is_unfit and not verdict.fence_holds,
        unknown=bool(unsure and (context.libvirt or card.plugin)),
        in_plugin=bool(card.plugin and not card.fences),
    )
    gpu = context.cards.get(address)
    if gpu and context.libvirt and not (unsure or LEAVING in card.fences):
        described.slots, described.layouts = _slots_and_layouts(context, stock, gpu, taken)
    return described


def _slots_and_layouts(
    context: AuditContext, stock: Stock, gpu: Gpu, taken: Sequence[Holding]
) -> tuple[list[SlotsStatus], list[LayoutStatus]]:
    whole_is_held = any(held.whole for held in taken)
    verdict = context.snapshot.health.gpus[gpu.address]
    functions = context.passed_through(gpu)
    pci_offers = [offer for offer in context.offers_of(gpu.address) if not offer.mdev_type]
    slots = [
        stock.limit(copy.copy(of_kind), pci_offers)
        for of_kind in _pci_slots(gpu, functions, context.matches, taken, verdict.type_names)
    ]
    creatable: dict[MdevType, int] = {}
    held_mdevs = {held.mdev for held in taken}
    for kind in gpu.mdev_types:
        offers = [offer for offer in context.mdev_offers(gpu) if offer.mdev_type == kind.name]
        if offers and not whole_is_held:
            used = sum(held.mdev_type == kind.name for held in taken)
            idle, creatable[kind] = _free_mdevs(gpu, kind, offers, held_mdevs, used)
            free = idle + creatable[kind]
            of_type = SlotsStatus(
                form=MDEV, type=kind.name, label=kind.description, used=used, free=free, idle=idle
            )
            slots.append(stock.limit(of_type, offers))
    return slots, _layouts(gpu, creatable)


def _free_mdevs(
    gpu: Gpu, kind: MdevType, offers: Sequence[Offer], held: set[str | None], used: int
) -> tuple[int, int]:
    """Return the card's idle mdevs of a type, and how many more it can create for Placement."""
    parents = {offer.function for offer in offers}
    existing = [mdev for mdev in gpu.mdevs if mdev.type == kind.name and mdev.parent in parents]
    idle = sum(mdev.uuid not in held for mdev in existing)
    # A shut-off guest's mdev may be defined but not running, and still needs its capacity.
    promised = max(0, used - sum(m.uuid in held for m in gpu.mdevs if m.type == kind.name))
    unmade = sum(offer.total for offer in offers) - len(existing)
    return idle, max(0, min(unmade, available_instances(gpu, kind) or 0) - promised)


def _layouts(gpu: Gpu, creatable: dict[MdevType, int]) -> list[LayoutStatus]:
    """Return the competing layouts. Without MIG, a card carries types of only one size."""
    competing = [kind for kind, count in creatable.items() if count]
    if len(competing) < 2 or all(k.mig_profile for k in competing):
        return []
    by_size: dict[object, list[MdevType]] = {}
    for kind in competing:
        by_size.setdefault(kind.framebuffer_mib or kind.name, []).append(kind)
    return [
        LayoutStatus(
            types=[kind.name for kind in kinds],
            room=min(available_instances(gpu, kind) or 0 for kind in kinds),
        )
        for kinds in by_size.values()
    ]


@memo.per_card
def _pci_slots(
    gpu: Gpu,
    passed_through: Sequence[Function],
    all_matches: Mapping[PciAddress, Match],
    taken: Sequence[Holding],
    labels: Mapping[str, str],
) -> Sequence[SlotsStatus]:
    """Return the card's slots as a PCI device, before Placement has limited them."""
    whole_is_held = any(held.whole for held in taken)
    by_kind: dict[tuple[str, str | None], list[Function]] = {}
    for function in passed_through:
        if not (function.vendor_vfio and not function.vendor_vfio.current):
            by_kind.setdefault(_pci_kind(all_matches, gpu, function), []).append(function)
    held = {each.function for each in taken}
    result = []
    for (form, kind), functions in by_kind.items():
        if form == WHOLE:
            used = int(bool(taken))
        else:
            used = sum(whole_is_held or each.address in held for each in functions)
            # An allocation does not say which of the card's VFs it will get.
            used = min(len(functions), used + sum(each.function is None for each in taken))
        matches = [all_matches.get(each.address) for each in functions]
        tagged = all(each and each.spec.live_migratable for each in matches)
        first = functions[0]
        device_type = TYPE_PF if gpu.total_vfs else TYPE_PCI
        if match := all_matches.get(first.address):
            device_type = match.device_type
        slots = SlotsStatus(
            form=form,
            type=kind,
            label=labels.get(kind or "") if form == VENDOR_VGPU else None,
            used=used,
            free=len(functions) - used,
            live_migratable=tagged,
            tagged_not_live=all(each and each.spec.live_migratable is False for each in matches),
            one_time_use=any(each and each.spec.one_time_use for each in matches),
            device_type=device_type,
            product=first.product_id if first.product_id != gpu.id.product else None,
        )
        result.append(slots)
    return result


def _pci_kind(
    matches: Mapping[PciAddress, Match], gpu: Gpu, function: Function
) -> tuple[str, str | None]:
    if function is gpu.physical:
        # A fixed NVSwitch partition's guest can go only to the same partition.
        found = matches.get(function.address)
        fixed = found and is_partition_class(found.resource_class)
        return WHOLE, found.resource_class if found and fixed else None
    if function.vendor_vfio and function.vendor_vfio.current:
        return VENDOR_VGPU, str(function.vendor_vfio.current)
    return VF, None


def _guest(context: AuditContext, guest: Guest, held: Sequence[Holding]) -> GuestMobility:
    needs = [need for each in held if (need := _need(context, each))]
    on_cards = {each.function for each in held if each.card}
    others = [str(each) for each in sorted(guest.pci_devices - guest.ports - on_cards)]
    others += (f"the mdev {each.mdev}" for each in held if each.function and not each.card)
    unknown = [each.mdev for each in held if each.mdev and not (each.function and each.mdev_type)]
    return GuestMobility(
        id=guest.id,
        name=guest.name,
        running=guest.running,
        vcpus=guest.vcpus,
        memory_mib=guest.memory_mib,
        needs=needs,
        other_devices=others,
        unknown_devices=[*filter(None, unknown)],
        cards=sorted({str(each.card) for each in held if each.card}),
        project_id=guest.tenant.project_id if needs else None,
    )


def _need(context: AuditContext, held: Holding) -> NeedStatus | None:
    """Describe a held device. Return None for a card's other functions, such as audio."""
    verdict = context.snapshot.health.gpus.get(held.card) if held.card else None
    if verdict is None or held.function is None or (held.mdev and not held.mdev_type):
        return None
    gpu = context.cards.get(verdict.address)
    function = next((f for f in gpu.functions if f.address == held.function), None) if gpu else None
    obstacle = None if function else f"its device {held.function} is gone"
    if held.mdev:
        form, kind = MDEV, held.mdev_type
    elif gpu and function:
        form, kind = _pci_kind(context.matches, gpu, function)
        obstacle = _pci_obstacle(context, function)
    elif context.snapshot.card_of(held.function) or (
        gpu and _is_switched_off(context, held.function)
    ):
        form, kind = WHOLE if held.function == verdict.address else VF, None
    else:
        return None
    if verdict.present and verdict.health is Health.UNHEALTHY:
        obstacle = f"its GPU {verdict.address} is Unhealthy, so its state may be unreadable"
    model = f"{verdict.vendor} {verdict.model}"
    return NeedStatus(form=form, card=str(verdict.id), type=kind, model=model, obstacle=obstacle)


def _is_switched_off(context: AuditContext, function: PciAddress) -> bool:
    return function not in context.host.hardware.addresses and bool(context.card_at(function))


def _pci_obstacle(context: AuditContext, function: Function) -> str | None:
    driver = (function.driver or "no driver").replace("_", "-")
    variant = is_passthrough_driver(driver) and driver not in ("vfio-pci", "pci-stub")
    if not (variant or function.vendor_vfio):
        return f"{function.address} is passed through on {driver}, which is no VFIO variant driver"
    found = context.matches.get(function.address)
    if not (found and found.spec.live_migratable):
        return f"no device_spec marks {function.address} as live_migratable"
    aliases = context.config.aliases
    if not any(each.live_migratable and matching.alias_names(each, found) for each in aliases):
        return f"no alias for {function.address} has live_migratable"
    return None
