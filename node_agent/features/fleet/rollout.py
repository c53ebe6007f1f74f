"""Plans a rolling drain of many hosts. It moves nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from node_agent.documents import Document
from node_agent.features.fleet import solver
from node_agent.features.fleet.model import Blocked, WaveMove
from node_agent.features.fleet.policy.counts import Selection
from node_agent.features.fleet.policy.rollout import planner, strategies
from node_agent.features.fleet.policy.rollout.planner import Target, has_host_driver
from node_agent.features.fleet.reader import Fleet
from node_agent.model.text import counted, listed


class RolloutPlan(Document):
    """The waves in their order, and the hosts that are in none."""

    waves: list[list[str]]
    blocked: list[Blocked]
    cards_needed: dict[str, int]
    """The most that any blocked host lacks of each model. One wave's spare cards serve the next."""
    done: list[str]
    moves: list[WaveMove]
    notes: list[str]
    in_place: list[str]
    """The hosts that no guest leaves live, so that a stop and start in place does no more harm."""


def plan(
    fleet: Fleet,
    names: Sequence[str] = (),
    target: Target | None = None,
    max_wave: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    selection: Selection | None = None,
) -> RolloutPlan:
    """Plan for the named hosts, or by default for every host with GPUs."""
    hosts = fleet.named(names) if names else [h for h in fleet.hosts.values() if h.cards]
    target = target or Target()
    if selection:
        hosts = [host for host in hosts if selection.of(host)]
    # The versions are those of the chosen models, and another model may need another.
    narrowed = [(selection and selection.of(host)) or host for host in hosts]
    done = sorted(host.name for host in narrowed if target.is_reached(host))
    wanted = {host.name for host in hosts}.difference(done)
    driverless = [name for name in done if target.driver and not has_host_driver(fleet.hosts[name])]
    found = planner.plan(wanted, fleet.hosts.values(), solver.solve, progress)
    found = planner.split(found, max_wave) if max_wave else found
    cards, notes = Counter[str](), list(fleet.notes)
    for each in found.blocked:
        cards |= Counter(each.cards)
    if not names and (unknown := sorted(h.name for h in fleet.hosts.values() if h.cards is None)):
        notes.append(
            f"Left out, since it is unknown whether they have GPUs: {listed(unknown, 10)}."
        )
    moves = list(strategies.judge(found, fleet.hosts, target))
    in_place = strategies.better_in_place(moves)
    if driverless:
        notes.append(f"Done already, since they only pass cards through: {listed(driverless, 10)}.")
    notes += _of_stops(moves, in_place)
    return RolloutPlan(found.waves, found.blocked, dict(cards), done, moves, notes, in_place)


def _of_stops(moves: list[WaveMove], in_place: Sequence[str]) -> Iterator[str]:
    if not (stops := strategies.stops(moves)):
        return
    again = sum(count > 1 for count in stops.values())
    more = f", and {again} of them more than once" if again else ""
    yield (
        f"This plan stops and starts {counted(len(stops), 'running guest')}{more}. A vGPU moves "
        "live only between equal versions of the vGPU Manager, and `preflight` gives other reasons."
    )
    if in_place:
        yield (
            f"No guest leaves {listed(in_place, 10)} live. Stop the guests there instead, upgrade "
            "the host, and start them in place. That stops each once, and needs no spare card."
        )
