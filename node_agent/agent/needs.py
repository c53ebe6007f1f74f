"""Reports what is switched on and cannot work, before any card waits for it."""

from collections.abc import Collection, Iterator, Sequence

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.control import rights
from node_agent.control.rights import Need, Right
from node_agent.host.sysroot import origin_of
from node_agent.model.finding import Code, Finding
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution
from node_agent.state.instance import Instance

_LACKS = {Right.WRITE_SYSFS: "may not write to /sys", Right.SYS_ADMIN: "lacks CAP_SYS_ADMIN"}


class NeedsSource(Source):
    """Compares the features' needs with the service's rights, also for a command beside it."""

    def __init__(self, agent: Agent, needs: Sequence[Need]) -> None:
        self._agent = agent
        self._needs = needs

    def contribute(self, snapshot: Snapshot) -> Contribution:
        if not snapshot.host.gpus:
            return Contribution()
        return Contribution(findings=tuple(unmet(self._needs, self._service_lacks())))

    def _service_lacks(self) -> Collection[Right]:
        settings = self._agent.settings
        if self._agent.is_service:
            return rights.lacking(origin_of(settings.discovery.sysroot))
        instance = Instance(settings.state_path)
        service = instance.service() if instance.has_live_service() else None
        return [right for right in Right if service and right in service.lacks]


def unmet(needs: Sequence[Need], lacking: Collection[Right]) -> Iterator[Finding]:
    for need in needs:
        if missing := [_LACKS[right] for right in need.rights if right in lacking]:
            yield Finding(
                Code.SERVICE_NOT_PERMITTED,
                None,
                f"{need.option} is set, but the service {' and '.join(missing)}.",
                f"Give its unit the drop-in {need.drop_in}, or its pod the component "
                f"{need.component}, and restart it.",
            )
