"""Says of each move of a rollout whether it is live, by the versions that its wave meets."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from node_agent.features.fleet.model import FleetHost, Rollout, WaveMove
from node_agent.features.fleet.policy import live
from node_agent.features.fleet.policy.rollout.planner import Target


def judge(rollout: Rollout, fleet: Mapping[str, FleetHost], target: Target) -> Iterator[WaveMove]:
    """Yield the moves with their strategies. The hosts of earlier waves have been upgraded."""
    hosts = dict(fleet)
    guests = {guest.id: guest for host in fleet.values() for guest in host.guests or ()}
    by_wave = {n: list(moves) for n, moves in itertools.groupby(rollout.moves, lambda m: m.wave)}
    for number, wave in enumerate(rollout.waves, 1):
        for move in by_wave.get(number, ()):
            guest, source = guests[move.id], hosts[move.host]
            is_cold = live.own_obstacles(guest, source) or any(
                live.destination_obstacles(guest, source, hosts[move.destination])
            )
            yield replace(move, strategy="cold" if is_cold else "live", running=guest.running)
        hosts |= {name: target.applied_to(hosts[name]) for name in wave}


def stops(moves: list[WaveMove]) -> Counter[str]:
    """Count how often each running guest is stopped."""
    return Counter(move.id for move in moves if move.running and move.strategy == "cold")


def better_in_place(moves: list[WaveMove]) -> list[str]:
    """Return the hosts whose drain stops every running guest anyway."""
    stopping = {move.host for move in moves if move.running and move.strategy == "cold"}
    return sorted(stopping - {move.host for move in moves if move.strategy == "live"})
