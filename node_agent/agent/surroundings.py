"""Reads what only a change of a card depends on: locks, processes, partitions and nova-compute."""

from collections.abc import Collection, Mapping

from node_agent.agent.scanner import Scanner
from node_agent.agent.sources import Sources
from node_agent.conf.settings import Settings
from node_agent.host import processes
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Links, Surroundings
from node_agent.model.task import Purpose
from node_agent.model.usage import Holder
from node_agent.policy import usage
from node_agent.publish.publisher import HypervisorFacts, ObservedState
from node_agent.state import locks

_VENDORS_PROGRAMS = ("nvidia-smi", "sriov-manage")


class SurroundingsReader:
    """Reads the surroundings of some cards, and only as much as their purposes need."""

    def __init__(
        self, settings: Settings, sources: Sources, observed: ObservedState, scanner: Scanner
    ) -> None:
        self.state_path = settings.state_path
        self._builds_tree = settings.placement.builds_tree
        self._sources = sources
        self._observed = observed
        self._scanner = scanner

    def read(
        self,
        snapshot: Snapshot,
        purposes: Mapping[PciAddress, Purpose],
        force: bool = False,
        own: Collection[PciAddress] = (),
    ) -> Surroundings:
        """`own` are the cards whose locks the caller holds."""
        facts = self._observed.hypervisor.value or HypervisorFacts()
        needs_links = any(map(usage.disturbs_links, purposes.values()))
        return Surroundings(
            busy=self.busy_cards(snapshot).difference(own),
            processes=self._processes(snapshot, purposes),
            links=self._links(snapshot) if needs_links and not snapshot.is_booting else Links(),
            nova_is_stopped=processes.is_seen_to_be_stopped(self._sources.root, "nova-compute"),
            builds_tree=self._builds_tree,
            ledgers=self._scanner.state.trees,
            has_root_id=bool(facts.provider_uuid),
            operator_is_onboarding=bool(facts.onboarding),
            is_forced=force,
        )

    def busy_cards(self, snapshot: Snapshot) -> frozenset[PciAddress]:
        """Return the cards whose task is running. A task whose lock is free was cut short."""
        with_tasks = (address for address, card in snapshot.usage.cards.items() if card.tasks)
        return frozenset(card for card in with_tasks if locks.is_card_locked(self.state_path, card))

    def _links(self, snapshot: Snapshot) -> Links:
        readings = (source.read_links(snapshot) for source in self._sources.features)
        return next(filter(None, readings), Links())

    def _processes(
        self, snapshot: Snapshot, purposes: Mapping[PciAddress, Purpose]
    ) -> dict[PciAddress, tuple[Holder, ...]]:
        functions = {
            card: _functions(snapshot, card, purpose)
            for card, purpose in purposes.items()
            if usage.minds_processes(purpose)
        }
        found = processes.by_card(self._sources.root, functions)
        names = {process.name for holders in found.values() for process in holders}
        if names.intersection(_VENDORS_PROGRAMS):
            # It may be the agent's own run for another card, which opens all of them.
            with locks.using_driver(self.state_path, alone=True):
                found = processes.by_card(self._sources.root, functions)
        for card in functions:
            known = {process.id for process in found[card]}
            for source in self._sources.features:
                more = source.read_processes(snapshot, card, purposes[card])
                found[card] += tuple(process for process in more if process.id not in known)
        return found


def _functions(snapshot: Snapshot, card: PciAddress, purpose: Purpose) -> set[PciAddress]:
    gpu = snapshot.host.gpu(card)
    vfs = (vf.address for vf in gpu.vfs) if gpu else ()
    return {card, *vfs, *usage.unit_of(snapshot, card, purpose.reach).functions}
