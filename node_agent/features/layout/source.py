"""Reads the layout file and the record, and audits nova.conf against them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from node_agent.agent.agent import Agent
from node_agent.agent.parts import CardNotes, Source
from node_agent.features.layout import layout_file
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import LAYOUT_LABEL, Layout, NoLayoutChosen, Record
from node_agent.features.layout.nvidia_smi import NvidiaSmi
from node_agent.features.layout.policy import audit, selection
from node_agent.features.layout.programs import Programs
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.state import record_file
from node_agent.host import folders, processes
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Mdev
from node_agent.model.nova import NovaConfig
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Impact, Purpose
from node_agent.model.usage import Contribution, Holder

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
        self._parsed: tuple[bytes, dict[str, Layout] | AgentError] | None = None
        self._nova_started: float | None = None
        self._next_nova_check = 0.0

    def follow(self, wake: Callable[[], None]) -> None:
        folder, name = os.path.split(os.path.abspath(self._path))
        # A mounted ConfigMap changes by the renaming of ..data.
        folders.follow(folder, lambda changed: changed in (name, "..data"), wake)

    def read_anew(self) -> None:
        self._next_nova_check = 0.0

    def read(self) -> Reading:
        settings = self._agent.settings
        facts = self._agent.observed.hypervisor.value
        record = Record()
        label = None
        try:
            record = self.record.read()
            if settings.kubernetes.enabled:
                label = (facts.labels.get(LAYOUT_LABEL) or None) if facts else record.label
            layout = selection.choose(self._layouts(), settings.of(LayoutOptions).name, label)
        except AgentError as error:
            problem = Problem(error.reason, str(error), not isinstance(error, NoLayoutChosen))
            return Reading(None, problem, label, record)
        return Reading(layout, None, label, record)

    def contribute(self, snapshot: Snapshot) -> Contribution:
        reading = snapshot.host.reading(Reading)
        assert reading
        config = snapshot.host.nova.config
        is_named = reading.label or self._agent.settings.of(LayoutOptions).name
        findings: list[Finding] = []
        if reading.layout:
            findings += audit.differences(reading.layout, reading.record, snapshot)
            findings += audit.unpicked(reading.layout, snapshot)
        elif reading.problem and (reading.problem.is_in_file or is_named):
            remedy = "Then check it with `node-agent layout show`."
            findings.append(Finding(Code.LAYOUT_INVALID, None, reading.problem.message, remedy))
        if config and (started := self._nova_start()):
            findings += audit.restarts(reading.record, snapshot, started, _last_edit(config))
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
                return CardNotes({"layout": text.strip()})
        return CardNotes({"layout": None})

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
            self._nova_started = processes.start_of(self._agent.sources.root, "nova-compute")
            self._next_nova_check = time.monotonic() + self._agent.settings.discovery.interval / 2
        return self._nova_started


def _remembered_mdevs(record: Record, snapshot: Snapshot) -> Iterator[tuple[PciAddress, Mdev]]:
    for gpu in snapshot.host.gpus:
        for vgpu in record.of(gpu).vgpus:
            if vgpu.uuid and vgpu.function:
                yield gpu.address, Mdev(vgpu.uuid, vgpu.type, vgpu.function)


def _last_edit(config: NovaConfig) -> tuple[float, str] | None:
    places = [spec.place for spec in config.specs]
    places += (section.place for section in config.mdev_sections)
    edits = []
    for path in {place.rpartition(":")[0] for place in places}:
        with contextlib.suppress(OSError):
            edits.append((os.stat(path).st_mtime, path))
    return max(edits, default=None)
