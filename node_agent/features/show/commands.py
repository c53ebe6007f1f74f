"""The `show` command, for a card of this host or of another."""

from typing import TYPE_CHECKING

from msgspec import structs

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, add_saved_fleet, not_empty
from node_agent.documents import to_json
from node_agent.features.show import screen
from node_agent.host import link
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.gpu import Health
from node_agent.model.hypervisor import LAYOUT_APPLIED
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, one_line
from node_agent.model.usage import HolderKind
from node_agent.model.virt import Tenant
from node_agent.policy import card_facts
from node_agent.policy.card_facts import CardFacts

if TYPE_CHECKING:
    from node_agent.cmd.remote import RemoteHost


def add_commands(commands: CommandLine) -> None:
    command = commands.add("show", "show all that is known of one GPU, and the next step", show)
    command.add_argument(
        "address",
        metavar="ADDRESS",
        type=not_empty,
        help="its PCI address, UUID or serial number, or the instance id of a guest on it; "
        "all but an address are also looked for on the other hosts",
    )
    add_host(command)
    add_saved_fleet(command)


def show(call: Invocation) -> int:
    if call.arguments.host:
        with call.remote_host() as host:
            return _of_remote_host(call, host)
    if call.arguments.fleet or call.arguments.kubeconfig:
        return _anywhere(call)
    agent = call.agent()
    snapshot = agent.snapshot()
    status = card_facts.own_status(snapshot, call.settings.placement.builds_tree)
    try:
        facts = card_facts.of_card(status, call.arguments.address, call.settings.host)
    except BadInput as not_here:
        options = call.remote_settings.kubernetes
        if ":" in call.arguments.address or not (options.enabled and options.kubeconfig):
            raise
        return _anywhere(call, not_here)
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


def _anywhere(call: Invocation, not_here: BadInput | None = None) -> int:
    """Show the card on whichever host has it. `not_here` says why it is not on this one."""
    from node_agent.cmd import remote
    from node_agent.features.show import search

    wanted, objects = call.arguments.address, call.objects()
    try:
        found = search.hosts_with(wanted, objects)
    except AgentError as error:
        if not_here is None:
            raise
        output.print_warnings([f"The other hosts cannot be asked. {error}"])
        raise not_here from None
    output.print_warnings(objects.notes if objects.is_saved else ())
    if not found:
        cause = f"No host has published a GPU or a guest by the name {one_line(wanted, 100)}"
        remedy = "Check the name, and see `node-agent fleet` for hosts of which nothing is known."
        raise not_here or BadInput("NoSuchGpu", cause, remedy)
    names = [one_line(document["metadata"]["name"], 253) for document, _ in found]
    if ":" in wanted and names[1:]:
        cause = f"{listed(names, 8)} all have a GPU by the name {one_line(wanted, 100)}"
        raise BadInput("BadArguments", cause, "Add --host NAME.")
    if names[1:]:
        output.print_warnings([f"That name also fits on {listed(names[1:], 8)}. Give --host."])
    with remote.reading(*found[0]) as host:
        return _of_remote_host(call, host)


def _of_remote_host(call: Invocation, host: "RemoteHost") -> int:
    facts = card_facts.of_card(host.status, call.arguments.address, host.name)
    messages = {condition.type: condition.message for condition in host.status.conditions or ()}
    facts.layout = messages.get(LAYOUT_APPLIED, "none")
    if history := host.status.gpu.history:
        events = [event for event in history.events if event.pci_address == facts.pci_address]
        facts.history = to_json(events[-card_facts.RECENT_EVENTS :])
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
    holders = (held.holder for held in snapshot.usage.holdings if held.card == address)
    others = (holder for holder in dict.fromkeys(holders) if holder.kind is not HolderKind.GUEST)
    facts.other_holders = [f"{holder.kind} {holder.name}".strip() for holder in others]
