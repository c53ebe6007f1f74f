"""Applies a layout to the host: fence, check, record, act, read back, lift."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from node_agent.agent import work
from node_agent.agent.agent import Agent
from node_agent.features.history.model import Kind
from node_agent.features.history.recorder import Recorder
from node_agent.features.layout.actions import Actions
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import FENCE_SOURCE, CardRecord, Layout, State
from node_agent.features.layout.policy import outlook, remembering
from node_agent.features.layout.policy.outlook import Outlook
from node_agent.features.layout.reshaping import Reshaping, change_of
from node_agent.features.layout.source import LayoutSource
from node_agent.model.errors import AgentError, Refused
from node_agent.model.outcome import Change
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy import usage
from node_agent.state.locks import OPERATION
from node_agent.threads import side_by_side


@dataclass(slots=True)
class Outcome:
    """Where a run has left the cards."""

    outlooks: list[Outlook]
    attempted: set[PciAddress] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


class Applier:
    """Compares the host with one layout, and on request changes it."""

    def __init__(self, agent: Agent, layout: Layout, skip: Collection[PciAddress] = ()) -> None:
        """The cards in `skip` are not attempted, as they have only just failed."""
        self._agent, self._layout, self._skip = agent, layout, skip
        self._source = agent.part(LayoutSource)
        self._inspector = Inspector(agent)

    def look(self) -> list[Outlook]:
        """Judge the cards. Placement is read only if something is to be done."""
        agent, snapshot = self._agent, self._agent.snapshot()
        found = self._outlooks(snapshot)
        unplaced = any(each.is_unplaced for each in snapshot.usage.holdings)
        pending = any(each.state not in (State.APPLIED, State.UNMANAGED) for each in found)
        must_read = unplaced or (pending and not agent.is_booting)
        if (
            must_read
            and snapshot.placement
            and snapshot.placement.tree is None
            and not agent.is_service
        ):
            found = self._outlooks(agent.reread(allocations=True))
        return found

    def is_settled(self, found: Sequence[Outlook]) -> bool:
        """Whether `apply` would neither change nor record anything."""
        reading = self._source.read()
        return not (
            self._ready(found)
            or self._fence_changes(found)
            or remembering.after_look(reading.record, found, reading.label) != reading.record
        )

    def planned(self, found: Sequence[Outlook]) -> list[Change]:
        return [change_of(each.card.gpu, step) for each in found for step in each.steps]

    def apply(
        self, on_look: Callable[[list[Outlook]], None], lock_seconds: float = OPERATION.seconds
    ) -> Outcome:
        """`on_look` gets the cards' states before each time that the status is published."""
        agent = self._agent
        with agent.store.exclusively(replace(OPERATION, seconds=lock_seconds)):
            # A program that a killed run has left behind may still be changing a card.
            with self._inspector.programs.turn(alone=True):
                self._refuse_if_leaving(agent.scan(anew=False))
            result = Outcome([self._permitted(each) for each in self.look()])
            self._remember(result.outlooks)
            failures: dict[PciAddress, str] = {}
            if self._ready(result.outlooks):
                on_look(result.outlooks)
                failures = self._change(result)
                self._remember(result.outlooks)
            on_look(result.outlooks)
            changes = self._fence_changes(result.outlooks) | failures
            if changes or not (agent.is_service or agent.is_booting):
                published = work.set_fences(agent, FENCE_SOURCE, changes)
                result.warnings += (each.message for each in published.errors)
        return result

    def _change(self, result: Outcome) -> dict[PciAddress, str]:
        """Change the cards that are still free once they are fenced. Return the failures."""
        agent, fenced = (
            self._agent,
            {each.card.gpu.address for each in self._ready(result.outlooks)},
        )
        reasons = {a: why for a, why in self._fence_changes(result.outlooks).items() if why}
        snapshot = work.take_out(agent, FENCE_SOURCE, reasons)
        found = [self._out_of_reach(each, snapshot, result) for each in self._outlooks(snapshot)]
        ready = [each for each in self._ready(found) if each.card.gpu.address in fenced]
        cards = [replace(each.card, record=_touched(each)) for each in ready]
        self._source.record.set_cards({card.gpu.address: card.record for card in cards})

        def reshape(number: int) -> str | None:
            card, aim = cards[number], ready[number].aim
            assert aim is not None
            record = Reshaping(agent, self._inspector, card, aim).run(ready[number].steps)
            self._source.record.set_cards({card.gpu.address: record})
            outcome = f"has failed. {record.failure}" if record.failure else "has succeeded."
            message = f"The change to {aim}, for the layout {self._layout.name}, {outcome}"
            agent.part(Recorder).add(card.gpu.address, Kind.LAYOUT, message)
            return record.failure

        ended = side_by_side("layout", reshape, range(len(ready)))
        result.attempted = {card.gpu.address for card in cards}
        failures = {c.gpu.address: why for c, why in zip(cards, ended, strict=True) if why}
        after = self._outlooks(agent.scan(anew=False)) if ready else found
        result.outlooks = [_final(now, found, result.attempted, failures) for now in after]
        return failures

    def _outlooks(self, snapshot: Snapshot) -> list[Outlook]:
        return self._inspector.outlooks(self._layout, snapshot, self._source.record.read())

    def _ready(self, found: Sequence[Outlook]) -> list[Outlook]:
        return [each for each in found if each.steps and each.card.gpu.address not in self._skip]

    def _fence_changes(self, found: Sequence[Outlook]) -> dict[PciAddress, str | None]:
        record, snapshot = self._source.record.read(), self._agent.snapshot()
        return remembering.fence_changes(found, self._layout.name, record, snapshot)

    def _remember(self, found: Sequence[Outlook]) -> None:
        label = self._source.read().label
        self._source.record.update(lambda record: remembering.after_look(record, found, label))

    def _permitted(self, found: Outlook) -> Outlook:
        try:
            if found.steps:
                Actions(self._agent, self._inspector.programs, found.card.gpu).check(found.steps)
        except AgentError as error:
            return outlook.refused(found, error)
        return found

    def _out_of_reach(self, found: Outlook, snapshot: Snapshot, result: Outcome) -> Outlook:
        """Hold a card back while its fence does not. A person's command may go without one."""
        agent, address = self._agent, found.card.gpu.address
        found = self._permitted(found)
        if not (found.steps and found.can_be_raced):
            return found
        if not (obstacle := usage.why_not_out_of_reach(snapshot, address)):
            return found
        if agent.is_service or not obstacle.yields_to_command:
            return outlook.held_back(found, obstacle)
        result.warnings.append(obstacle.cause)
        return found

    def _refuse_if_leaving(self, snapshot: Snapshot) -> None:
        if snapshot.lifecycle.decommission:
            remedy = "Run `node-agent onboard` to use it again."
            raise Refused("Decommissioned", "The host is decommissioned", remedy)
        if self._agent.store.read().withdrawn:
            remedy = "Run `node-agent sync` first."
            raise Refused("Withdrawn", "The agent has withdrawn from this host", remedy)


def _touched(found: Outlook) -> CardRecord:
    card = found.card
    before = card.record.vfs_before if card.record.touched else len(card.gpu.vfs)
    try:
        record = remembering.with_types(card, ask_driver=not card.gpu.mdev_types)
    except AgentError:
        record = remembering.with_types(card)
    return replace(record, touched=True, vfs_before=before)


def _final(
    now: Outlook,
    before: Sequence[Outlook],
    attempted: Collection[PciAddress],
    failures: dict[PciAddress, str],
) -> Outlook:
    address = now.card.gpu.address
    if address in failures:
        return replace(now, state=State.FAILED, message=failures[address], needs_fence=True)
    held_back = (each for each in before if each.card.gpu.address == address and not each.steps)
    return next(held_back, now) if now.steps and address not in attempted else now
