"""Builds `status.gpu.mobility`, which this host publishes for its own drain and for others'."""

from collections.abc import Iterator, Sequence

from node_agent.features.fleet.model import MDEV, VENDOR_VGPU, VF, WHOLE
from node_agent.features.fleet.policy.stock import Stock
from node_agent.model.gpu import Function, Gpu, Health, MdevType
from node_agent.model.health import GpuHealth
from node_agent.model.nova import TYPE_PCI, TYPE_PF
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import Offer
from node_agent.model.usage import HolderKind, Holding, Topic
from node_agent.model.virt import Guest
from node_agent.policy import usage
from node_agent.policy.capacity import available_instances
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova import matching
from node_agent.policy.traits import is_partition_class
from node_agent.policy.usage import Asker

# Holders are ignored, since the slots count them. Allocations may be unknown: Placement itself
# refuses what is allocated, so its outage need not rewrite every host's status.
_ASKER = Asker(does_without=frozenset({Topic.ALLOCATIONS}), ignores=lambda _: True)
_MOST_ALIASES = 200


def describe(context: AuditContext, nova_version: str | None) -> Json:
    """Return the cards and the guests. While the guests are unknown, the cards have no slots."""
    snapshot, view = context.snapshot, context.libvirt
    held = {guest.id: each for guest, each in snapshot.usage.held_by(HolderKind.GUEST).items()}
    stock = Stock(context)
    return known(
        novaVersion=nova_version or None,
        decommissioned=bool(snapshot.lifecycle.decommission) or None,
        disabled=stock.is_disabled or None,
        otherTraits=sorted(stock.other_root_traits) or None,
        aliases=_aliases(context) or None,
        cards=[_card(context, stock, verdict) for verdict in snapshot.health.gpus.values()],
        guests=[_guest(context, g, held.get(g.id, [])) for g in view.guests] if view else None,
    )


def _aliases(context: AuditContext) -> list[Json]:
    config = context.config
    # The option belongs on the controllers. A host that reports to Placement implies it.
    in_placement = config.pci_in_placement
    in_placement = config.report_in_placement if in_placement is None else in_placement
    return [
        known(
            name=each.name,
            vendor=each.vendor,
            product=each.product,
            deviceType=each.device_type,
            resourceClass=each.resource_class,
            traits=sorted(each.traits) or None,
            numaPolicy=each.numa_policy,
            inPlacement=in_placement or None,
        )
        for each in config.aliases[:_MOST_ALIASES]
    ]


def _card(context: AuditContext, stock: Stock, verdict: GpuHealth) -> Json:
    found, address = context.snapshot.usage, verdict.address
    card, gpu = found.cards[address], context.cards.get(address)
    taken = [each for each in found.holdings if each.card == address]
    unsure = usage.why_not_give_out(found, usage.Unit((address,)), _ASKER) and not card.fences
    is_unfit = verdict.is_fenced or (card.unhealthy and card.answers and not card.fences)
    described = known(
        gpu=str(address),
        id=str(verdict.id),
        model=f"{verdict.vendor} {verdict.model}",
        numaNode=verdict.numa_node,
        driverVersion=context.host.nameplate(address).driver_version,
        firmwareVersion=context.host.nameplate(address).firmware,
        fenced=verdict.fence_holds or None,
        fencedBy=list(verdict.fence.sources) if verdict.fence and verdict.is_fenced else None,
        held=bool(taken) or None,
        unhealthy=(is_unfit and not verdict.fence_holds) or None,
        unknown=bool(unsure and (context.libvirt or card.plugin)) or None,
        inPlugin=bool(card.plugin and not card.fences) or None,
    )
    offered = context.libvirt and not (unsure or usage.LEAVING in card.fences)
    if not (gpu and offered):
        return described
    return described | _slots_and_layouts(context, stock, gpu, taken)


def _slots_and_layouts(
    context: AuditContext, stock: Stock, gpu: Gpu, taken: Sequence[Holding]
) -> Json:
    whole_is_held = any(each.whole for each in taken)
    slots = list(_pci_slots(context, stock, gpu, taken, whole_is_held))
    creatable: dict[MdevType, int] = {}
    held_mdevs = {each.mdev for each in taken}
    for kind in gpu.mdev_types:
        offers = [each for each in context.mdev_offers(gpu) if each.mdev_type == kind.name]
        if offers and not whole_is_held:
            used = sum(each.mdev_type == kind.name for each in taken)
            idle, creatable[kind] = _free_mdevs(gpu, kind, offers, held_mdevs, used)
            described = known(form=MDEV, type=kind.name, label=kind.description, used=used)
            described |= stock.describe(offers, idle + creatable[kind])
            slots.append(described | known(idle=min(idle, described["free"]) or None))
    return known(slots=slots or None, layouts=_layouts(gpu, creatable))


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


def _layouts(gpu: Gpu, creatable: dict[MdevType, int]) -> list[Json] | None:
    """Return the competing layouts. Without MIG, a card carries types of only one size."""
    competing = [kind for kind, count in creatable.items() if count]
    if len(competing) < 2 or all(k.mig_profile for k in competing):
        return None
    by_size: dict[object, list[MdevType]] = {}
    for kind in competing:
        by_size.setdefault(kind.framebuffer_mib or kind.name, []).append(kind)
    return [
        {
            "types": [kind.name for kind in kinds],
            "room": min(available_instances(gpu, kind) or 0 for kind in kinds),
        }
        for kinds in by_size.values()
    ]


def _pci_slots(
    context: AuditContext, stock: Stock, gpu: Gpu, taken: Sequence[Holding], whole_is_held: bool
) -> Iterator[Json]:
    by_kind: dict[tuple[str, str | None], list[Function]] = {}
    for function in context.passed_through(gpu):
        if not (function.vendor_vfio and not function.vendor_vfio.current):
            by_kind.setdefault(_pci_kind(context, gpu, function), []).append(function)
    held = {each.function for each in taken}
    for (form, kind), functions in by_kind.items():
        if form == WHOLE:
            used = int(bool(taken))
        else:
            used = sum(whole_is_held or each.address in held for each in functions)
            # An allocation does not say which of the card's VFs it will get.
            used = min(len(functions), used + sum(each.function is None for each in taken))
        matches = (context.matches.get(each.address) for each in functions)
        tagged = all(each and each.spec.live_migratable for each in matches)
        first, found = functions[0], context.matches.get(functions[0].address)
        labels = {str(each.number): each.description for each in gpu.vgpu_types}
        offers = [each for each in context.offers if each.gpu == gpu.address and not each.mdev_type]
        yield known(
            form=form,
            type=kind,
            label=labels.get(kind or "") if form == VENDOR_VGPU else None,
            used=used,
            liveMigratable=tagged or None,
            deviceType=found.device_type if found else TYPE_PF if gpu.total_vfs else TYPE_PCI,
            product=first.product_id if first.product_id != gpu.id.product else None,
        ) | stock.describe(offers, len(functions) - used)


def _pci_kind(context: AuditContext, gpu: Gpu, function: Function) -> tuple[str, str | None]:
    if function is gpu.physical:
        # A fixed NVSwitch partition's guest can go only to the same partition.
        found = context.matches.get(function.address)
        fixed = found and is_partition_class(found.resource_class)
        return WHOLE, found.resource_class if found and fixed else None
    if function.vendor_vfio and function.vendor_vfio.current:
        return VENDOR_VGPU, str(function.vendor_vfio.current)
    return VF, None


def _guest(context: AuditContext, guest: Guest, held: Sequence[Holding]) -> Json:
    needs = [need for each in held if (need := _need(context, each))]
    on_cards = {each.function for each in held if each.card}
    others = [str(each) for each in sorted(guest.pci_devices - guest.ports - on_cards)]
    others += (f"the mdev {each.mdev}" for each in held if each.function and not each.card)
    unknown = [each.mdev for each in held if each.mdev and not (each.function and each.mdev_type)]
    return known(
        id=guest.id,
        name=guest.name,
        running=guest.running,
        vcpus=guest.vcpus,
        memoryMiB=guest.memory_mib,
        needs=needs or None,
        otherDevices=others or None,
        unknownDevices=unknown or None,
    )


def _need(context: AuditContext, held: Holding) -> Json | None:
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
        form, kind = _pci_kind(context, gpu, function)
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
    return known(form=form, card=str(verdict.id), type=kind, model=model, obstacle=obstacle)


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
