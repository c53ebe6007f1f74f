"""Creates, stops and undefines mdevs, and clears vendor VFIO types."""

import shutil
import subprocess
from collections.abc import Iterable

from node_agent.control.sysfs import PCI_DEVICES, PERMIT, Machine
from node_agent.model.errors import Refused
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

DEFINITIONS = "etc/mdevctl.d"


class Mdevs:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def can_create(self, mdev: Mdev) -> bool:
        return self._machine.is_writable and self._machine.exists(_create_file(mdev))

    def create(self, mdev: Mdev) -> bool:
        """Whether it is there afterwards. It is not defined, so a reboot ends it."""
        self._machine.write(_create_file(mdev), mdev.uuid)
        return self._machine.becomes(lambda: self.exists(mdev))

    def exists(self, mdev: Mdev) -> bool:
        return self._machine.exists(_folder(mdev))

    def stop(self, mdev: Mdev) -> None:
        """By sysfs, as libvirt and mdevctl do it. Both learn of it from the kernel."""
        if self.exists(mdev):
            self._machine.write(f"{_folder(mdev)}/remove", "1")
        if not self._machine.becomes(lambda: not self.exists(mdev)):
            cause = f"The mdev {mdev.uuid} is still there after it was removed"
            raise Refused("MdevRemains", cause, "See the kernel log, and try again.")

    def undefine(self, mdev: Mdev) -> None:
        """Through mdevctl where there is one, so that its call-outs run. libvirt uses it too."""
        definition = f"{DEFINITIONS}/{mdev.parent}/{mdev.uuid}"
        program = shutil.which("mdevctl") if self._machine.is_live else None
        if program:
            command = [program, "undefine", f"--uuid={mdev.uuid}", f"--parent={mdev.parent}"]
            done = self._machine.bounded(
                "run mdevctl", lambda: subprocess.run(command, capture_output=True, check=False)
            )
            if done.returncode:
                said = one_line(done.stderr.decode(errors="replace"))
                cause = f"mdevctl did not undefine {mdev.uuid}: {said}"
                raise Refused("MdevRemains", cause, PERMIT)
        else:
            self._machine.unlink(definition)

    def check_permitted(
        self, defined: Iterable[Mdev], running: Iterable[Mdev], typed: Iterable[PciAddress]
    ) -> None:
        """Before anything is removed, so that a lack of rights leaves nothing half done."""
        for path in (
            *(f"{DEFINITIONS}/{mdev.parent}" for mdev in defined),
            *(f"{_folder(mdev)}/remove" for mdev in running),
            *map(_type_file, typed),
        ):
            self._machine.check_writable(path)

    def clear_vgpu_type(self, function: PciAddress) -> None:
        self._machine.write(_type_file(function), "0")


def _folder(mdev: Mdev) -> str:
    return f"{PCI_DEVICES}/{mdev.parent}/{mdev.uuid}"


def _create_file(mdev: Mdev) -> str:
    return f"{PCI_DEVICES}/{mdev.parent}/mdev_supported_types/{mdev.type}/create"


def _type_file(function: PciAddress) -> str:
    return f"{PCI_DEVICES}/{function}/nvidia/current_vgpu_type"
