"""`history --report`: what a vendor asks for when a card is returned. It names no tenant."""

from node_agent import __version__
from node_agent.agent.agent import Agent
from node_agent.cmd import output
from node_agent.documents import to_json
from node_agent.features.history.listing import Events
from node_agent.features.history.model import Kind
from node_agent.host import link
from node_agent.host.kernel_messages import without_names
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.policy import card_facts

_LABELS = {
    "model": "Model",
    "pciId": "PCI id",
    "subsystemId": "Subsystem",
    "serial": "Serial",
    "uuid": "UUID",
    "firmwareVersion": "Firmware",
    "driver": "Driver",
    "driverVersion": "Its version",
    "kernel": "Kernel",
    "host": "Host",
    "slot": "Slot",
    "pciAddress": "Address",
    "link": "Link",
    "pcieErrors": "PCIe errors",
    "health": "Health",
    "healthMessage": "Faults",
    "agentVersion": "Agent",
}
_ATTACH = (
    "Add the serial number from the card's label, which is not the PCIe one above, a `node-agent "
    "capture`, and the vendor's own log, such as that of nvidia-bug-report.sh."
)


def build(agent: Agent, wanted: str, past: Events) -> Json:
    snapshot = agent.snapshot()
    status = card_facts.own_status(snapshot, agent.settings.placement.builds_tree)
    facts = card_facts.of_card(status, wanted, agent.settings.host)
    address = PciAddress.parse(facts.pci_address)
    gpu = snapshot.host.gpu(address)
    counts = gpu.vitals.errors if gpu else {}
    errors = ", ".join(
        f"{n} {severity} at the {place}" for (place, severity), n in counts.items() if n
    )
    fields = to_json(facts) | {
        "model": f"{facts.vendor} {facts.model}",
        "pciId": f"{facts.vendor_id}:{facts.product_id}",
        "kernel": snapshot.host.hardware.kernel,
        "link": link.describe(agent.sources.root, address),
        "pcieErrors": errors or ("none since the boot" if counts else None),
        "healthMessage": facts.health_message or "none",
        "agentVersion": __version__,
    }
    card = agent.scanner.state.history.card(address)
    fields["firmwareVersion"] = facts.firmware_version or (card and card.firmware)
    events = [
        to_json(each) | {"lines": list(map(without_names, each.lines))}
        for each in past.events
        if each.kind in (Kind.CARD, Kind.FAULT, Kind.RESET)
        and card
        and (each.card == card.tag or (each.serial and each.serial == card.serial))
    ]
    return {
        "card": {name: fields[name] for name in _LABELS},
        "events": events,
        "suspects": to_json(past.suspects),
    }


def print_report(report: Json) -> None:
    output.print_fields(
        (_LABELS[name], value or "unknown") for name, value in report["card"].items()
    )
    print()
    for each in report["events"]:
        print(output.wrapped(f"{each['time']}  {each['message']}"))
        for line in each["lines"]:
            print(f"    | {line}")
    if not report["events"]:
        print("No fault or reset of this card is on record.")
    print(
        "",
        *map(output.wrapped, (*(each["message"] for each in report["suspects"]), _ATTACH)),
        sep="\n",
    )
