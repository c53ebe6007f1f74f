"""Moves a PCI function between drivers.

It uses driver_override, since new_id would also take every other device with the same id.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from node_agent.control.sysfs import PCI_DEVICES, Machine
from node_agent.model.errors import AgentError, Refused
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason

_DRIVERS = "sys/bus/pci/drivers"
_PROBE = "sys/bus/pci/drivers_probe"


class Drivers:
    """Loads PCI drivers, and binds functions to them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def load(self, module: str) -> str:
        """Load a module, and return its driver's name, which may have hyphens for underscores."""
        program = shutil.which("modprobe", path="/usr/sbin:/sbin")
        if program and self._machine.is_live and not self._driver_name(module):
            self._machine.run(program, "--", module)
        if not (name := self._driver_name(module)):
            raise Refused(
                "DriverMissing", f"The driver {module} is not loaded", f"Run `modprobe {module}`."
            )
        return name

    def is_loaded(self, module: str) -> bool:
        return bool(self._driver_name(module))

    def check_permitted(self, address: PciAddress) -> None:
        for path in (f"{PCI_DEVICES}/{address}/driver_override", _PROBE):
            self._machine.check_writable(path, "vfio.conf")

    def current(self, address: PciAddress) -> str | None:
        try:
            return os.path.basename(
                os.readlink(f"{self._machine.path(f'{PCI_DEVICES}/{address}')}/driver")
            )
        except OSError:
            return None

    def move(self, address: PciAddress, driver: str | None, override: str | None) -> None:
        """Bind the function to `driver`, or to none, and leave driver_override at `override`."""
        device, machine = f"{PCI_DEVICES}/{address}", self._machine
        if (old := self.current(address)) != driver:
            with self._closed_to_processes(address):
                machine.write(f"{device}/driver_override", driver or "\n")
                if old:
                    machine.write_in_subprocess(f"{device}/driver/unbind", str(address))
                    self._expect(address, None, f"is still on {old}")
            if driver:
                machine.write_in_subprocess(_PROBE, str(address))
                self._expect(address, driver, f"was not taken by {driver}")
            if driver == override:
                return
        machine.write(f"{device}/driver_override", override or "\n")

    @contextlib.contextmanager
    def _closed_to_processes(self, address: PciAddress) -> Iterator[None]:
        """Take NVIDIA's unbind lock, which it grants only while nobody has the card open.

        Unbinding an open card would take it off the driver's list, and then wait for ever.
        """
        lock, machine = f"proc/driver/nvidia/gpus/{address}/unbindLock", self._machine
        if machine.exists(lock):
            machine.write(lock, "1\n")
            if Path(machine.path(lock)).read_text().strip() != "1":
                cause = f"{address} is held by a process on the host that the agent cannot see"
                raise Refused(
                    Reason.GPUS_OPEN, cause, "Find it with `fuser -v /dev/nvidia*`, and stop it."
                )
        try:
            yield
        except AgentError:
            with contextlib.suppress(AgentError):  # The lock goes with the driver.
                machine.write(lock, "0\n")
            raise

    def _driver_name(self, module: str) -> str | None:
        names = (module, module.replace("_", "-"))
        return next((name for name in names if self._machine.exists(f"{_DRIVERS}/{name}")), None)

    def _expect(self, address: PciAddress, driver: str | None, otherwise: str) -> None:
        if not self._machine.wait_until(lambda: self.current(address) == driver):
            raise Refused("DriverRefused", f"{address} {otherwise}", "See the kernel log.")
