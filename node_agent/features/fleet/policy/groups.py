"""Identical guests, which every way of placing them treats as one."""

from collections.abc import Iterable
from dataclasses import dataclass

from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts


@dataclass(frozen=True, eq=False, slots=True)
class Group:
    """A number of identical guests, and the indexes of the hosts that could take one of them."""

    demand: Amounts
    size: int
    live: tuple[int, ...]
    cold: tuple[int, ...]

    @property
    def hosts(self) -> tuple[int, ...]:
        return self.live + self.cold


Assignment = dict[Group, list[int]]
"""For each group, the host of each of its guests that has been placed."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """The best assignment that has been found. It may leave guests without a host."""

    assignment: Assignment
    is_proven: bool
    """Whether it is certain that none has more live moves or, if it is not whole, that none is."""

    @property
    def is_whole(self) -> bool:
        return all(len(hosts) == group.size for group, hosts in self.assignment.items())


def hardest_first(groups: Iterable[Group]) -> list[Group]:
    def ease(group: Group) -> tuple[float, ...]:
        vcpus, memory = group.demand[:FIRST_KIND]
        return -sum(group.demand[FIRST_KIND:]), len(group.hosts), -memory, -vcpus

    return sorted(groups, key=ease)
