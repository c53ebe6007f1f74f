"""Creates, stops and undefines mdevs, and sets vendor VFIO types."""

import shutil
from collections.abc import Iterable

from node_agent.control.sysfs import NEEDS_ROOT, PCI_DEVICES, Machine
from node_agent.model.errors import Refused
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

DEFINITIONS = "etc/mdevctl.d"


class Mdevs:
    """The operations on this machine's mdevs and vendor VFIO vGPUs."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def can_create(self, mdev: Mdev) -> bool:
        return self._machine.is_writable and self._machine.exists(_create_file(mdev))

    def create(self, mdev: Mdev) -> bool:
        """Create an mdev, and return whether it exists. It is transient, so a reboot removes it."""
        self.ask_for(mdev)
        return self._machine.wait_until(lambda: self.exists(mdev))

    def ask_for(self, mdev: Mdev) -> None:
        """Write to the type's `create` file. The caller must see that the mdev appears."""
        self._machine.write(_create_file(mdev), mdev.uuid)

    def exists(self, mdev: Mdev) -> bool:
        return self._machine.exists(_folder(mdev))

    def stop(self, mdev: Mdev) -> None:
        """Remove an mdev through sysfs, as libvirt and mdevctl do. The kernel notifies both."""
        if self.exists(mdev):
            self._machine.write(f"{_folder(mdev)}/remove", "1")
        if not self._machine.wait_until(lambda: not self.exists(mdev)):
            cause = f"The mdev {mdev.uuid} is still there after it was removed"
            raise Refused("MdevRemains", cause, "See the kernel log, and try again.")

    def undefine(self, mdev: Mdev) -> None:
        """Delete an mdev's persistent definition.

        Like libvirt, this uses mdevctl if it is installed, so that its call-out scripts run.
        """
        program = shutil.which("mdevctl") if self._machine.is_live else None
        if not program:
            self._machine.unlink(f"{DEFINITIONS}/{mdev.parent}/{mdev.uuid}")
            return
        arguments = ("undefine", f"--uuid={mdev.uuid}", f"--parent={mdev.parent}")
        if (done := self._machine.run(program, *arguments)).returncode:
            output = one_line(done.stderr.decode(errors="replace"))
            cause = f"mdevctl did not undefine {mdev.uuid}: {output}"
            raise Refused("MdevRemains", cause, NEEDS_ROOT)

    def check_permitted(
        self, defined: Iterable[Mdev], running: Iterable[Mdev], typed: Iterable[PciAddress]
    ) -> None:
        """Check all permissions up front, so that a missing one leaves nothing half removed."""
        for path in (
            *(f"{DEFINITIONS}/{mdev.parent}" for mdev in defined),
            *(f"{_folder(mdev)}/remove" for mdev in running),
            *map(_type_file, typed),
        ):
            self._machine.check_writable(path)

    def clear_vgpu_type(self, function: PciAddress) -> None:
        self.set_vgpu_type(function, 0)

    def set_vgpu_type(self, function: PciAddress, number: int) -> None:
        self._machine.write(_type_file(function), str(number))


def _folder(mdev: Mdev) -> str:
    return f"{PCI_DEVICES}/{mdev.parent}/{mdev.uuid}"


def _create_file(mdev: Mdev) -> str:
    return f"{PCI_DEVICES}/{mdev.parent}/mdev_supported_types/{mdev.type}/create"


def _type_file(function: PciAddress) -> str:
    return f"{PCI_DEVICES}/{function}/nvidia/current_vgpu_type"
