"""What someone who looks after one card needs of it, gathered from a status in published form."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from node_agent.documents import Document
from node_agent.model.errors import BadInput
from node_agent.model.gpu import Health
from node_agent.model.health import BY_CLEANING, BY_FINDING, GpuHealth, NextStep
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, nearest, one_line
from node_agent.model.use import Stage
from node_agent.policy import describe as host_facts
from node_agent.policy.doctor import audit
from node_agent.policy.doctor.context import AuditContext
from node_agent.status import (
    CardStatus,
    DeviceDetails,
    FenceStatus,
    GpuDevice,
    GuestDevice,
    HostStatus,
    PublishedFinding,
)

_Entry = TypeVar("_Entry", CardStatus, DeviceDetails, FenceStatus)

RECENT_EVENTS = 5
_WORST_FIRST = {Health.UNHEALTHY: 0, Health.DEGRADED: 1}


class GuestFacts(Document):
    """A guest on a card. Only its own host knows its tenant's names."""

    id: str
    name: str
    running: bool
    devices: list[GuestDevice]
    server_name: str | None = None
    flavor: str | None = None
    project: str | None = None
    project_id: str | None = None


class CardFacts(Document, kw_only=True):
    """All that is known of one card. Each field is there, and is null if it is unknown."""

    host: str
    pci_address: str
    vendor: str
    model: str
    vendor_id: str
    product_id: str
    driver: str | None
    numa_node: int | None
    iommu_group: int | None
    health: Health
    health_reason: str | None
    health_message: str | None
    subsystem_id: str | None
    driver_version: str | None
    firmware_version: str | None
    slot: str | None
    serial: str | None
    uuid: str | None
    link_width: int | None
    offered_as: list[str] | None
    next_step: str | None
    next_step_message: str | None
    fence: FenceStatus | None
    fences_known: bool
    findings: list[PublishedFinding]
    guests: list[GuestFacts]
    guests_known: bool
    link: str | None = None
    layout: str | None = None
    history: list[Json] | None = None
    other_holders: list[str] | None = None
    other_cards: list[str]
    """The other cards that the name fits by which it was asked for."""


def describe(snapshot: Snapshot, builds_tree: bool) -> list[CardStatus]:
    """Return `status.gpu.cards`."""
    context = AuditContext(snapshot, builds_tree)
    cards = []
    for address, gpu in snapshot.health.gpus.items():
        step = _next_step(snapshot, gpu)
        card = CardStatus(
            pci_address=str(address),
            slot=gpu.slot,
            serial=gpu.serial,
            uuid=gpu.uuid,
            link_width=gpu.widest_link,
            offered_as=list(_offers(context, address)),
            next_step=step.action,
            next_step_message=step.message,
        )
        cards.append(card)
    return cards


def own_status(snapshot: Snapshot, builds_tree: bool) -> HostStatus:
    """Return this host's status, as far as `of_card` reads it."""
    details = host_facts.details(snapshot)
    details.cards = describe(snapshot, builds_tree)
    details.findings = [*map(audit.describe, audit.problems(snapshot.all_findings))]
    devices = host_facts.gpu_devices(snapshot.host, snapshot.health)
    return HostStatus(list(devices.values()), details)


def of_card(status: HostStatus, wanted: str, host: str) -> CardFacts:
    """Return the facts of the worst card with this address, VF, UUID, serial number or guest."""
    device, *others = _find(status, wanted, host)
    address = device.pci_address
    gpu = status.gpu
    card = _entry(gpu.cards, address) or CardStatus(address)
    details = _entry(gpu.devices, address) or DeviceDetails(address)
    guests = []
    for guest in gpu.guests or ():
        if held := [part for part in guest.devices if part.gpu == address]:
            facts = GuestFacts(guest.id, guest.name, guest.running, held)
            facts.project_id = guest.project_id
            guests.append(facts)
    return CardFacts(
        host=host,
        pci_address=address,
        vendor=device.vendor,
        model=device.model,
        vendor_id=device.vendor_id,
        product_id=device.product_id,
        driver=device.driver,
        numa_node=device.numa_node,
        iommu_group=device.iommu_group,
        health=device.health,
        health_reason=device.health_reason,
        health_message=device.health_message,
        subsystem_id=details.subsystem_id,
        driver_version=details.driver_version,
        firmware_version=details.firmware_version,
        slot=card.slot,
        serial=card.serial,
        uuid=card.uuid,
        link_width=card.link_width,
        offered_as=card.offered_as,
        next_step=card.next_step,
        next_step_message=card.next_step_message,
        fence=_entry(gpu.fences, address),
        fences_known=gpu.fences_known is not False,
        findings=[finding for finding in gpu.findings or () if finding.device == address],
        guests=guests,
        guests_known=bool(gpu.guests_known),
        other_cards=[other.pci_address for other in others],
    )


def addresses_named(status: HostStatus, wanted: str) -> set[str]:
    """Return the cards that have this address, VF, UUID, serial number or guest."""
    try:
        key = _plain(str(PciAddress.parse_typed(wanted)))
    except ValueError:
        key = _plain(wanted)
    return {card for name, card in _names(status) if name and _plain(name) == key}


def _entry(entries: list[_Entry] | None, address: str) -> _Entry | None:
    return next((entry for entry in entries or () if entry.pci_address == address), None)


def _find(status: HostStatus, wanted: str, host: str) -> list[GpuDevice]:
    """Return the cards that go by this name, the worst first, or raise."""
    addresses = addresses_named(status, wanted)
    if found := [device for device in status.gpu_devices if device.pci_address in addresses]:
        return sorted(found, key=lambda device: _WORST_FIRST.get(device.health, len(_WORST_FIRST)))
    cards = [device.pci_address for device in status.gpu_devices]
    remedy = f"Its GPUs are {listed(cards, 16)}." if cards else "It has no GPU at all."
    if ":" not in wanted:
        remedy = nearest(wanted, {name for name, _ in _names(status) if name}) or remedy
    raise BadInput("NoSuchGpu", f"{host} has no GPU by the name {one_line(wanted, 100)}", remedy)


def _names(status: HostStatus) -> Iterator[tuple[str | None, str]]:
    """Yield (name, card) for everything by which a card can be asked for."""
    for device in status.gpu_devices:
        yield device.pci_address, device.pci_address
    for card in status.gpu.cards or ():
        yield card.serial, card.pci_address
        yield card.uuid, card.pci_address
    for details in status.gpu.devices or ():
        yield from ((vf.pci_address, details.pci_address) for vf in details.vfs)
        yield from ((mdev.uuid, details.pci_address) for mdev in details.mdevs)
    for guest in status.gpu.guests or ():
        for address in filter(None, (part.gpu for part in guest.devices)):
            yield guest.id, address
            yield guest.name, address


def _plain(name: str) -> str:
    """lspci writes a serial number with dashes, and people leave out a UUID's GPU-."""
    return name.strip().lower().removeprefix("gpu-").replace("-", "")


def _offers(context: AuditContext, address: PciAddress) -> Iterator[str]:
    amounts = Counter[tuple[str, str | None]]()
    for offer in context.offers_of(address):
        amounts[offer.resource_class, offer.mdev_type] += offer.total
    for (resource_class, kind), total in amounts.items():
        yield f"{total}x {resource_class}" + (f" of type {kind}" if kind else "")
    gpu = context.cards.get(address)
    if gpu and not amounts and (functions := context.passed_through(gpu)):
        yield f"{len(functions)}x PCI passthrough, outside Placement"
    if plugin := context.snapshot.usage.cards[address].plugin:
        yield f"through {plugin.name}"


def _next_step(snapshot: Snapshot, gpu: GpuHealth) -> NextStep:
    """A fault comes first. Without one, the step is whatever ends the card's fence."""
    fence, use = gpu.fence, snapshot.uses.get(gpu.address)
    if gpu.next_step and (gpu.next_step.action != "wait" or not fence):
        return gpu.next_step
    if fence is None:
        return NextStep("none", "It has no fault and no fence.")
    if BY_CLEANING in fence.sources and use and use.stage is Stage.FAILED:
        return NextStep("reset", f"Its cleaning has failed. Run `node-agent clean {gpu.address}`.")
    if BY_FINDING in fence.sources:
        return NextStep(
            "wait", "Its fence ends with its finding. `node-agent doctor` has the remedy."
        )
    return NextStep("wait", f"Its fence lasts until {fence.until}.")
