"""Takes a card that is fenced and free from its drivers, resets it, and restores it."""

import contextlib
from contextlib import AbstractContextManager

from node_agent.agent.agent import Agent
from node_agent.agent.task import Task
from node_agent.control.drivers import Drivers
from node_agent.control.sysfs import PCI_DEVICES
from node_agent.features.cleaning.model import (
    BY_BRIDGE,
    KERNELS_CHOICE,
    REMOVE_AND_RESCAN,
    Method,
    Setup,
    Wiring,
)
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.features.layout import rebuilding
from node_agent.host.attributes import Attributes
from node_agent.host.iommu_group import read_member
from node_agent.host.vitals import is_open
from node_agent.model.binding import Binding
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Function, Gpu
from node_agent.model.history import Card
from node_agent.model.outcome import Change
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.state import locks

_RETURN_SECONDS = 10.0


class Device:
    """The steps on one card. Each may be taken again after a crash."""

    def __init__(self, agent: Agent, card: Card, wiring: Wiring) -> None:
        self._agent = agent
        self._card = card
        self._wiring = wiring
        self._address = card.address
        self._path = f"{PCI_DEVICES}/{card.address}"
        self._machine = agent.machine
        self._drivers = Drivers(agent.machine)
        self._slow_machine = agent.machine.allowing(agent.settings.of(CleaningOptions).timeout)
        self._attributes = Attributes(agent.sources.root)

    def check_permitted(self) -> None:
        """Raise for a missing right or program, before anything is changed."""
        for name in ("reset", "config"):
            self._machine.check_writable(f"{self._path}/{name}", "cleaning.conf")
        if self._wiring.is_present:
            rebuilding.check(self._agent, self._gpu())

    def read_setup(self) -> Setup:
        """Return what `restore` is to bring back. A card that is gone gets its last driver."""
        if not self._wiring.is_present:
            last = self._card.driver
            binding = Binding(last, last if is_passthrough_driver(last) else None)
            return Setup({self._address: binding} if last else {}, None)
        root = self._attributes.root
        members = (read_member(root, function) for function in self._wiring.functions)
        bindings = {member.address: Binding(member.driver, member.override) for member in members}
        return Setup(bindings, self._wiring.listed)

    def save_shape(self) -> Json:
        """Return the notes from which `restore` brings back its VFs, MIG instances and vGPUs."""
        loses_shape = self._wiring.is_present and self._can_unbind(self._address)
        return rebuilding.save(self._agent, self._gpu()) if loses_shape else {}

    def reshaped_at(self) -> float | None:
        """Return when a layout has last changed the card, if one has."""
        return rebuilding.last_change(self._agent, self._address)

    def detach(self) -> None:
        """Take the card from the host's drivers, which the kernel's reset would not tell."""
        if not self._machine.exists(self._path):
            return
        if self._can_unbind(self._address):
            rebuilding.strip(self._agent, self._gpu())
        for function in self._present(reverse=True):
            driver = self._drivers.current(function)
            if driver and not is_passthrough_driver(driver) and self._can_unbind(function):
                with self._locking(driver):
                    self._drivers.move(function, None, None)
                self._report("unbind", function, f"from {driver}")

    def reset(self, method: Method, setup: Setup) -> None:
        """Reset the card by this method alone, since the kernel would not say which it has used."""
        for function in self._present():
            if is_open(self._attributes, function):
                raise Refused(
                    Reason.GPUS_OPEN, f"A process has just opened {function}", "Try again."
                )
        if method == REMOVE_AND_RESCAN:
            for function in self._present(reverse=True):
                self._slow_machine.write_in_subprocess(f"{PCI_DEVICES}/{function}/remove", "1")
            self._machine.wait_until(lambda: not self._present())
            self._rescan()
        elif method == BY_BRIDGE:
            bridge = f"{PCI_DEVICES}/{self._wiring.bridge}"
            self._slow_machine.write_in_subprocess(f"{bridge}/reset_subordinate", "1")
        else:
            self._reset_function(method, setup)
        self._report("reset", self._address, f"by {method}")
        # A rescan makes it a new device, and so may a hot-plug slot that sees the link go down.
        self._await_return()
        self.detach()

    def restore(self, setup: Setup, task: Task) -> None:
        """Give the card back its reset methods, its drivers, its VFs and its vGPUs."""
        if not self._machine.exists(self._path):
            self._rescan()
            if not self._await_return():
                raise Refused("DeviceGone", "It has not come back onto the bus", "")
        self._list_methods(setup.reset_methods)
        for function, binding in sorted(setup.bindings.items()):
            now = read_member(self._attributes.root, function)
            if function in self._present(setup) and Binding(now.driver, now.override) != binding:
                with self._locking(binding.driver):
                    self._drivers.move(function, binding.driver, binding.override)
                if binding.driver != now.driver:
                    self._report("bind", function, f"to {binding.driver or 'no driver'}")
        rebuilding.rebuild(self._agent, self._gpu(), task)

    def _reset_function(self, method: Method, setup: Setup) -> None:
        if method != KERNELS_CHOICE and self._listed() != (method.name,):
            self._machine.write(f"{self._path}/reset_method", method.name)
        try:
            self._slow_machine.write_in_subprocess(f"{self._path}/reset", "1")
        finally:  # vfio-pci resets by the same list.
            with contextlib.suppress(AgentError):
                self._list_methods(setup.reset_methods)

    def _list_methods(self, names: tuple[str, ...] | None) -> None:
        if names and self._listed() not in (None, names):
            try:
                self._machine.write(f"{self._path}/reset_method", " ".join(names) + "\n")
            except Refused:  # The kernel lists `bus` from before a second function appeared.
                self._machine.write(f"{self._path}/reset_method", "default\n")

    def _listed(self) -> tuple[str, ...] | None:
        text = self._attributes.text(f"{self._path}/reset_method")
        return None if text is None else tuple(text.split())

    def _rescan(self) -> None:
        """Scan only the card's own bus where possible, or others' removed devices would return."""
        own = f"sys/class/pci_bus/{self._address.domain:04x}:{self._address.bus:02x}/rescan"
        self._slow_machine.write_in_subprocess(
            own if self._machine.exists(own) else "sys/bus/pci/rescan", "1"
        )

    def _await_return(self) -> bool:
        seconds = min(_RETURN_SECONDS, self._slow_machine.timeout)
        return self._machine.wait_until(lambda: self._machine.exists(self._path), seconds)

    def _present(self, setup: Setup | None = None, reverse: bool = False) -> list[PciAddress]:
        functions = setup.bindings if setup else self._wiring.functions
        present = (f for f in functions if self._machine.exists(f"{PCI_DEVICES}/{f}"))
        return sorted(present, reverse=reverse)

    def _can_unbind(self, function: PciAddress) -> bool:
        """A replayed host has drivers only by name."""
        return self._machine.is_live or self._machine.exists(
            f"{PCI_DEVICES}/{function}/driver/unbind"
        )

    def _locking(self, driver: str | None) -> AbstractContextManager[object]:
        """nvidia-smi opens every card, so none changes its driver while that runs for another."""
        if driver == "nvidia":
            return locks.using_driver(self._agent.settings.state_path, alone=True)
        return contextlib.nullcontext()

    def _gpu(self) -> Gpu:
        card = self._card
        return self._agent.sources.read_card(
            Gpu(card.id, card.vendor, card.model, Function(card.address))
        )

    def _report(self, action: str, function: PciAddress, detail: str) -> None:
        self._agent.changes.report(Change("host", action, str(function), detail))
