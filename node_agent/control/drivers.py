"""Moves one PCI function between drivers, by driver_override: new_id would take its twins too."""

import os
import shutil
import subprocess

from node_agent.control.sysfs import PCI_DEVICES, Machine
from node_agent.model.errors import Refused
from node_agent.model.pci import PciAddress

_DRIVERS = "sys/bus/pci/drivers"
_PROBE = "sys/bus/pci/drivers_probe"


class Drivers:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def load(self, module: str) -> str:
        """Returns the driver's name, which may have hyphens for the module's underscores."""
        program = (
            shutil.which("modprobe", path="/usr/sbin:/sbin") if self._machine.is_live else None
        )
        if not self._named(module) and program:
            command = [program, "--", module]
            self._machine.bounded(
                "run modprobe", lambda: subprocess.run(command, capture_output=True)
            )
        if not (name := self._named(module)):
            raise Refused(
                "DriverMissing", f"The driver {module} is not loaded", f"Run `modprobe {module}`."
            )
        return name

    def check_permitted(self, address: PciAddress) -> None:
        for path in (f"{PCI_DEVICES}/{address}/driver_override", _PROBE):
            self._machine.check_writable(path, "vfio.conf")

    def current(self, address: PciAddress) -> str | None:
        link = f"{PCI_DEVICES}/{address}/driver"
        return os.path.basename(self._machine.path(link)) if self._machine.exists(link) else None

    def move(self, address: PciAddress, driver: str | None, override: str | None) -> None:
        """Leaves it on `driver`, or on none, with `override` set."""
        device, machine = f"{PCI_DEVICES}/{address}", self._machine
        if (old := self.current(address)) != driver:
            machine.write(f"{device}/driver_override", driver or "\n")
            if old:
                machine.write_from_outside(f"{device}/driver/unbind", str(address))
                self._expect(address, None, f"is still on {old}")
            if driver:
                machine.write_from_outside(_PROBE, str(address))
                self._expect(address, driver, f"was not taken by {driver}")
            if driver == override:
                return
        machine.write(f"{device}/driver_override", override or "\n")

    def _named(self, module: str) -> str | None:
        names = (module, module.replace("_", "-"))
        return next((name for name in names if self._machine.exists(f"{_DRIVERS}/{name}")), None)

    def _expect(self, address: PciAddress, driver: str | None, otherwise: str) -> None:
        if not self._machine.becomes(lambda: self.current(address) == driver):
            raise Refused("DriverRefused", f"{address} {otherwise}", "See the kernel log.")
