"""Keeps the last reading of sysfs, so that a scan reads only the cards that its events concern."""

import collections
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from node_agent.agent.scan_requests import Scope
from node_agent.conf.settings import Settings
from node_agent.host import timeouts
from node_agent.host.attributes import Attributes
from node_agent.host.functions import read_functions
from node_agent.host.scan import (
    ALL_BUSES,
    buses_concerned,
    buses_of,
    read_cards_again,
    scan,
    scan_buses,
)
from node_agent.host.sysroot import Sysroot
from node_agent.host.vitals import read_vitals
from node_agent.model.errors import AgentError
from node_agent.model.gpu import Gpu
from node_agent.model.host import Hardware
from node_agent.model.pci import PciAddress, PciFunction
from node_agent.policy.classify import GpuRules


@dataclass(frozen=True, slots=True)
class SysfsReading:
    """What sysfs has shown, with the rules by which its GPUs were told from other devices."""

    rules: GpuRules
    hardware: Hardware
    functions: tuple[PciFunction, ...]
    """Every PCI function, or none if Nova's configuration has nothing to match them with."""
    began_at: float
    """When the last reading of the whole host began, on the monotonic clock."""


class SysfsSource:
    """`read_ahead` and `changed_cards` may run beside a scan. The rest need the scanner's lock."""

    def __init__(self, root: Sysroot, settings: Callable[[], Settings]) -> None:
        self._root = root
        self._settings = settings
        self._last: SysfsReading | None = None
        self._ahead: collections.deque[SysfsReading | None] = collections.deque(maxlen=1)
        """The outcome of `read_ahead`, until a scan takes it. None stands for a failure."""
        self._read_at: dict[str, float] = {}
        """When a scan has last finished reading each bus."""
        self._polled_at = 0.0

    def read_ahead(self, rules: GpuRules) -> None:
        """Read the whole host for the next scan, which starts from this reading."""
        last = self._last
        try:
            self._ahead.append(self._read_whole(rules, bool(last and last.functions)))
        except AgentError:
            self._ahead.append(None)  # The scan tries again, and reports the failure.

    def read(self, scope: Scope, rules: GpuRules, with_functions: bool) -> SysfsReading:
        """Read what the scope names, or the whole host if more could have changed."""
        try:
            reading = self._read_part(scope, rules, with_functions)
            if reading is None:
                reading = self._read_whole(rules, with_functions)
                self._note_read(ALL_BUSES)
        except AgentError:
            self._last = None
            raise
        self._last = reading
        return reading

    def read_cards_again(self, hardware: Hardware) -> Hardware:
        """Return the hardware with its GPUs as they are now. No later scan goes back on that."""
        hardware = read_cards_again(self._root, hardware)
        self._note_read(buses_of(gpu.address for gpu in hardware.gpus))
        if self._last:
            self._last = replace(self._last, hardware=hardware)
        return hardware

    def changed_cards(self) -> Iterator[PciAddress | None]:
        """Yield each card whose vitals have changed, as it is found. None stands for every card."""
        last = self._last
        if last is None:
            yield None
            return
        self._polled_at = time.monotonic()
        attributes = Attributes(self._root)

        def has_changed(gpu: Gpu) -> bool:
            read = functools.partial(read_vitals, attributes, gpu.address)
            try:
                found = timeouts.read((self._root.origin, gpu.address), read)
            except TimeoutError:
                return True
            return found != (gpu.health, gpu.vitals)

        yield from (gpu.address for gpu in last.hardware.gpus if has_changed(gpu))
        yield from last.hardware.unidentified

    def _read_whole(self, rules: GpuRules, with_functions: bool) -> SysfsReading:
        began_at = time.monotonic()
        last = self._last
        hardware = scan(self._root, rules)
        known = last.functions if last else ()
        functions = read_functions(self._root, hardware, known) if with_functions else ()
        self._polled_at = time.monotonic()
        return SysfsReading(rules, hardware, functions, began_at)

    def _read_part(
        self, scope: Scope, rules: GpuRules, with_functions: bool
    ) -> SysfsReading | None:
        """Return None where only a reading of the whole host will do."""
        start, overtaken = self._starting_point()
        # A command polls no vitals, so what it has read of the other cards grows old.
        is_recent = time.monotonic() < self._polled_at + 2 * self._settings().health.interval
        if scope.is_whole or not (start and is_recent):
            return None
        if replace(start.rules, described=rules.described) != rules:
            return None
        # A vendor's file can make a GPU of a device that was none.
        newly_described = map(PciAddress.parse, rules.described ^ start.rules.described)
        named = scope.functions.union(newly_described)
        buses = (*buses_concerned(start.hardware, named), *overtaken)
        hardware = scan_buses(self._root, rules, start.hardware, buses) if buses else start.hardware
        if hardware is None:
            return None
        functions: tuple[PciFunction, ...] = ()
        if with_functions:
            only = buses if start.functions else ALL_BUSES
            functions = read_functions(self._root, hardware, start.functions, only)
        self._note_read(buses)
        return SysfsReading(rules, hardware, functions, start.began_at)

    def _starting_point(self) -> tuple[SysfsReading | None, list[str]]:
        """Return the reading to build on, and the buses that a scan has read since it began."""
        if not self._ahead:
            return self._last, []
        ahead = self._ahead.pop()
        if ahead is None:
            return None, []
        return ahead, [bus for bus, read_at in self._read_at.items() if read_at >= ahead.began_at]

    def _note_read(self, buses: tuple[str, ...]) -> None:
        self._read_at.update(dict.fromkeys(buses, time.monotonic()))
