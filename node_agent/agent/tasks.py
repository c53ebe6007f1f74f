"""The one way to change a card: ask, lock, fence, ask again, and at the end lift the fence."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from node_agent.agent.builder import HistoryChange
from node_agent.agent.changes import Changes, Failure, Reconciled
from node_agent.agent.runner import Clock
from node_agent.agent.scan_requests import Scope
from node_agent.agent.scanner import Scanner
from node_agent.agent.sources import Sources
from node_agent.agent.surroundings import SurroundingsReader
from node_agent.agent.task import Task
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.history import Card, CardChange, History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Impact, Purpose, TaskEvent, TaskStage
from node_agent.model.text import listed
from node_agent.model.usage import Obstacle
from node_agent.policy import obstacles, reuse, tasks, usage
from node_agent.state import locks
from node_agent.state.record import State

_LOCK_SECONDS = 1.0
"""A card's lock is waited for only as long as someone could hold it in passing."""

Purposes = Mapping[PciAddress, Purpose]


@dataclass
class Batch:
    """Cards that were asked for together. They share the passes that set and lift their fences."""

    tasks: dict[PciAddress, Task] = field(default_factory=dict)
    refused: dict[PciAddress, list[Obstacle]] = field(default_factory=dict)

    def require_all(self) -> None:
        if self.refused:
            found = (obstacle for of_card in self.refused.values() for obstacle in of_card)
            raise obstacles.refusal(list(dict.fromkeys(found)))


class Tasks:
    """Hands out cards for a purpose, and keeps the record of the work on them."""

    def __init__(
        self,
        scanner: Scanner,
        sources: Sources,
        surroundings: SurroundingsReader,
        publish: Callable[[HistoryChange, Scope], Reconciled],
        clock: Clock,
        dry_run: bool,
    ) -> None:
        """`publish` saves a change to some cards, and brings the servers in sync with it."""
        self.surroundings = surroundings
        self._scanner = scanner
        self._sources = sources
        self._publish = publish
        self._clock = clock
        self._dry_run = dry_run

    def snapshot(self) -> Snapshot:
        """Return the current snapshot. A command that has not read the allocations does so now."""
        snapshot = self._scanner.snapshot()
        is_unread = snapshot.placement_error is NOT_READ_YET
        if is_unread and not (self._scanner.is_service or snapshot.is_booting):
            return self._scanner.reread(allocations=True)
        return snapshot

    def obstacles(
        self,
        snapshot: Snapshot,
        purposes: Purposes,
        force: bool = False,
        own: Collection[PciAddress] = (),
    ) -> dict[PciAddress, list[Obstacle]]:
        """Return the obstacles of each card that may not be changed. This changes nothing.

        `own` are the cards that the caller has acquired already.
        """
        if not purposes:
            return {}
        around = self.surroundings.read(snapshot, purposes, force, own)
        found = {c: usage.why_not_change(snapshot, c, why, around) for c, why in purposes.items()}
        return {card: in_the_way for card, in_the_way in found.items() if in_the_way}

    def require(self, card: PciAddress, purpose: Purpose, force: bool = False) -> None:
        """Raise what `acquire` would raise before it fences the card."""
        Batch(refused=self.obstacles(self.snapshot(), {card: purpose}, force)).require_all()

    def require_again(self, task: Task, purpose: Purpose) -> None:
        """Raise unless the current snapshot allows this purpose on a card that is acquired."""
        found = self.obstacles(self._scanner.snapshot(), {task.card: purpose}, own=task.cards)
        Batch(refused=found).require_all()

    @contextlib.contextmanager
    def acquire(
        self, card: PciAddress, purpose: Purpose, result: Changes | None, force: bool
    ) -> Iterator[Task]:
        with self.acquire_all({card: purpose}, result, force) as batch:
            batch.require_all()
            yield batch.tasks[card]

    @contextlib.contextmanager
    def acquire_all(
        self, purposes: Purposes, result: Changes | None = None, force: bool = False
    ) -> Iterator[Batch]:
        """Take those of the cards that may be changed. A dry run only asks.

        Any exception but an AgentError is treated as a crash, and is left to the recovery.
        """
        result = result or Changes.none(self._dry_run)
        snapshot = self.snapshot()
        batch = Batch(refused=self.obstacles(snapshot, purposes, force))
        allowed = {card: why for card, why in purposes.items() if card not in batch.refused}
        if self._dry_run:
            batch.tasks = {c: self._new_task([c], why, snapshot, -1) for c, why in allowed.items()}
            yield batch
            return
        with contextlib.ExitStack() as stack:
            held = self._lock(snapshot, allowed, batch, stack)
            self._close_out(held)
            started = self._start(allowed, held, snapshot, batch)
            try:
                self._fence(started, batch, result, force)
                yield batch
            except AgentError as error:
                self._end(started, error, result)
                raise
            self._end(started, None, result)

    def set_fences(
        self, purpose: Purpose, reasons: Mapping[PciAddress, str | None], result: Changes
    ) -> None:
        """Fence cards that wait for a purpose, or lift that fence where the reason is None."""
        source = purpose.fence_source
        now = self._clock.time()

        def change(reason: str | None, card: Card) -> Card:
            card = card.fenced_for(source, reason, now)
            if reason or source in card.tasks:
                return card
            record = tasks.new_record(purpose, TaskStage.RELEASING, None, now)
            return tasks.with_task(card, source, record)

        changes = {card: functools.partial(change, why) for card, why in reasons.items()}
        self._release(changes, result)

    def close_out(self, cards: Collection[PciAddress], result: Changes) -> list[PciAddress]:
        """End what crashes and outages have left of tasks on these cards. Return the busy ones.

        A card that was not touched is released. One that was stays fenced for its recovery.
        """
        busy: list[PciAddress] = []
        if self._dry_run:
            return busy
        with contextlib.ExitStack() as stack:
            free = []
            for card in [stored.address for stored in self._stored(cards) if stored.tasks]:
                if self._take_lock(card, 0, stack) is None:
                    busy.append(card)
                else:
                    free.append(card)
            if self._close_out(free) or self._releasing(free):
                self._release(dict.fromkeys(free, lambda card: card), result)
        return busy

    def _lock(
        self, snapshot: Snapshot, purposes: Purposes, batch: Batch, stack: contextlib.ExitStack
    ) -> dict[PciAddress, int]:
        """Lock each card with those that share its IOMMU group. Return the locks' descriptors."""
        units = {c: usage.unit_of(snapshot, c, why.reach).cards for c, why in purposes.items()}
        held = {}
        for card in sorted({member for cards in units.values() for member in cards}):
            if (descriptor := self._take_lock(card, _LOCK_SECONDS, stack)) is not None:
                held[card] = descriptor
        for card, members in units.items():
            if busy := [usage.busy(member, []) for member in members if member not in held]:
                batch.refused[card] = busy
        return held

    def _take_lock(
        self, card: PciAddress, seconds: float, stack: contextlib.ExitStack
    ) -> int | None:
        return stack.enter_context(locks.card(self.surroundings.state_path, card, seconds))

    def _close_out(self, locked: Collection[PciAddress]) -> bool:
        """Note that no task is running on these cards. Return whether that was news."""
        boot = self._scanner.snapshot().host.signals.boot
        changes: dict[PciAddress, CardChange] = {}
        for card in self._stored(locked):
            if tasks.after_crash(card, boot) != card:
                for event in tasks.cut_short(card.tasks.values()):
                    self._add_to_history(card.address, event)
                changes[card.address] = functools.partial(tasks.after_crash, boot=boot)
        if changes:
            self._scanner.amend(changes)
        return bool(changes)

    def _start(
        self, purposes: Purposes, held: Mapping[PciAddress, int], snapshot: Snapshot, batch: Batch
    ) -> list[Task]:
        """Return a task for each locked card. One of them takes along the rest of a group."""
        locked = [card for card in purposes if card not in batch.refused]
        taken = set(locked)
        started = []
        for card in locked:
            members = usage.unit_of(snapshot, card, purposes[card].reach).cards
            cards = [card, *(member for member in members if member not in taken)]
            taken.update(cards)
            started.append(self._new_task(cards, purposes[card], snapshot, held[card]))
        return started

    def _new_task(
        self, cards: list[PciAddress], purpose: Purpose, snapshot: Snapshot, lock: int
    ) -> Task:
        stored = next(self._stored(cards[:1]), None) or self._scanner.card(cards[0])
        fenced = tasks.fenced(stored, purpose, snapshot.host.signals.boot, self._clock.time())
        record = fenced.tasks[purpose.fence_source]
        return Task(cards, purpose, snapshot, lock, record, self._scanner, self._add_to_history)

    def _fence(self, started: list[Task], batch: Batch, result: Changes, force: bool) -> None:
        """Publish the fences, and give the batch the cards that are still free after that."""
        if not started:
            return
        before = self._scanner.snapshot()
        boot = before.host.signals.boot
        now = self._clock.time()
        changes: dict[PciAddress, CardChange] = {
            card: functools.partial(tasks.fenced, purpose=task.purpose, boot=boot, now=now)
            for task in started
            for card in task.cards
        }
        self._save(changes, publish=_has_fences(started))
        if cause := self._scanner.store.not_saved():
            raise BadInput("StateUnusable", cause, "No card is changed until its fence is on disk.")
        # A build may have been under way.
        snapshot = self._scanner.reread(holders=True, allocations=not before.is_booting)
        purposes = {task.card: task.purpose for task in started}
        around = self.surroundings.read(snapshot, purposes, force, own=changes.keys())
        for task in started:
            if found := usage.why_not_change(snapshot, task.card, task.purpose, around):
                batch.refused[task.card] = found
                continue
            unfenced = usage.why_fence_does_not_hold(snapshot, task.card, task.purpose, around)
            if unfenced and not unfenced.yields_to_force:
                batch.refused[task.card] = [unfenced]
                continue
            if unfenced:
                result.warnings.append(unfenced.cause)
            task.snapshot = snapshot
            batch.tasks[task.card] = task
        self._note_own_reservations(changes.keys(), before, snapshot)

    def _note_own_reservations(
        self, cards: Collection[PciAddress], before: Snapshot, after: Snapshot
    ) -> None:
        note = functools.partial(reuse.released_after_task, before=before, after=after)
        if changed := [card.address for card in self._stored(cards) if note(card) != card]:
            self._scanner.amend(dict.fromkeys(changed, note))

    def _end(self, started: list[Task], error: AgentError | None, result: Changes) -> None:
        changes = {card: change for task in started for card, change in task.end(error).items()}
        if not _has_fences(started):
            if changes:
                self._save(changes, publish=False)
            return
        # A card can be restored while Placement is away, which then never hears of its fence.
        was_unreachable = all(task.snapshot.placement_error for task in started)
        self._release(changes, result, was_unreachable)

    def _release(
        self,
        changes: Mapping[PciAddress, CardChange],
        result: Changes,
        was_unreachable: bool = False,
    ) -> None:
        """Save and publish the changes, and forget the fences that Placement has seen lifted."""
        published = self._save(changes, publish=True)
        releasing = self._releasing(changes)
        errors = list(published.changes.errors) if published else []
        failure = published.placement_failure if published else None
        if failure and releasing and (self._has_reservations() or not was_unreachable):
            cause = f"Placement may still keep {listed(releasing)} out of scheduling."
            remedy = "The service lifts the fence there, as does `node-agent sync`."
            message = f"{cause} {failure.message} {remedy}"
            result.errors.append(Failure(failure.reason, message, failure.exit_status))
            errors.remove(failure)
        elif releasing:
            self._scanner.amend(dict.fromkeys(releasing, tasks.without_released))
            self._scanner.reread()
        result.warnings += (error.message for error in errors)

    def _save(self, changes: Mapping[PciAddress, CardChange], publish: bool) -> Reconciled | None:
        """Save the changes with a scan, and return the pass that has published them, if any.

        No server is asked at boot, nor for a host that is withdrawn. The service catches up.
        """

        def change(state: State, _: Host) -> History:
            return state.history.changing(changes)

        snapshot = self._scanner.snapshot()
        scope = Scope.of(changes)
        if publish and not (snapshot.is_booting or snapshot.is_withdrawn):
            return self._publish(change, scope)
        self._scanner.scan(change, anew=False, save=True, scope=scope)
        return None

    def _has_reservations(self) -> bool:
        """Whether the agent may have closed any provider. It records that before it does so."""
        ledgers = self._scanner.store.read().trees.values()
        return any(ledger.reserved_before or ledger.allocated for ledger in ledgers)

    def _releasing(self, cards: Collection[PciAddress]) -> list[PciAddress]:
        return [card.address for card in self._stored(cards) if tasks.is_releasing(card)]

    def _stored(self, addresses: Collection[PciAddress]) -> Iterator[Card]:
        """Yield the cards' records from the disk, where another process may have changed them."""
        cards = self._scanner.store.read().history.cards if addresses else ()
        return (card for card in cards if card.address in addresses)

    def _add_to_history(self, address: PciAddress, event: TaskEvent) -> None:
        if not self._dry_run and (card := self._scanner.state.history.card(address)):
            for source in self._sources.features:
                source.remember_event(card, event)


def _has_fences(started: Iterable[Task]) -> bool:
    return any(task.purpose.impact is not Impact.RETIRE for task in started)
