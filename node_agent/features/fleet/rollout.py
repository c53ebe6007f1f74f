"""Plans a rolling drain of many hosts. It moves nothing."""

from collections import Counter
from collections.abc import Callable, Sequence

from node_agent.documents import Document
from node_agent.features.fleet import solver
from node_agent.features.fleet.model import Blocked, WaveMove
from node_agent.features.fleet.policy import live
from node_agent.features.fleet.policy.rollout import planner
from node_agent.features.fleet.policy.rollout.planner import Target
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


def plan(
    fleet: Fleet,
    names: Sequence[str] = (),
    target: Target | None = None,
    max_wave: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> RolloutPlan:
    """Plan for the named hosts, or by default for every host with GPUs."""
    hosts = fleet.named(names) if names else [h for h in fleet.hosts.values() if h.cards]
    done = sorted(host.name for host in hosts if target and target.is_reached(host))
    wanted = {host.name for host in hosts}.difference(done)
    found = planner.plan(wanted, fleet.hosts.values(), solver.solve, progress)
    found = planner.split(found, max_wave) if max_wave else found
    cards, notes = Counter[str](), list(fleet.notes)
    for each in found.blocked:
        cards |= Counter(each.cards)
    if not names and (unknown := sorted(h.name for h in fleet.hosts.values() if h.cards is None)):
        notes.append(
            f"Left out, since it is unknown whether they have GPUs: {listed(unknown, 10)}."
        )
    moving = [
        (g, host) for host in hosts if host.name in wanted for g in host.guests or () if g.running
    ]
    if cold := sum(
        bool(g.needs or g.other_devices) and bool(live.own_obstacles(g, h)) for g, h in moving
    ):
        notes.append(f"{counted(cold, 'running guest')} cannot move live. `preflight` names them.")
    if target and target.driver and any(live.has_nvidia_vgpu(guest) for guest, _ in moving):
        notes.append(
            "A vGPU moves between two versions of the vGPU Manager only by a stop and start."
        )
    return RolloutPlan(found.waves, found.blocked, dict(cards), done, found.moves, notes)
