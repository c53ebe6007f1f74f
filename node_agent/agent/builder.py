"""Turns a Host and the stored history into a Snapshot, and saves what must be remembered."""

import copy
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

from node_agent.agent.parts import Source
from node_agent.agent.sources import gpu_rules
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError
from node_agent.model.health import BY_FINDING, PENDING, Effects, HealthRules
from node_agent.model.history import History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.provider import NOT_READ_YET, TreeReading
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution, Obstacle, Topic, Unknown, Usage
from node_agent.model.virt import backend_of_uri
from node_agent.policy import card_usage, holders, memory, owners, reuse
from node_agent.policy.doctor import audit, fencing
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.health import assess, effects, verdicts
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.snapshot import build_snapshot
from node_agent.state.record import State
from node_agent.state.store import Store, unreadable

BRIEFLY_SECONDS = 30.0
"""While a source restarts, GPUs are still given out by its last value for this long."""
_SETTLING_SECONDS = 5.0
_STAGED_SECONDS = 0.15
"""How long the publishers go first, before another scan saves what has been staged."""
_ATTEMPTS = 4

HistoryChange = Callable[[State, Host], History]
"""A person's change to the history. It is made after the scan's evidence has been counted."""
OnNewFence = Callable[[Set[PciAddress]], None]
"""A callback that gets the newly fenced cards, just before their fences are saved."""


@dataclass(frozen=True, slots=True)
class Scan:
    """A host as it was read, and the state with its evidence counted."""

    host: Host
    state: State
    rules: HealthRules
    annotation: Annotation | None = None
    fences_problem: str | None = None
    """Why the state may lack fences."""
    state_warnings: tuple[str, ...] = ()
    not_saved: str | None = None
    """Why the state on disk is older than this one."""


class SnapshotBuilder:
    """Calls the policy in order. It remembers only what the disk and the sources cannot."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        sources: Sequence[Source] = (),
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.stored: State | None = None
        """The state as the last scan left it."""
        self._settings = settings
        self._sources = sources
        self.clock = clock
        self.fence_at: dict[PciAddress, float] = {}
        """When each card with a new finding is fenced, if that finding lasts."""
        self.save_at: float | None = None
        """When another scan is due, if the last one has only staged its result."""
        self._away_since: dict[Topic, float] = {}

    def record(
        self,
        store: Store,
        read: Callable[[State], Host],
        annotation: Annotation | None = None,
        change: HistoryChange | None = None,
        is_only_scan: bool = False,
        on_new_fence: OnNewFence | None = None,
        may_stage: bool = False,
    ) -> Scan:
        """Read the host, and count its evidence into the state, which `read` is given first.

        On a full disk the store keeps the result in memory, so that fences are still made.
        With `may_stage`, what the next scan would find again is kept in memory, and that scan
        saves it.
        """
        rules = self._settings().health.rules
        self.save_at = None
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                stored = store.read()
                problem = store.problem()
            except AgentError as error:
                if change or self.stored is None:
                    raise
                stored = self.stored
                problem = unreadable(error)
            if is_only_scan and not stored.gpus:
                rules = replace(rules, grace=0)  # There will be no second scan to wait for.
            scan = Scan(read(stored), stored, rules, annotation, problem, tuple(store.warnings()))
            scan = replace(scan, state=self._advance(scan, stored, change))
            if scan.state == stored and not (change or store.has_unsaved()):
                break
            if on_new_fence and (cards := scan.state.history.fenced - stored.history.fenced):
                on_new_fence(cards)
            try:
                if may_stage and self._stage(store, stored, scan.state):
                    break
                with store.update(urgent=True) as state:
                    # Another process has scanned meanwhile, and may have seen something newer.
                    if state.history != stored.history and attempts_left:
                        continue
                    if state != stored:
                        scan = replace(scan, state=self._advance(scan, state, change))
                    state.gpus = scan.state.gpus
                    state.backend = scan.state.backend
                    state.history = scan.state.history
                scan = replace(scan, not_saved=store.not_saved())
            except AgentError as error:
                if change:
                    raise
                scan = replace(scan, not_saved=str(error))
            break
        self.stored = scan.state
        return scan

    def _stage(self, store: Store, stored: State, state: State) -> bool:
        """Put the save off if the state adds nothing that a crash could lose. Return whether so."""
        if state.history.can_be_rebuilt_from(stored.history) and store.stage(stored, state):
            self.save_at = self.clock() + _STAGED_SECONDS
        return self.save_at is not None

    def fence_findings(
        self, store: Store, scan: Scan, snapshot: Snapshot, may_wait: bool
    ) -> Scan | None:
        """Set and lift the findings' fences. Return the scan with them, if any has changed.

        With `may_wait`, a new finding must last a moment, as those of a rebinding do not.
        """
        history = scan.state.history
        now = self.clock()
        reasons = {}
        if scan.rules.enforce and not snapshot.lifecycle.decommission:
            reasons = fencing.wanted(snapshot, history, self._settings().placement.builds_tree)
        new = reasons.keys() - {card.address for card in history.cards if BY_FINDING in card.fences}
        due = now + min(scan.rules.grace, _SETTLING_SECONDS) if may_wait else now
        self.fence_at = {card: min(self.fence_at.get(card, due), due) for card in new}
        too_new = {card for card, fence_at in self.fence_at.items() if fence_at > now}
        reasons = {card: reason for card, reason in reasons.items() if card not in too_new}
        return self._amend(store, scan, lambda old: fencing.apply(old, reasons, now))

    def follow_use(self, store: Store, scan: Scan, snapshot: Snapshot) -> Scan | None:
        """Record which cards tenants have used. Return the scan with that, if it has changed."""
        reserved = {uuid for tree in scan.state.trees.values() for uuid in tree.reserved_before}
        now = self.clock()
        return self._amend(store, scan, lambda old: reuse.follow(old, snapshot, reserved, now))

    def _amend(self, store: Store, scan: Scan, amend: Callable[[History], History]) -> Scan | None:
        if amend(scan.state.history) == scan.state.history:
            return None
        try:
            with store.update(urgent=True) as state:
                state.history = amend(state.history)
        except AgentError as error:
            return replace(scan, not_saved=str(error))
        self.stored = replace(scan.state, history=state.history)
        return replace(scan, state=self.stored, not_saved=store.not_saved())

    def build(
        self, scan: Scan, placement: TreeReading | None = None, seen: Effects | None = None
    ) -> Snapshot:
        """Work out the snapshot. `placement` is None where Placement is not read.

        `seen` are the fences' effects, if this process has judged them. Else the stored ones count.
        """
        settings = self._settings()
        host = scan.host
        state = scan.state
        health = verdicts.summarise(state.history, host, scan.rules)
        notes = assess.annotation_notes(scan.annotation, state.history, state.gpus)
        snapshot = build_snapshot(
            host,
            state.gpus,
            state.backend,
            settings.placement.mdev_types,
            replace(health, notes=(*notes, *health.notes)),
            state.lifecycle,
        )
        snapshot = replace(
            snapshot, placement=placement, uses=state.history.uses, is_withdrawn=state.withdrawn
        )
        contributions = [
            holders.guests(snapshot),
            holders.allocations(snapshot, placement),
            *(source.contribute(snapshot) for source in self._sources),
        ]
        if problem := scan.fences_problem:
            unknown = Unknown(Topic.FENCES, Obstacle(Topic.FENCES.value, problem))
            contributions.append(Contribution(unknown=unknown, warnings=(problem,)))
        builds = settings.placement.builds_tree
        warnings = [*host.warnings, *(text for part in contributions for text in part.warnings)]
        usage = card_usage.work_out(snapshot, state.history, contributions, builds)
        snapshot = replace(
            snapshot,
            usage=self._excusing(usage),
            warnings=(*warnings, *scan.state_warnings, *filter(None, [scan.not_saved])),
            vacated=state.history.vacated,
        )
        snapshot = owners.leave_to_plugins(snapshot)
        reported = seen.fences if seen else state.effects
        otherwise = PENDING
        if not settings.placement.enabled:
            reported = {}
            otherwise = effects.PLACEMENT_OFF
        elif placement and placement.error not in (None, NOT_READ_YET):
            otherwise = effects.NOT_WRITTEN
        snapshot = replace(snapshot, health=effects.attach(snapshot.health, reported, otherwise))
        context = AuditContext(snapshot, builds, settings.nova.other_aliases)
        findings = audit.audit_host(context, (f for part in contributions for f in part.findings))
        return replace(snapshot, findings=findings, all_findings=findings)

    def timers(self) -> list[float]:
        """Return the times at which a source will no longer be excused, or a finding will fence."""
        ends = (since + BRIEFLY_SECONDS for since in self._away_since.values())
        return [at for at in (*ends, *self.fence_at.values()) if at > self.clock()]

    def _excusing(self, found: Usage) -> Usage:
        now = self.clock()
        away = [topic for topic, unknown in found.unknown.items() if unknown.has_last_value]
        self._away_since = {topic: min(self._away_since.get(topic, now), now) for topic in away}
        excused = {
            topic: replace(found.unknown[topic], excused=True)
            for topic, since in self._away_since.items()
            if now < since + BRIEFLY_SECONDS
        }
        return replace(found, unknown={**found.unknown, **excused})

    def _advance(self, scan: Scan, stored: State, change: HistoryChange | None) -> State:
        state = copy.copy(stored)
        host = scan.host
        view = host.libvirt.view if host.libvirt.is_current else None
        now = self.clock()
        named = backend_of_uri(self._settings().libvirt.uri)
        state.backend = view.backend if view else named or state.backend
        self._count(state, host, scan.rules, now)
        if scan.annotation:
            state.history = assess.annotate(state.history, scan.annotation, state.gpus, now)
        if change:
            state.history = change(state, host)
            # A fence that has come down may leave room for another.
            without_dcgm = replace(host, signals=replace(host.signals, dcgm=None))
            self._count(state, without_dcgm, scan.rules, now)
        return state

    def _count(self, state: State, host: Host, rules: HealthRules, now: float) -> None:
        settings = self._settings()
        view = host.libvirt.view if host.libvirt.is_current else None
        state.history = assess.assess(
            state.history, state.gpus, host, gpu_rules(settings), rules, now
        )
        state.gpus = memory.remember(
            state.gpus,
            host.hardware,
            listed=[card.address for card in state.history.cards],
            held_mdevs={m for guest in view.guests for m in guest.mdevs} if view else None,
            model_traits=dict(settings.discovery.model_traits),
            vgpu_grace=settings.discovery.vgpu_grace,
            now=now,
        )
