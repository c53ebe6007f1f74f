"""Reads a host's Hypervisor back, for someone who is not on that host."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from node_agent.documents import parse, to_json
from node_agent.model.errors import Refused
from node_agent.model.finding import Severity
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.text import counted, one_line, timestamp
from node_agent.policy import leases
from node_agent.status import FindingStatus, GpuDevice, PublishedFinding

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)
"""The errors of reading an object in which someone else has put the wrong kind of value."""

_AGENT = "node-agent"
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


@dataclass(frozen=True, slots=True)
class Age:
    """When a host's agent was last known to vouch for its status."""

    as_of: float | None
    seconds: int | None
    is_silent: bool

    def fields(self) -> Json:
        as_of = None if self.as_of is None else timestamp(self.as_of)
        return known(asOf=as_of, ageSeconds=self.seconds, silent=self.is_silent)

    def sentence(self, host: str) -> str:
        if self.as_of is None or self.seconds is None:
            return f"It is unknown how old this answer from {host} is."
        unit, size = next((each for each in _UNITS if self.seconds >= 2 * each[1]), _UNITS[-1])
        heard = f"{counted(self.seconds // size, unit)} ago, at {timestamp(self.as_of)}"
        if self.is_silent:
            return f"The agent on {host} is silent, so this is old. It was last heard {heard}."
        return f"The agent on {host} was last heard {heard}."


def age(hypervisor: Json, lease: Json | None, now: float, is_silent: bool) -> Age:
    """An agent writes only what has changed, so its heartbeat vouches for the status too."""
    times = []
    with contextlib.suppress(*MALFORMED):
        entries = hypervisor["metadata"].get("managedFields") or ()
        written = (each.get("time") for each in entries if each.get("manager") == _AGENT)
        times = [datetime.fromisoformat(each).timestamp() for each in written if each]
    as_of = max((*times, *filter(None, [leases.renewed_at(lease or {})])), default=None)
    seconds = None if as_of is None else max(0, int(now - as_of))
    return Age(as_of, seconds, is_silent)


def only_times(hypervisor: Json) -> Json:
    """Return the small part of an object that `age` reads."""
    entries = hypervisor["metadata"].get("managedFields") or ()
    times = [{"manager": entry.get("manager"), "time": entry.get("time")} for entry in entries]
    return {"metadata": {"managedFields": times}}


def status_of(hypervisor: Json) -> Json:
    """Return the status with all of its text made safe for a terminal. Raise if it has no GPUs."""
    status = hypervisor.get("status") or {}
    if not ("gpuDevices" in status and isinstance(status.get("gpu"), dict)):
        name = one_line(hypervisor["metadata"]["name"])
        cause = f"The Hypervisor {name} says nothing of its GPUs"
        raise Refused("NothingPublished", cause, "Check that host's agent, and the CRD.")
    return dict(printable(status))


def device_at(status: Mapping[str, Any], address: PciAddress) -> GpuDevice | None:
    """Return a card's entry in `gpuDevices`, or None if it has none that makes sense."""
    for entry in status.get("gpuDevices") or ():
        if entry.get("pciAddress") == str(address):
            with contextlib.suppress(ValueError):
                return parse(entry, GpuDevice)
    return None


def printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {one_line(key): printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(printable, value))
    return one_line(value, 4000) if isinstance(value, str) else value


class FindingGroup(FindingStatus, kw_only=True):
    """The findings of one code on all hosts, in the words of one of them."""

    count: int
    hosts: list[str]


def group_findings(by_host: Iterable[tuple[str, list[PublishedFinding]]]) -> list[FindingGroup]:
    """Return one entry for each code. The worst is first."""
    groups: dict[str, FindingGroup] = {}
    for host, findings in by_host:
        for finding in findings:
            if finding.code not in groups:
                words = printable(to_json(finding)) | {"device": None, "count": 0, "hosts": []}
                groups[finding.code] = parse(words, FindingGroup)
            group = groups[finding.code]
            group.count += 1
            if host not in group.hosts[-1:]:
                group.hosts.append(host)

    def worst_first(group: FindingGroup) -> tuple[bool, int, str]:
        return group.severity is not Severity.ERROR, -len(group.hosts), group.code

    return sorted(groups.values(), key=worst_first)
