"""The `show` command, for a card of this host or of another."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, not_empty
from node_agent.documents import to_json
from node_agent.features.history import listing
from node_agent.features.history.listing import HistoryArguments
from node_agent.features.history.policy import suspects
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.show import screen
from node_agent.host import link
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import LAYOUT_APPLIED
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind
from node_agent.model.virt import Tenant
from node_agent.policy import card_facts

_RECENT_EVENTS = 5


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
        return _from_a_desk(call)
    agent = call.agent()
    snapshot = agent.snapshot()
    status = card_facts.own_status(snapshot, call.settings.placement.builds_tree)
    facts = _facts(status, call.arguments.address, call.settings.host)
    address, warnings = PciAddress.parse(facts["pciAddress"]), list(snapshot.warnings)
    facts |= _of_holders(snapshot, address, facts["guests"])
    facts["link"] = link.describe(agent.sources.root, address)
    facts["layout"] = _layout(agent, address)
    try:
        facts |= _history(agent, address, facts)
    except AgentError as error:
        warnings.append(f"The history cannot be read. {error}")
    output.print_warnings(warnings)
    if call.wants_table:
        screen.print_card(facts)
    else:
        call.show(facts)
    return 0


def _from_a_desk(call: Invocation) -> int:
    from node_agent.cmd import desk

    with desk.visiting(call.desk_settings, call.arguments.host) as host:
        facts = _facts(host.status, call.arguments.address, host.name) | host.fields()
        conditions = {each["type"]: each for each in host.status.get("conditions") or ()}
        facts["layout"] = conditions.get(LAYOUT_APPLIED, {}).get("message", "none")
        if call.wants_table:
            screen.print_card(facts, host.age.sentence(host.name))
        else:
            call.show(facts)
    return 0


def _facts(status: Json, wanted: str, host: str) -> Json:
    first, *others = card_facts.find(status, wanted, host)
    unknown = dict.fromkeys(("link", "layout", "history", "otherHolders"))
    return {"host": host} | card_facts.of_card(status, first) | unknown | {"otherCards": others}


def _of_holders(snapshot: Snapshot, address: PciAddress, guests: list[Json]) -> Json:
    view = snapshot.host.libvirt.view
    tenants = {each.id: each.tenant for each in view.guests} if view else {}

    def whose(tenant: Tenant) -> Json:
        names = {"serverName": tenant.server, "flavor": tenant.flavor, "project": tenant.project}
        return names | {"projectId": tenant.project_id}

    holders = (each.holder for each in snapshot.usage.holdings if each.card == address)
    others = (each for each in dict.fromkeys(holders) if each.kind is not HolderKind.GUEST)
    return {
        "guests": [guest | whose(tenants.get(guest["id"], Tenant())) for guest in guests],
        "otherHolders": [f"{each.kind} {each.name}".strip() for each in others],
    }


def _layout(agent: Agent, address: PciAddress) -> str | None:
    if not agent.settings.of(LayoutOptions).file:
        return "none"
    from node_agent.features.layout.apply import Applier
    from node_agent.features.layout.source import LayoutSource

    try:
        layout = agent.part(LayoutSource).read().require()
        found = next(
            (e for e in Applier(agent, layout).look() if e.card.gpu.address == address), None
        )
    except AgentError as error:
        return f"unknown. {error}"
    if found is None:
        return None
    return f"{layout.name}: {found.wanted or 'no entry'}, {found.state}. {found.message}".strip()


def _history(agent: Agent, address: PciAddress, facts: Json) -> Json:
    """Return the recent events, and a graver step where the card or its slot keeps failing."""
    past = listing.history.run(agent, HistoryArguments(str(address)))
    found: Json = {"history": to_json(past.events[-_RECENT_EVENTS:])}
    if facts["health"] == "Unhealthy" and facts["nextStep"] != "return":
        for each in past.suspects:
            if step := {suspects.CARD: "return", suspects.SLOT: "reseat"}.get(each.suspect):
                found |= {"nextStep": step, "nextStepMessage": each.message}
    return found
