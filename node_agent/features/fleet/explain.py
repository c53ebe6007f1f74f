"""Says which hosts could take a GPU flavor now, and what stops the others."""

from collections import Counter

from node_agent.documents import Document
from node_agent.features.fleet.policy import request, scheduling
from node_agent.features.fleet.policy.request import Flavor
from node_agent.features.fleet.policy.scheduling import STEPS, Stop
from node_agent.features.fleet.reader import Fleet
from node_agent.model.text import listed


class StepResult(Document):
    """How many hosts are left after one step of scheduling."""

    step: str
    hosts: int


class HostResult(Document):
    """Whether one host could take the flavor. If not, the step that stops it, and the remedy."""

    name: str
    fits: bool
    reasons: list[str]
    step: str | None = None
    remedy: str | None = None


class Explanation(Document):
    """The verdict on a flavor. The hosts that fit come first, and then the nearest."""

    schedulable: bool
    steps: list[StepResult]
    hosts: list[HostResult]
    notes: list[str]


def explain(flavor: Flavor, fleet: Fleet) -> Explanation:
    asked = request.parse(flavor, request.alias_counts(fleet.hosts.values()))
    stops = {name: scheduling.try_host(asked, host) for name, host in sorted(fleet.hosts.items())}
    stopped, left, steps = Counter(stop.step for stop in stops.values() if stop), len(stops), []
    for step in STEPS:
        steps.append(StepResult(step, left := left - stopped[step]))
    notes = list(fleet.notes)
    if not asked.asks:
        notes.append("The flavor asks for no GPU, by an alias or by a resource class.")
    if asked.unchecked:
        notes.append(f"Not checked, since no Hypervisor shows it: {listed(asked.unchecked, 10)}.")
    fitting = [fleet.hosts[name] for name, stop in stops.items() if stop is None]
    if (asked.vcpus or asked.memory_mib) and any(host.free_vcpus is None for host in fitting):
        notes.append("The size was not checked on the hosts that give no capacity.")
    nearest = sorted(stops, key=lambda name: _distance(stops[name]))
    return Explanation(bool(left), steps, [_result(name, stops[name]) for name in nearest], notes)


def _distance(stop: Stop | None) -> tuple[int, float]:
    return (len(STEPS) - STEPS.index(stop.step), stop.short) if stop else (0, 0)


def _result(name: str, stop: Stop | None) -> HostResult:
    if stop is None:
        return HostResult(name, True, [])
    return HostResult(name, False, [stop.reason], stop.step, stop.remedy)
