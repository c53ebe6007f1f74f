"""Reads the layout file and the record, and audits nova.conf against them."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.features.layout import layout_file
from node_agent.features.layout.model import Layout, Record
from node_agent.features.layout.policy import audit, selection
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.state import RecordFile
from node_agent.host import folders, processes
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.finding import Code, Finding
from node_agent.model.nova import NovaConfig
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution


@dataclass(frozen=True, slots=True)
class Reading:
    """The host's layout, or the code and the text of why it has none."""

    layout: Layout | None
    problem: tuple[str, str] | None
    label: str | None
    record: Record = field(compare=False)

    def require(self) -> Layout:
        if self.layout is None:
            assert self.problem
            raise BadInput(*self.problem, "")
        return self.layout


class LayoutSource(Source):
    """A source of the host's layout. The file is parsed again only when it has changed."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._path = agent.settings.of(LayoutOptions).file or ""
        self.record = RecordFile(agent.settings.state_path)
        self._parsed: tuple[bytes, dict[str, Layout] | AgentError] | None = None
        self._nova_started: float | None = None
        self._look_for_nova_at = 0.0

    def follow(self, wake: Callable[[], None]) -> None:
        folder, name = os.path.split(os.path.abspath(self._path))
        # A mounted ConfigMap changes by the renaming of ..data.
        folders.follow(folder, lambda changed: changed in (name, "..data"), wake)

    def read_anew(self) -> None:
        self._look_for_nova_at = 0.0

    def read(self) -> Reading:
        settings, facts = self._agent.settings, self._agent.observed.hypervisor.value
        record, label = Record(), None
        try:
            record = self.record.read()
            if settings.kubernetes.enabled:
                label = facts.layout if facts else record.label
            layout = selection.choose(self._layouts(), settings.of(LayoutOptions).name, label)
        except AgentError as error:
            return Reading(None, (error.reason, str(error)), label, record)
        return Reading(layout, None, label, record)

    def contribute(self, snapshot: Snapshot) -> Contribution:
        reading, config = snapshot.host.reading(Reading), snapshot.host.nova.config
        assert reading
        findings: list[Finding] = []
        if reading.layout:
            findings += audit.differences(reading.layout, reading.record, snapshot)
        elif reading.problem and reading.problem[0] != "LayoutNotChosen":
            remedy = "Then check it with `node-agent layout show`."
            findings.append(Finding(Code.LAYOUT_INVALID, None, reading.problem[1], remedy))
        if config and (started := self._nova_start()):
            findings += audit.restarts(reading.record, snapshot, started, _last_edit(config))
        return Contribution(findings=tuple(findings), warnings=self.record.warnings())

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
        if time.monotonic() >= self._look_for_nova_at:
            self._nova_started = processes.start_of(self._agent.sources.root, "nova-compute")
            self._look_for_nova_at = time.monotonic() + self._agent.settings.discovery.interval / 2
        return self._nova_started


def _last_edit(config: NovaConfig) -> tuple[float, str] | None:
    places = [each.place for each in config.specs] + [each.place for each in config.mdev_sections]
    edits = []
    for path in {place.rpartition(":")[0] for place in places}:
        with contextlib.suppress(OSError):
            edits.append((os.stat(path).st_mtime, path))
    return max(edits, default=None)
