"""Builds a host's sysfs in a folder, laid out as the kernel lays it out."""

import itertools
import os
import shutil
import struct
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from node_agent.model.pci import PciAddress


@dataclass(frozen=True)
class Profile:
    """An mdev type."""

    id: str
    name: str
    framebuffer_mib: int
    max_instances: int


class Sysfs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.devices = root / "sys/bus/pci/devices"
        self._groups = root / "sys/kernel/iommu_groups"
        self._profiles: dict[str, Sequence[Profile]] = {}
        for folder in (self.devices, self._groups, root / "proc", root / "dev"):
            folder.mkdir(parents=True, exist_ok=True)

    def path(self, address: str) -> Path:
        return (self.devices / address).resolve()

    def write(self, path: Path | str, **attributes: object) -> None:
        folder = self.path(path) if isinstance(path, str) else path
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in attributes.items():
            # Renamed into place, since the kernel never shows half a value.
            (folder / ".draft").write_text(f"{value}\n")
            (folder / ".draft").rename(folder / name)

    def add_machine(self, *cpus_by_node: str, kernel: str = "6.12.0") -> None:
        self.write(self.root / "proc/sys/kernel", osrelease=kernel)
        for node, cpus in enumerate(cpus_by_node):
            self.write(self.root / f"sys/devices/system/node/node{node}", cpulist=cpus)

    def add(
        self,
        address: str,
        ids: str,
        pci_class: str = "030200",
        *,
        driver: str | None = None,
        numa: int = 0,
        group: int | bool = True,
        under: Path | None = None,
        plugged: bool = True,
        **attributes: object,
    ) -> Path:
        """`group` is a number, True for a new one, or False for no IOMMU."""
        vendor, product = ids.split(":")
        folder = (under or self.root / f"sys/devices/pci{address.rpartition(':')[0]}") / address
        values = {"class": f"0x{pci_class}", "vendor": f"0x{vendor}", "device": f"0x{product}"}
        self.write(folder, **values, numa_node=numa, driver_override="(null)")
        self.write(folder, **{"power_state": "D0", **attributes})
        header = struct.pack("<HH4xI", int(vendor, 16), int(product, 16), int(pci_class, 16) << 8)
        (folder / "config").write_bytes(header.ljust(64, b"\0"))
        if group is not False:
            self._join_group(folder, None if group is True else group)
        self.bind(folder, driver)
        if plugged:
            self.plug(folder)
        return folder

    def plug(self, folder: Path) -> None:
        _link(self.devices / folder.name, folder)

    def remove(self, address: str) -> None:
        folder = self.path(address)
        self.remove_vfs(address)
        (self.devices / address).unlink()
        self.bind(folder, None)
        self._leave_group(folder)
        (self.root / "sys/class/mdev_bus" / address).unlink(missing_ok=True)
        for mdev in folder.glob("*-*-*-*-*"):
            (self.root / "sys/bus/mdev/devices" / mdev.name).unlink()
            self._leave_group(mdev)
        shutil.rmtree(folder)

    def bind(self, device: Path | str, driver: str | None) -> None:
        folder = self.path(device) if isinstance(device, str) else device
        if (folder / "driver").is_symlink():
            (folder / "driver" / folder.name).unlink(missing_ok=True)
            (folder / "driver").unlink()
        if driver:
            home = self.root / "sys/bus/pci/drivers" / driver
            _link(home / folder.name, folder)
            _link(folder / "driver", home)
        if driver and driver.endswith("vfio-pci") and (folder / "iommu_group").exists():
            group = (folder / "iommu_group").resolve().name
            self.write(self.root / "dev/vfio", **{group: "", "vfio": ""})

    def add_vfs(
        self,
        address: str,
        count: int,
        product: str | None = None,
        group: int | bool = True,
        total: int | None = None,
    ) -> list[str]:
        """VFs are the PF's siblings, from function 4 on, and spill over into the next slots."""
        pf, first = self.path(address), PciAddress.parse(address)
        vendor, own_product, pci_class = (
            (pf / name).read_text().strip()[2:] for name in ("vendor", "device", "class")
        )
        driver = (pf / "driver").resolve().name if (pf / "driver").exists() else None
        # Before the links: whoever sees those may write the next count, which must not be lost.
        self.write(pf, sriov_totalvfs=total or count, sriov_numvfs=count)
        self.write(pf, sriov_vf_device=product or own_product)
        addresses = []
        for index in range(count):
            slot, function = divmod(first.slot * 8 + 4 + index, 8)
            addresses.append(str(PciAddress(first.domain, first.bus, slot, function)))
            vf = self.add(
                addresses[-1],
                f"{vendor}:{product or own_product}",
                pci_class,
                driver=driver,
                numa=int((pf / "numa_node").read_text()),
                group=group,
                under=pf.parent,
                plugged=False,
            )
            (vf / "config").write_bytes(b"\xff" * 4 + bytes(60))
            _link(vf / "physfn", pf)
            self.plug(vf)
            _link(pf / f"virtfn{index}", vf)
        return addresses

    def remove_vfs(self, address: str) -> None:
        links = list(self.path(address).glob("virtfn*"))
        if links:  # Before they go, for the reason that `add_vfs` gives.
            self.write(address, sriov_numvfs=0)
        for link in links:
            vf = link.resolve().name
            link.unlink()
            self.remove(vf)

    def add_mdev_types(self, address: str, profiles: Sequence[Profile]) -> None:
        """On the card's VFs if it has any, else on the card itself."""
        self._profiles[address] = profiles
        for parent in self._parents(address):
            for profile in profiles:
                self.write(
                    parent / "mdev_supported_types" / profile.id,
                    name=profile.name,
                    device_api="vfio-pci",
                    create="",
                    available_instances=0,
                    description=f"num_heads=4, frl_config=60, "
                    f"framebuffer={profile.framebuffer_mib}M, max_resolution=7680x4320, "
                    f"max_instance={profile.max_instances}",
                )
            _link(self.root / "sys/class/mdev_bus" / parent.name, parent)
        self._recount(address)

    def add_mdev(self, parent: str, kind: str, name: str | None = None) -> str:
        home = self.path(parent)
        folder = home / (name or str(uuid.uuid4()))
        self.write(folder.with_name(".mdev"), remove="")
        _link(folder.with_name(".mdev") / "mdev_type", home / "mdev_supported_types" / kind)
        folder.with_name(".mdev").rename(folder)
        _link(home / "mdev_supported_types" / kind / "devices" / folder.name, folder)
        _link(self.root / "sys/bus/mdev/devices" / folder.name, folder)
        self._join_group(folder, None)
        self.write(self.root / "dev/vfio", vfio="", **{(folder / "iommu_group").resolve().name: ""})
        self._recount((home / "physfn").resolve().name if (home / "physfn").exists() else parent)
        return folder.name

    def remove_mdev(self, name: str) -> None:
        link = self.root / "sys/bus/mdev/devices" / name
        folder, home = link.resolve(), link.resolve().parent
        (folder / "mdev_type/devices" / name).unlink()
        link.unlink()
        self._leave_group(folder)
        (folder / "mdev_type").rename(folder / ".gone")
        self._recount((home / "physfn").resolve().name if (home / "physfn").exists() else home.name)
        shutil.rmtree(folder.rename(folder.with_name(".mdev")))

    def add_vendor_vfio(self, vf: str, creatable: dict[int, str], current: int = 0) -> None:
        rows = [f"{number:<6}: {name}" for number, name in creatable.items() if not current]
        listing = "\n".join(("ID    : vGPU Name", *rows))
        self.write(
            self.path(vf) / "nvidia", creatable_vgpu_types=listing, current_vgpu_type=current
        )

    def _parents(self, address: str) -> list[Path]:
        pf = self.path(address)
        return [link.resolve() for link in pf.glob("virtfn*")] or [pf]

    def _recount(self, address: str) -> None:
        """As NVIDIA's driver does: one size to a card, and one mdev to a VF."""
        profiles = {profile.id: profile for profile in self._profiles[address]}
        held = {parent: list(parent.glob("*/mdev_type")) for parent in self._parents(address)}
        made = [profiles[link.resolve().name] for links in held.values() for link in links]
        for (parent, links), profile in itertools.product(held.items(), profiles.values()):
            fits = all(each.framebuffer_mib == profile.framebuffer_mib for each in made)
            free = profile.max_instances - len(made) if fits else 0
            if (parent / "physfn").exists():
                free = 0 if links else min(free, 1)
            self.write(parent / "mdev_supported_types" / profile.id, available_instances=free)

    def _join_group(self, folder: Path, number: int | None) -> None:
        if number is None:
            number = max(map(int, os.listdir(self._groups)), default=0) + 1
        _link(self._groups / str(number) / "devices" / folder.name, folder)
        _link(folder / "iommu_group", self._groups / str(number))

    def _leave_group(self, folder: Path) -> None:
        (folder / "iommu_group/devices" / folder.name).unlink(missing_ok=True)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
