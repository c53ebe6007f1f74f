"""Works out what should be published for a host, and remembers what it has seen."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace

from oslo_config import cfg

from node_agent.conf import discovery, health
from node_agent.features.fleet.policy import mobility
from node_agent.features.kubelet import settings
from node_agent.model.errors import AgentError
from node_agent.model.finding import Finding, ordered
from node_agent.model.health import HealthRules, HostHealth
from node_agent.model.history import History
from node_agent.model.host import Host
from node_agent.model.pci import PciId
from node_agent.model.snapshot import Offering, Snapshot
from node_agent.model.text import listed
from node_agent.model.virt import backend_of_uri
from node_agent.policy import memory
from node_agent.policy.classify import GpuRules
from node_agent.policy.doctor.audit import audit_host
from node_agent.policy.doctor.subject import Subject
from node_agent.policy.health import assess, verdicts
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.snapshot import build_snapshot
from node_agent.state.record import State
from node_agent.state.store import Store

_ATTEMPTS = 4

Order = Callable[[State, Host], History]
"""A person's change to the history, which is made after the look has been counted."""


def gpu_rules(conf: cfg.ConfigOpts) -> GpuRules:
    return GpuRules(
        include=frozenset(map(PciId.parse, conf.discovery.include)),
        exclude=frozenset(map(PciId.parse, conf.discovery.exclude)),
    )


def subject(conf: cfg.ConfigOpts, snapshot: Snapshot) -> Subject:
    return Subject(snapshot, conf.placement.owner == "agent", conf.nova.other_aliases)


def offering_subject(conf: cfg.ConfigOpts, snapshot: Snapshot) -> Subject:
    """Where there is no nova.conf, each card counts as offered in the way that suits it."""
    as_if_built = conf.placement.owner == "agent" or snapshot.host.nova.absent
    return Subject(snapshot, as_if_built, conf.nova.other_aliases)


class SnapshotBuilder:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        store: Store,
        only_look: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._conf = conf
        self._store = store
        self._only_look = only_look
        self._clock = clock
        self._unsaved: tuple[History, State] | None = None
        self.state: State | None = None
        """As the last look left it on disk."""

    def decide(
        self,
        read: Callable[[], Host],
        annotation: Annotation | None = None,
        order: Order | None = None,
    ) -> Snapshot:
        """If the look cannot be saved, the truth is published all the same. An order must be."""
        conf, warnings, rules = self._conf, list[str](), health.rules(self._conf)
        for attempts_left in reversed(range(_ATTEMPTS)):
            stored = self._store.read()
            host = read()
            if self._only_look and not stored.gpus:
                rules = replace(rules, grace=0)  # There will be no second look to wait for.
            current = self._advance(stored, host, rules, annotation, order)
            if current == stored and not order:
                break
            try:
                with self._store.update() as state:
                    # Another process has looked meanwhile, and may have seen something newer.
                    if state.history != stored.history and attempts_left:
                        continue
                    current = self._advance(state, host, rules, annotation, order)
                    state.gpus, state.backend = current.gpus, current.backend
                    state.history = current.history
                stored = current
            except AgentError as error:
                if order:
                    raise
                warnings.append(str(error))
            break
        self.state = stored
        self._unsaved = (stored.history, current) if warnings else None
        summary = verdicts.summarise(current.history, host, rules)
        snapshot = build_snapshot(
            host,
            current.gpus,
            current.backend,
            conf.placement.mdev_types,
            (*warnings, *self._store.warnings()),
            _with_notes_on(annotation, summary, current),
        )
        snapshot = replace(
            snapshot,
            offering=_without_trials(snapshot, current),
            unsaved=bool(warnings),
            vacated=current.history.vacated,
            lifecycle=current.lifecycle,
        )
        contested: list[Finding] = []
        if conf.kubelet.plugins:
            from node_agent.features.kubelet.policy.assignment import assign

            snapshot, contested = assign(snapshot, settings.rules(conf))
        audited = subject(conf, snapshot)
        offered = offering_subject(conf, snapshot) if host.nova.absent else audited
        leaving = current.lifecycle.decommission is not None
        return replace(
            snapshot,
            findings=ordered((*audit_host(audited), *contested)),
            mobility=mobility.describe(offered, conf.nova.version, leaving),
        )

    def _advance(
        self,
        stored: State,
        host: Host,
        rules: HealthRules,
        annotation: Annotation | None,
        order: Order | None,
    ) -> State:
        state = copy.copy(stored)
        # On a full disk, the grace must still run out.
        if self._unsaved and self._unsaved[0] == stored.history:
            state.gpus, state.history = self._unsaved[1].gpus, self._unsaved[1].history
        view, now = host.libvirt.view, self._clock()
        named = backend_of_uri(self._conf.libvirt.uri)
        state.backend = view.backend if view else named or state.backend
        self._count(state, host, rules, now)
        if annotation:
            state.history = assess.annotate(state.history, annotation, state.gpus, now)
        if order:
            state.history = order(state, host)
            # A fence that has come down may leave room for another.
            self._count(state, replace(host, signals=replace(host.signals, dcgm=None)), rules, now)
        return state

    def _count(self, state: State, host: Host, rules: HealthRules, now: float) -> None:
        conf, view = self._conf, host.libvirt.view
        state.history = assess.assess(state.history, state.gpus, host, gpu_rules(conf), rules, now)
        state.gpus = memory.remember(
            state.gpus,
            host.hardware,
            listed=[card.address for card in state.history.cards],
            held_mdevs={m for guest in view.guests for m in guest.mdevs} if view else None,
            model_traits=discovery.model_traits(conf),
            vgpu_grace=conf.discovery.vgpu_grace,
            now=now,
        )


def _with_notes_on(annotation: Annotation | None, summary: HostHealth, state: State) -> HostHealth:
    if annotation is None:
        return summary
    notes = [*filter(None, [annotation.problem])]
    if strangers := set(annotation.requests).difference(*(gpu.functions for gpu in state.gpus)):
        notes.append(
            f"The fence annotation names {listed(sorted(strangers))}, which is no GPU here."
        )
    return replace(summary, notes=(*notes, *summary.notes))


def _without_trials(snapshot: Snapshot, state: State) -> Offering:
    """A card that carries a test mdev must not be offered as that mdev's type."""
    testing = {
        gpu.address
        for gpu in snapshot.host.gpus
        if gpu.mdevs and all(mdev.uuid in state.lifecycle.test_mdevs for mdev in gpu.mdevs)
    }
    offers = tuple(offer for offer in snapshot.offering.offers if offer.gpu not in testing)
    return replace(snapshot.offering, offers=offers, unsure=snapshot.offering.unsure | testing)
