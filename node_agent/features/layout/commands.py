"""The `layout` command. It runs in its own process, since the confined service may lack rights."""

import time
from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.documents import Document
from node_agent.features.layout.apply import Applier
from node_agent.features.layout.controller import LayoutController
from node_agent.features.layout.model import Entry, Layout, Shape, State
from node_agent.features.layout.policy import describing
from node_agent.features.layout.policy.outlook import Outlook
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.source import LayoutSource
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json

_LOCK_SECONDS = 300.0
"""The service may be applying the same layout, and then leaves nothing to do."""


class CardStatus(Document):
    """One card against its layout. Both shapes have the keys of an entry in the layout file."""

    pci_address: str
    state: State
    wanted: Json | None
    actual: Json
    message: str


class LayoutStatus(Document):
    """The result of `layout show`."""

    name: str
    cards: list[CardStatus]


def add_commands(commands: CommandLine) -> None:
    actions = commands.group("layout", "compare the GPUs with their layout, or apply it")
    actions.add("show", "compare the host with its layout", show)
    applying = actions.add("apply", "bring the GPUs to their layout", apply, dry_run=True)
    applying.add_argument(
        "--boot",
        action="store_true",
        help="wait for a late driver, and ask no server if libvirt has not started yet",
    )


def show(call: Invocation) -> int:
    layout, warnings = host_layout(agent := _reader(call))
    found = Applier(agent, layout).look()
    shapes = [_actual(each) for each in found]
    output.print_warnings(warnings)
    if call.wants_table:
        rows = (
            (each.card.gpu.address, each.card.gpu.model, each.state, each.wanted, actual)
            for each, actual in zip(found, shapes, strict=True)
        )
        print(f"Layout: {layout.name}\n")
        output.print_table(("GPU", "MODEL", "STATE", "WANTED", "ACTUAL"), rows)
        for each in (each for each in found if each.message):
            print(f"\n{each.card.gpu.address}:", output.indented(each.message), sep="\n")
    else:
        cards = [
            CardStatus(
                str(each.card.gpu.address),
                each.state,
                each.wanted.as_entry() if each.wanted else None,
                actual.as_entry(),
                each.message,
            )
            for each, actual in zip(found, shapes, strict=True)
        ]
        call.show(LayoutStatus(layout.name, cards))
    return int(bool(_not_applied(found)))


def apply(call: Invocation) -> int:
    result = Changes.none(call.arguments.dry_run)
    agent = _reader(call)
    if call.arguments.boot:
        agent.enter_boot()
    try:
        layout, result.warnings = host_layout(agent)
    except BadInput as error:
        if not agent.is_booting:
            raise
        result.fail(error)
        layout = _as_before(agent)
    applier = Applier(agent, layout)
    found = applier.look()
    if result.dry_run:
        result.changes = applier.planned(found)
        found = [each for each in found if not each.steps]
    elif _not_applied(found) or not applier.is_settled(found):
        found = _change(call, agent, layout, result)
    for each in _not_applied(found):
        cause = f"{each.card.gpu.address} is {each.state}. {each.message}"
        result.fail(Refused(f"Layout{each.state.title()}", cause, ""))
    return call.report(result, nothing="Nothing to change.")


def host_layout(agent: Agent) -> tuple[Layout, list[str]]:
    """Return the host's layout, and a warning if the label that may name it cannot be read."""
    settings, source, warnings = agent.settings, agent.part(LayoutSource), []
    if settings.kubernetes.enabled and not (settings.of(LayoutOptions).name or agent.is_booting):
        from node_agent.clients.hypervisors import connected
        from node_agent.publish.publisher import HypervisorFacts

        try:
            with connected(settings) as client:
                agent.observed.hypervisor.set(HypervisorFacts.of(client.get()))
        except AgentError as error:
            warnings.append(f"The layout's label is taken as it was last seen. {error}")
    return source.read().require(), warnings


def _reader(call: Invocation) -> Agent:
    if not call.settings.of(LayoutOptions).file:
        remedy = "Set [layout] file. `node-agent generate layout` prints one to start from."
        raise BadInput("LayoutOff", "This host has no layout file", remedy)
    return call.agent()


def _change(call: Invocation, reader: Agent, layout: Layout, result: Changes) -> list[Outlook]:
    agent = call.writer(publishes=not reader.is_booting)
    if reader.is_booting:
        agent.enter_boot()
    if facts := reader.observed.hypervisor.value:
        agent.observed.hypervisor.set(facts)
    agent.on_change.append(
        lambda each: result.changes.extend([each] if each.system == "host" else [])
    )
    controller, tried = agent.part(LayoutController), set[PciAddress]()
    wait = agent.settings.of(LayoutOptions).driver_wait if call.arguments.boot else 0
    deadline = time.monotonic() + wait
    while True:
        applier = Applier(agent, layout, skip=tried)
        with call.showing_progress(agent, f"Applying the layout {layout.name}"):
            outcome = applier.apply(lambda found: controller.note(layout, found), _LOCK_SECONDS)
        tried |= outcome.attempted
        if time.monotonic() >= deadline or not any(e.driver_is_late for e in outcome.outlooks):
            result.warnings += outcome.warnings
            return outcome.outlooks
        time.sleep(0.5)


def _as_before(agent: Agent) -> Layout:
    """Return the shapes of the last boot, so that a broken file costs no guest its vGPU."""
    cards = agent.part(LayoutSource).record.read().cards
    entries = (
        Entry(card.shape, ids=((card.id, None),), addresses=(address,))
        for address, card in cards.items()
        if card.shape
    )
    return Layout("of the last boot", tuple(entries))


def _actual(found: Outlook) -> Shape:
    """Describe the card. Its driver is asked only where sysfs may not tell the whole story."""
    wanted = found.wanted
    asks = bool(wanted and (wanted.mig is not None or found.state is not State.APPLIED))
    try:
        return describing.actual(found.card, asks)
    except AgentError:
        return describing.actual(found.card, ask_driver=False)


def _not_applied(found: Sequence[Outlook]) -> list[Outlook]:
    return [each for each in found if each.state not in (State.APPLIED, State.UNMANAGED)]
