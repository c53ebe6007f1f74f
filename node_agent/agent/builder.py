"""Turns a Host and the stored history into a Snapshot, and saves what must be remembered."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from node_agent.agent.parts import Source
from node_agent.agent.sources import gpu_rules
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError
from node_agent.model.finding import ordered
from node_agent.model.health import HealthRules
from node_agent.model.history import History
from node_agent.model.host import Host
from node_agent.model.provider import TreeReading
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution, Obstacle, Topic, Unknown, Usage
from node_agent.model.virt import backend_of_uri
from node_agent.policy import holders, memory, owners, usage
from node_agent.policy.doctor import audit
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.health import assess, verdicts
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.snapshot import build_snapshot
from node_agent.state.record import State
from node_agent.state.store import Store, unreadable

BRIEFLY_SECONDS = 30.0
"""While a source restarts, GPUs are still given out by its last value for this long."""
_ATTEMPTS = 4

HistoryChange = Callable[[State, Host], History]
"""A person's change to the history. It is made after the scan's evidence has been counted."""


@dataclass(frozen=True, slots=True)
class Scan:
    """A host as it was read, and the state with its evidence counted."""

    host: Host
    state: State
    rules: HealthRules
    annotation: Annotation | None = None
    fences_problem: str | None = None
    """Why the state may lack fences."""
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
        """The state as the last scan left it on disk."""
        self._settings = settings
        self._sources = sources
        self._clock = clock
        self._unsaved: State | None = None
        self._away_since: dict[Topic, float] = {}

    def record(
        self,
        store: Store,
        read: Callable[[], Host],
        annotation: Annotation | None = None,
        change: HistoryChange | None = None,
        is_only_scan: bool = False,
    ) -> Scan:
        """Read the host, and count its evidence into the state.

        A scan that cannot be saved is still returned, so that the truth is published. A person's
        change must be saved, and raises if it cannot be.
        """
        rules = self._settings().health.rules
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                stored, problem = store.read(), store.problem()
            except AgentError as error:
                if change or self.stored is None:
                    raise
                stored, problem = self.stored, unreadable(error)
            if is_only_scan and not stored.gpus:
                rules = replace(rules, grace=0)  # There will be no second scan to wait for.
            scan = Scan(read(), stored, rules, annotation, problem)
            scan = replace(scan, state=self._advance(scan, stored, change))
            if scan.state == stored and not change:
                break
            try:
                with store.update() as state:
                    # Another process has scanned meanwhile, and may have seen something newer.
                    if state.history != stored.history and attempts_left:
                        continue
                    scan = replace(scan, state=self._advance(scan, state, change))
                    state.gpus, state.backend = scan.state.gpus, scan.state.backend
                    state.history = scan.state.history
                stored = scan.state
            except AgentError as error:
                if change:
                    raise
                scan = replace(scan, not_saved=str(error))
            break
        self.stored, self._unsaved = stored, scan.state if scan.not_saved else None
        return scan

    def build(self, scan: Scan, placement: TreeReading | None = None) -> Snapshot:
        """Work out the snapshot. `placement` is None where Placement is not read."""
        settings, host, state = self._settings(), scan.host, scan.state
        health = verdicts.summarise(state.history, host, scan.rules)
        notes = assess.annotation_notes(scan.annotation, state.gpus)
        snapshot = build_snapshot(
            host,
            state.gpus,
            state.backend,
            settings.placement.mdev_types,
            replace(health, notes=(*notes, *health.notes)),
            state.lifecycle,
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
        warnings = [*host.warnings, *(text for each in contributions for text in each.warnings)]
        snapshot = replace(
            snapshot,
            usage=self._excusing(usage.work_out(snapshot, contributions, builds)),
            warnings=(*warnings, *filter(None, [scan.not_saved])),
            unsaved=bool(scan.not_saved),
            vacated=state.history.vacated,
            placement=placement,
        )
        snapshot = owners.leave_to_plugins(snapshot)
        found = audit.audit_host(AuditContext(snapshot, builds, settings.nova.other_aliases))
        findings = ordered((*found, *(f for each in contributions for f in each.findings)))
        return replace(snapshot, findings=findings, all_findings=findings)

    def excuses_end_at(self) -> list[float]:
        """Return the times at which a source that is away will no longer be excused."""
        ends = (since + BRIEFLY_SECONDS for since in self._away_since.values())
        return [at for at in ends if at > self._clock()]

    def _excusing(self, found: Usage) -> Usage:
        now, away = self._clock(), [t for t, each in found.unknown.items() if each.has_last_value]
        self._away_since = {topic: min(self._away_since.get(topic, now), now) for topic in away}
        excused = {
            topic: replace(found.unknown[topic], excused=True)
            for topic, since in self._away_since.items()
            if now < since + BRIEFLY_SECONDS
        }
        return replace(found, unknown={**found.unknown, **excused})

    def _advance(self, scan: Scan, stored: State, change: HistoryChange | None) -> State:
        state, host = copy.copy(stored), scan.host
        # On a full disk, the grace must still run out.
        if self._unsaved and self.stored and self.stored.history == stored.history:
            state.gpus, state.history = self._unsaved.gpus, self._unsaved.history
        view, now = host.libvirt.view, self._clock()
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
        settings, view = self._settings(), host.libvirt.view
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
