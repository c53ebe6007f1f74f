"""What someone who looks after one card needs of it, gathered from a status in published form."""

from collections import Counter
from collections.abc import Iterator

from node_agent.model.errors import BadInput
from node_agent.model.health import BY_CLEANING, BY_FINDING, GpuHealth, NextStep
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, nearest, one_line
from node_agent.model.use import Stage
from node_agent.policy import describe as host_facts
from node_agent.policy.doctor import audit
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.health import report

_OF_DEVICE = ("vendor", "model", "vendorId", "productId", "driver", "numaNode", "iommuGroup")
_OF_HEALTH = ("health", "healthReason", "healthMessage")
_OF_CARD = ("slot", "serial", "uuid", "linkWidth", "offeredAs", "nextStep", "nextStepMessage")
_OF_DETAILS = ("subsystemId", "driverVersion", "firmwareVersion")


def describe(snapshot: Snapshot, builds_tree: bool) -> list[Json]:
    """Return `status.gpu.cards`. A card that has vanished keeps its entry."""
    context = AuditContext(snapshot, builds_tree)
    return [
        known(
            pciAddress=str(address),
            slot=gpu.slot,
            serial=gpu.serial,
            uuid=gpu.uuid,
            linkWidth=gpu.widest_link,
            offeredAs=list(_offers(context, address)),
            nextStep=(step := _next_step(snapshot, gpu)).action,
            nextStepMessage=step.message,
        )
        for address, gpu in snapshot.health.gpus.items()
    ]


def own_status(snapshot: Snapshot, builds_tree: bool) -> Json:
    """Return this host's status, as far as `of_card` reads it."""
    more = {
        "cards": describe(snapshot, builds_tree),
        "fences": report.fences(snapshot.health),
        "findings": [audit.describe(each) for each in audit.problems(snapshot.all_findings)],
    }
    devices = host_facts.gpu_devices(snapshot.host, snapshot.health)
    return {"gpuDevices": list(devices.values()), "gpu": host_facts.details(snapshot) | more}


def find(status: Json, wanted: str, host: str) -> list[str]:
    """Return the cards with this address, VF, UUID, serial number or guest, the worst first."""
    names = list(_names(status))
    try:
        key = _plain(str(PciAddress.parse_typed(wanted)))
    except ValueError:
        key = _plain(wanted)
    if found := {card for name, card in names if _plain(name) == key}:
        health = {each["pciAddress"]: each.get("health") for each in status["gpuDevices"]}
        return sorted(
            found, key=lambda c: (health.get(c) != "Unhealthy", health.get(c) != "Degraded", c)
        )
    cards = [each["pciAddress"] for each in status["gpuDevices"]]
    remedy = f"Its GPUs are {listed(cards, 16)}." if cards else "It has no GPU at all."
    if ":" not in wanted:
        remedy = nearest(wanted, {name for name, _ in names}) or remedy
    raise BadInput("NoSuchGpu", f"{host} has no GPU by the name {one_line(wanted, 100)}", remedy)


def of_card(status: Json, address: str) -> Json:
    """Return one card's facts. Each field is there, and is None if it is unknown."""
    details = status["gpu"]

    def entry(entries: list[Json]) -> Json:
        return next((each for each in entries if each["pciAddress"] == address), {})

    device, card = entry(status["gpuDevices"]), entry(details.get("cards", []))
    guests = [
        guest | {"devices": held}
        for guest in details.get("guests", ())
        if (held := [each for each in guest["devices"] if each.get("gpu") == address])
    ]
    return {
        "pciAddress": address,
        **{name: device.get(name) for name in (*_OF_DEVICE, *_OF_HEALTH)},
        **{name: entry(details.get("devices", [])).get(name) for name in _OF_DETAILS},
        **{name: card.get(name) for name in _OF_CARD},
        "fence": entry(details.get("fences", [])) or None,
        "fencesKnown": details.get("fencesKnown", True),
        "findings": [each for each in details.get("findings", ()) if each.get("device") == address],
        "guests": guests,
        "guestsKnown": bool(details.get("guestsKnown")),
    }


def _names(status: Json) -> Iterator[tuple[str, str]]:
    """Yield (name, card) for everything by which a card can be asked for."""
    details = status["gpu"]
    for each in (*status["gpuDevices"], *details.get("cards", ()), *details.get("devices", ())):
        names = [each.get(key) for key in ("pciAddress", "serial", "uuid")]
        names += (vf["pciAddress"] for vf in each.get("vfs", ()))
        names += (mdev["uuid"] for mdev in each.get("mdevs", ()))
        yield from ((name, each["pciAddress"]) for name in names if name)
    for guest in details.get("guests", ()):
        cards = (each["gpu"] for each in guest["devices"] if "gpu" in each)
        yield from ((name, card) for card in cards for name in (guest["id"], guest["name"]))


def _plain(name: str) -> str:
    """lspci writes a serial number with dashes, and people leave out a UUID's GPU-."""
    return name.strip().lower().removeprefix("gpu-").replace("-", "")


def _offers(context: AuditContext, address: PciAddress) -> Iterator[str]:
    amounts = Counter[tuple[str, str | None]]()
    for offer in (each for each in context.offers if each.gpu == address):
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
