"""The `layout` command. It runs in its own process, since the confined service may lack rights."""

import functools
import time

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes, Failure
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_force, not_empty
from node_agent.documents import Document
from node_agent.features.layout import order_command, restarter
from node_agent.features.layout.apply import Applier, predicted_changes
from node_agent.features.layout.controller import LayoutController
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Entry, Layout, RestartStage, Shape, State
from node_agent.features.layout.nova.process import NOVA_COMPUTE
from node_agent.features.layout.policy import describing, ordering, selection
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.source import LayoutSource, takes_orders
from node_agent.features.layout.state import restart_file
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.order import Order
from node_agent.model.outcome import Change
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json

_BUSY_SECONDS = 300.0
"""How long to wait for the service, which may be applying the same layout."""
_POLL_SECONDS = 0.25
_LONGEST_PAUSE = 5.0


class CardStatus(Document):
    """One card against its layout. Both shapes have the keys of an entry in the layout file."""

    pci_address: str
    state: State
    wanted: Json | None
    actual: Json
    message: str
    order: Order | None = None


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
    add_force(applying)
    summary = "take this host's part of a plan of `reslice`, where there is no Kubernetes"
    taking = actions.add("order", summary, order, dry_run=True)
    taking.add_argument("plan", metavar="FILE", type=not_empty, help="the plan, as JSON")


def order(call: Invocation) -> int:
    return order_command.order(call, _reader(call))


def show(call: Invocation) -> int:
    agent = _reader(call)
    layout, warnings = host_layout(agent)
    plans = Applier(agent, layout).compare()
    shapes = {plan.address: _actual(plan) for plan in plans}
    output.print_warnings(warnings)
    if call.wants_table:
        rows = (
            (plan.address, plan.card.gpu.model, plan.state, plan.wanted, shapes[plan.address])
            for plan in plans
        )
        print(f"Layout: {layout.name}\n")
        output.print_table(("GPU", "MODEL", "STATE", "WANTED", "ACTUAL"), rows)
        for plan in plans:
            order = ordering.sentence(plan.card.order) if plan.card.order else ""
            if text := f"{plan.message} {order}".strip():
                print(f"\n{plan.address}:", output.indented(text), sep="\n")
    else:
        call.show(LayoutStatus(layout.name, [_status(p, shapes[p.address]) for p in plans]))
    if error := selection.why_it_picks_nothing(layout, agent.snapshot()):
        return call.report_errors([Failure.of(error)])
    return 0 if all(plan.is_in_layout for plan in plans) else 1


def apply(call: Invocation) -> int:
    result = Changes.none(call.arguments.dry_run)
    reader = _reader(call)
    is_booting = call.arguments.boot and reader.scanner.enter_boot()
    try:
        layout, result.warnings = host_layout(reader, is_booting)
    except BadInput as error:
        if not is_booting:
            raise
        result.fail(error)
        layout = _as_before(reader)
    applier = Applier(reader, layout, call.arguments.force)
    plans = applier.compare()
    if result.dry_run:
        result.changes = predicted_changes(plans)
        result.changes += _predicted_restart(reader, plans)
        plans = [plan for plan in plans if plan.purpose is None]
    elif not _is_done(reader, applier, plans):
        plans = _change(call, _writer(call, reader), layout, result)
    is_left_to_site = is_booting or result.dry_run or not _restarts_nova(reader)
    for plan in plans:
        if plan.only_awaits_nova and is_left_to_site:
            result.warnings.append(f"{plan.address} has its layout, and is fenced. {plan.message}")
        elif not plan.is_in_layout:
            cause = f"{plan.address} {plan.state.predicate}. {plan.message}"
            result.fail(Refused(f"Layout{plan.state.title()}", cause, ""))
    if not result.errors and (mistake := selection.why_it_picks_nothing(layout, reader.snapshot())):
        result.fail(mistake)
    result.warnings = list(dict.fromkeys(result.warnings))
    return call.report(result, nothing="Nothing to change.")


def host_layout(agent: Agent, is_booting: bool = False) -> tuple[Layout, list[str]]:
    """Return the host's layout, and a warning if the label that may name it cannot be read."""
    settings = agent.settings
    warnings = []
    needs_hypervisor = takes_orders(settings) or not settings.of(LayoutOptions).name
    if settings.kubernetes.enabled and needs_hypervisor and not is_booting:
        from node_agent.clients.hypervisors import connected
        from node_agent.publish.publisher import HypervisorFacts

        try:
            with connected(settings) as client:
                agent.observed.hypervisor.set(HypervisorFacts.of(client.get()))
        except AgentError as error:
            warnings.append(f"The layout's label and orders are taken as last seen. {error}")
    return agent.part(LayoutSource).read().require(), warnings


def _restarts_nova(agent: Agent) -> bool:
    restart = Inspector(agent).restart()
    return restart is not None and restart.stage is not RestartStage.NOVA_STOPPED


def _is_done(agent: Agent, applier: Applier, plans: list[CardPlan]) -> bool:
    is_restarting = restart_file(agent.settings.state_path).read().stage is not RestartStage.NONE
    is_in_layout = all(plan.is_in_layout for plan in plans)
    return is_in_layout and applier.is_settled(plans) and not is_restarting


def _predicted_restart(agent: Agent, plans: list[CardPlan]) -> list[Change]:
    path = agent.settings.nova.managed_file
    if not (path and any(plan.nova_lag or (plan.purpose and plan.is_new_shape) for plan in plans)):
        return []
    return [
        Change(restarter.SYSTEM, "write", path),
        Change(restarter.SYSTEM, "restart", NOVA_COMPUTE),
    ]


def _reader(call: Invocation) -> Agent:
    if not call.settings.of(LayoutOptions).file:
        remedy = "Set [layout] file. `node-agent generate layout` prints one to start from."
        raise BadInput("LayoutOff", "This host has no layout file", remedy)
    return call.agent()


def _writer(call: Invocation, reader: Agent) -> Agent:
    """Return an agent that may write, and that knows what the reader has found out."""
    is_booting = reader.snapshot().is_booting
    agent = call.writer(publishes=not is_booting)
    if is_booting:
        agent.scanner.enter_boot()
    if facts := reader.observed.hypervisor.value:
        agent.observed.hypervisor.set(facts)
    return agent


def _change(call: Invocation, agent: Agent, layout: Layout, result: Changes) -> list[CardPlan]:
    """Apply the layout, and again while a driver is late or another run is at work."""

    def collect(change: Change) -> None:
        if change.system in ("host", restarter.SYSTEM):
            result.changes.append(change)

    def apply_patiently(driver_wait: float = 0) -> list[CardPlan]:
        started = time.monotonic()
        while True:
            outcome = applier.apply(note, result, skip=attempted)
            attempted.update(outcome.attempted)
            waited = time.monotonic() - started
            awaits_driver = waited < driver_wait and any(p.driver_is_late for p in outcome.plans)
            awaits_other = waited < _BUSY_SECONDS and any(p.is_busy for p in outcome.plans)
            if not (awaits_driver or awaits_other):
                return outcome.plans
            time.sleep(_POLL_SECONDS)

    applier = Applier(agent, layout, call.arguments.force)
    note = functools.partial(agent.part(LayoutController).note, layout)
    attempted: set[PciAddress] = set()
    options = agent.settings.of(LayoutOptions)
    progress = call.showing_progress(agent, f"Applying the layout {layout.name}")
    with progress, agent.changes.listening(collect):
        plans = apply_patiently(options.driver_wait if call.arguments.boot else 0)
        if agent.snapshot().is_booting or not _restart_nova(agent, layout, plans):
            return plans
        agent.scanner.reread(allocations=True)
        return apply_patiently()


def _restart_nova(agent: Agent, layout: Layout, plans: list[CardPlan]) -> bool:
    """Take a restart as far as it goes, and return whether there was one to take."""
    nova = agent.part(LayoutController).restarter
    nova.forgive()
    patience = time.monotonic() + agent.settings.nova.restart_timeout
    has_begun = False
    while (pause := nova.advance(layout, plans)) is not None:
        has_begun = True
        stage = nova.read().stage
        if stage is RestartStage.NONE and pause == 0:
            break
        is_in_vain = stage in (RestartStage.BUSY, RestartStage.NOVA_STOPPED)
        if is_in_vain or (not stage.is_closed and time.monotonic() > patience):
            break
        time.sleep(min(pause, _LONGEST_PAUSE))
    return has_begun or nova.read().stage is not RestartStage.NONE


def _as_before(agent: Agent) -> Layout:
    """Return the shapes of the last boot, so that a broken file costs no guest its vGPU."""
    cards = agent.part(LayoutSource).record.read().cards
    entries = (
        Entry(card.shape, ids=((card.id, None),), addresses=(address,))
        for address, card in cards.items()
        if card.shape
    )
    return Layout("of the last boot", tuple(entries))


def _actual(plan: CardPlan) -> Shape:
    """Describe the card. Its driver is asked only where sysfs may not tell the whole story."""
    wanted = plan.wanted
    may_have_mig = bool(wanted and (wanted.mig is not None or plan.state is not State.APPLIED))
    try:
        return describing.actual(plan.card, ask_driver=may_have_mig and not plan.is_busy)
    except AgentError:
        return describing.actual(plan.card, ask_driver=False)


def _status(plan: CardPlan, actual: Shape) -> CardStatus:
    wanted = plan.wanted.as_entry() if plan.wanted else None
    return CardStatus(
        str(plan.address), plan.state, wanted, actual.as_entry(), plan.message, plan.card.order
    )
