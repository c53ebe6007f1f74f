"""The `show` command, for a card of this host or of another."""

from msgspec import structs

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, not_empty
from node_agent.documents import to_json
from node_agent.features.show import screen
from node_agent.host import link
from node_agent.model.gpu import Health
from node_agent.model.hypervisor import LAYOUT_APPLIED
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind
from node_agent.model.virt import Tenant
from node_agent.policy import card_facts
from node_agent.policy.card_facts import CardFacts


def add_commands(commands: CommandLine) -> None:
    command = commands.add("show", "show all that is known of one GPU, and the next step", show)
    command.add_argument(
        "address",
        metavar="ADDRESS",
        type=not_empty,
        help="its PCI address, UUID or serial number, or the instance id of a guest on it",
    )
    add_host(command)


def show(call: Invocation) -> int:
    if call.arguments.host:
        return _of_remote_host(call)
    agent = call.agent()
    snapshot = agent.snapshot()
    status = card_facts.own_status(snapshot, call.settings.placement.builds_tree)
    facts = card_facts.of_card(status, call.arguments.address, call.settings.host)
    address = PciAddress.parse(facts.pci_address)
    warnings = list(snapshot.warnings)
    _add_holders(facts, snapshot, address)
    facts.link = link.describe(agent.sources.root, address)
    facts.firmware_version = facts.firmware_version or snapshot.health.gpus[address].firmware
    facts.layout = "none"
    for source in agent.sources.features:
        notes = source.describe(address)
        facts = structs.replace(facts, **notes.fields)
        warnings += notes.warnings
        if notes.graver_step and facts.health is Health.UNHEALTHY and facts.next_step != "return":
            facts.next_step = notes.graver_step.action
            facts.next_step_message = notes.graver_step.message
    output.print_warnings(warnings)
    if call.wants_table:
        screen.print_card(facts)
    else:
        call.show(facts)
    return 0


def _of_remote_host(call: Invocation) -> int:
    from node_agent.cmd import remote

    with remote.connect(call.remote_settings, call.arguments.host) as host:
        facts = card_facts.of_card(host.status, call.arguments.address, host.name)
        messages = {condition.type: condition.message for condition in host.status.conditions or ()}
        facts.layout = messages.get(LAYOUT_APPLIED, "none")
        if call.wants_table:
            screen.print_card(facts, host.age.sentence(host.name))
        else:
            call.show(to_json(facts) | host.fields())
    return 0


def _add_holders(facts: CardFacts, snapshot: Snapshot, address: PciAddress) -> None:
    """Add what only this host knows: the tenants' names, and the holders that are no guests."""
    view = snapshot.host.libvirt.view
    tenants = {guest.id: guest.tenant for guest in view.guests} if view else {}
    for guest in facts.guests:
        tenant = tenants.get(guest.id, Tenant())
        guest.server_name = tenant.server
        guest.flavor = tenant.flavor
        guest.project = tenant.project
        guest.project_id = tenant.project_id
    holders = (held.holder for held in snapshot.usage.holdings if held.card == address)
    others = (holder for holder in dict.fromkeys(holders) if holder.kind is not HolderKind.GUEST)
    facts.other_holders = [f"{holder.kind} {holder.name}".strip() for holder in others]
