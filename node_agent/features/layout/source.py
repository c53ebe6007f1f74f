"""Reads the layout file and the record, and audits nova.conf against them."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from node_agent.agent.agent import Agent
from node_agent.agent.parts import CardNotes, Source
from node_agent.agent.scan_requests import ScanRequests
from node_agent.conf.settings import Settings
from node_agent.features.layout import layout_file
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import LAYOUT_LABEL, Layout, NoLayoutChosen, Record, Restart
from node_agent.features.layout.nova import conf_file, process
from node_agent.features.layout.nvidia_smi import NvidiaSmi
from node_agent.features.layout.policy import audit, ordering, selection
from node_agent.features.layout.programs import Programs
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.state import orders_file, record_file, restart_file
from node_agent.host import folders
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Impact, Purpose
from node_agent.model.usage import Contribution, Holder
from node_agent.policy import orders

_AFTER_CORRUPTION = "What the guests had is now known only from libvirt and Nova"


@dataclass(frozen=True, slots=True)
class Problem:
    """Why the host has no layout."""

    reason: str
    message: str
    is_in_file: bool
    """Whether the file cannot be used. Otherwise it is only that no layout of it is chosen."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The host's layout, or why it has none."""

    layout: Layout | None
    problem: Problem | None
    label: str | None
    record: Record = field(compare=False)
    layouts: tuple[Layout, ...] = ()
    """All that the file has."""

    def require(self) -> Layout:
        if self.layout is None:
            assert self.problem
            raise BadInput(self.problem.reason, self.problem.message, "")
        return self.layout


class LayoutSource(Source):
    """A source of the host's layout. The file is parsed again only when it has changed."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._path = agent.settings.of(LayoutOptions).file or ""
        self.record = record_file(agent.settings.state_path)
        self._restart = restart_file(agent.settings.state_path)
        self.orders = orders_file(agent.settings.state_path)
        self._parsed: tuple[bytes, dict[str, Layout] | AgentError] | None = None
        self._nova_started: float | None = None
        self._next_nova_check = 0.0

    def follow(self, requests: ScanRequests) -> None:
        wake = requests.for_whole_host  # A plan is to start from every card as it is now.
        folder, name = os.path.split(os.path.abspath(self._path))
        # A mounted ConfigMap changes by the renaming of ..data.
        folders.follow(folder, lambda changed: changed in (name, "..data"), wake)
        # A reservation is lost when Nova restarts with another class, so that must be seen coming.
        for folder in self._nova_folders():
            folders.follow(folder, lambda changed: changed.endswith((".conf", "..data")), wake)

    def read_anew(self) -> None:
        self._next_nova_check = 0.0

    def read(self) -> Reading:
        settings = self._agent.settings
        facts = self._agent.observed.hypervisor.value
        record = Record()
        label = None
        layouts: dict[str, Layout] = {}
        try:
            record = self.record.read()
            if settings.kubernetes.enabled:
                label = (facts.labels.get(LAYOUT_LABEL) or None) if facts else record.label
            layouts = self._layouts()
            layout = selection.choose(layouts, settings.of(LayoutOptions).name, label)
            if takes_orders(settings) and not settings.kubernetes.enabled:
                layout = replace(layout, orders=self.orders.read().orders)
        except AgentError as error:
            problem = Problem(error.reason, str(error), not isinstance(error, NoLayoutChosen))
            return Reading(None, problem, label, record, tuple(layouts.values()))
        if facts and takes_orders(settings):
            layout = replace(layout, orders=orders.read(facts.shapes_annotation))
        return Reading(layout, None, label, record, tuple(layouts.values()))

    def contribute(self, snapshot: Snapshot) -> Contribution:
        reading = snapshot.host.reading(Reading)
        assert reading
        config = snapshot.host.nova.config
        is_named = reading.label or self._agent.settings.of(LayoutOptions).name
        findings: list[Finding] = []
        if reading.layout:
            findings += audit.unpicked(reading.layout, snapshot)
        elif reading.problem and (reading.problem.is_in_file or is_named):
            remedy = "Then check it with `node-agent layout show`."
            findings.append(Finding(Code.LAYOUT_INVALID, None, reading.problem.message, remedy))
        nova = process.describe(self._nova_start() if config else None, config)
        restart = self._read_restart()
        findings += audit.of_nova(reading.layout, reading.record, snapshot, nova, restart)
        findings += self._check_managed_file(snapshot)
        return Contribution(
            findings=tuple(findings),
            warnings=self.record.file.warnings(_AFTER_CORRUPTION),
            remembered_mdevs=tuple(_remembered_mdevs(reading.record, snapshot)),
        )

    def read_processes(
        self, snapshot: Snapshot, card: PciAddress, purpose: Purpose
    ) -> Sequence[Holder]:
        """Ask NVIDIA's driver before anything is taken away, such as a MIG instance."""
        gpu = snapshot.host.gpu(card)
        if gpu is None or purpose.impact not in (Impact.RESHAPE, Impact.MAKE_ROOM):
            return ()
        try:
            return NvidiaSmi(Programs(self._agent.settings), gpu).compute_processes()
        except AgentError:  # The change needs the same program, and reports its failure.
            return ()

    def describe(self, card: PciAddress) -> CardNotes:
        try:
            layout = self.read().require()
            plans = Inspector(self._agent).compare(layout)
        except AgentError as error:
            return CardNotes({"layout": f"unknown. {error}"})
        for plan in plans:
            if plan.address == card:
                text = f"{layout.name}: {plan.wanted or 'no entry'}, {plan.state}. {plan.message}"
                order = ordering.sentence(plan.card.order) if plan.card.order else ""
                return CardNotes({"layout": f"{text.strip()} {order}".strip()})
        return CardNotes({"layout": None})

    def _read_restart(self) -> Restart | None:
        try:
            return self._restart.read() if self._agent.settings.nova.managed_file else None
        except AgentError:  # The controller reports it.
            return Restart()

    def _check_managed_file(self, snapshot: Snapshot) -> Iterator[Finding]:
        agent = self._agent
        if path := agent.settings.nova.managed_file:
            problem = conf_file.why_not_manageable(agent, snapshot, path)
            if agent.is_service:
                problem = problem or conf_file.why_not_writable(path)
            if problem:
                hidden = frozenset({Code.NOVA_RESTART_FAILED})
                remedy = "Until then, a card that gets a new shape stays fenced."
                yield Finding(Code.NOVA_NOT_MANAGEABLE, None, str(problem), remedy, explains=hidden)

    def _nova_folders(self) -> set[str]:
        settings = self._agent.settings
        if settings.discovery.sysroot and settings.nova.config_files is None:
            return set()
        places = filter(os.path.exists, map(os.path.abspath, self._agent.sources.nova_places()))
        return {place if os.path.isdir(place) else os.path.dirname(place) for place in places}

    def _layouts(self) -> dict[str, Layout]:
        raw = layout_file.read(self._path)
        if self._parsed is None or self._parsed[0] != raw:
            try:
                self._parsed = raw, layout_file.parse(self._path, raw)
            except AgentError as error:
                self._parsed = raw, error
        if isinstance(found := self._parsed[1], AgentError):
            raise found.with_traceback(None)
        return found

    def _nova_start(self) -> float | None:
        """Look for nova-compute among the processes. That is slow, so it is done seldom."""
        if time.monotonic() >= self._next_nova_check:
            self._nova_started = process.started(self._agent.sources.root)
            self._next_nova_check = time.monotonic() + self._agent.settings.discovery.interval / 2
        return self._nova_started


def takes_orders(settings: Settings) -> bool:
    """Whether a change of a card goes all the way to Placement, with no person between."""
    return bool(settings.nova.managed_file or settings.placement.builds_tree)


def _remembered_mdevs(record: Record, snapshot: Snapshot) -> Iterator[tuple[PciAddress, Mdev]]:
    for gpu in snapshot.host.gpus:
        for vgpu in record.of(gpu).vgpus:
            if vgpu.uuid and vgpu.function:
                yield gpu.address, Mdev(vgpu.uuid, vgpu.type, vgpu.function)
