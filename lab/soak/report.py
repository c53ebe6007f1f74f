"""What a soak has done and seen."""

from collections import Counter
from dataclasses import dataclass, field

from lab.soak.service import Usage


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    work: Counter[str] = field(default_factory=Counter)
    """The layouts, tenants, cleanings and restarts of Nova that the faults have met."""
    racing_writes: int = 0
    settling_seconds: list[float] = field(default_factory=list)
    usage: dict[str, list[Usage]] = field(default_factory=dict)
    """Of each host's first process, after each storm that it has lived through."""

    @property
    def growth(self) -> list[str]:
        """A connection, or a passing thread, may be there at one moment and not at another.

        The first third is left out, since the heap first grows to hold a storm's garbage.
        """
        found = []
        for host, samples in self.usage.items():
            allowed, first, last = Usage(3, 2, 3), samples[len(samples) // 3], samples[-1]
            for name, before, after, most in zip(Usage._fields, first, last, allowed, strict=True):
                if after - before > most:
                    found.append(f"{host}: {name} grew from {before:g} to {after:g}")
        return found
