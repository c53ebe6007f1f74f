"""Cards and whole hosts, built in a folder."""

import itertools
from pathlib import Path

from lab.sysfs import Profile, Sysfs

A2_PROFILES = (
    Profile("nvidia-745", "NVIDIA A2-2Q", 2048, 8),
    Profile("nvidia-746", "NVIDIA A2-4Q", 4096, 4),
    Profile("nvidia-747", "NVIDIA A2-8Q", 8192, 2),
)
T4_PROFILES = (
    Profile("nvidia-230", "GRID T4-1Q", 1024, 16),
    Profile("nvidia-232", "GRID T4-4Q", 4096, 4),
)
A100_MIG_PROFILES = (
    Profile("nvidia-474", "GRID A100-1-5C", 5120, 7),
    Profile("nvidia-475", "GRID A100-2-10C", 10240, 3),
)
L40S_TYPES = {1147: "NVIDIA L40S-1Q", 1150: "NVIDIA L40S-4Q", 1155: "NVIDIA L40S-24Q"}
MDEV = "5b1f0c7e-3a64-4d2b-9c58-0e6f7a1d2c90"


def empty_server(root: Path) -> Sysfs:
    """Two sockets, a NIC, a disk and a BMC's display, and no GPU."""
    host = Sysfs(root)
    host.add_machine("0-31", "32-63")
    host.add("0000:00:00.0", "8086:09a2", "060000")
    host.add("0000:01:00.0", "1a03:2000", "030000", driver="ast", boot_vga=1)
    host.add("0000:02:00.0", "15b3:101d", "020000", driver="mlx5_core")
    host.add("0000:03:00.0", "144d:a80a", "010802", driver="nvme")
    return host


def add_a2(host: Sysfs, address: str, vfs: int = 16) -> list[str]:
    """mdev types on VFs."""
    host.add(address, "10de:25b6", driver="nvidia", subsystem_device="0x157e")
    addresses = host.add_vfs(address, vfs)
    host.add_mdev_types(address, A2_PROFILES)
    return addresses


def add_t4(host: Sysfs, address: str) -> None:
    """mdev types on the card itself."""
    host.add(address, "10de:1eb8", driver="nvidia")
    host.add_mdev_types(address, T4_PROFILES)


def add_a100_on_mig(host: Sysfs, address: str, free: dict[str, int], minor: int | None = 0) -> None:
    """An A100 whose free MIG instances are counted by type. Without `minor`, /proc shows none."""
    host.add(address, "10de:20f1", driver="nvidia")
    vfs = host.add_vfs(address, 16)
    host.add_mdev_types(address, A100_MIG_PROFILES)
    for vf, profile in itertools.product(vfs, A100_MIG_PROFILES):
        folder = host.path(vf) / "mdev_supported_types" / profile.id
        host.write(folder, available_instances=min(1, free.get(profile.id, 0)))
    if minor is not None:
        driver = host.root / "proc/driver/nvidia"
        host.write(driver / "gpus" / address, information=f"Device Minor: \t {minor}")
        for number in range(sum(free.values())):
            host.write(driver / f"capabilities/gpu{minor}/mig/gi{number}", access="")


def add_l40s(host: Sysfs, address: str, vfs: int = 2) -> list[str]:
    """Vendor VFIO."""
    host.add(address, "10de:26b9", driver="nvidia")
    addresses = host.add_vfs(address, vfs)
    for vf in addresses:
        host.add_vendor_vfio(vf, L40S_TYPES)
    return addresses


def add_a100(host: Sysfs, address: str, plugged: bool = True) -> Path:
    """Ready to be passed through."""
    return host.add(address, "10de:20f1", driver="vfio-pci", numa=1, plugged=plugged)


def add_nameplate(
    host: Sysfs, address: str, driver: str, firmware: str, uuid: str = "", slot: str = ""
) -> None:
    """What NVIDIA's driver and the firmware's slot table say of a card."""
    host.write(host.root / "sys/module/nvidia", version=driver)
    lines = f"GPU UUID: \t {uuid or 'GPU-????'}\nVideo BIOS: \t {firmware}\nDevice Minor: \t 0"
    host.write(host.root / "proc/driver/nvidia/gpus" / address, information=lines)
    if slot:
        host.write(host.root / "sys/bus/pci/slots" / slot, address=address.partition(".")[0])


def add_ports(host: Sysfs, *bridges: str, ids: str = "10b5:8747") -> Path:
    """A root port and the bridges below it, each as bus:device. Returns the last one's folder."""
    folder = host.root / "sys/devices" / f"pci0000:{bridges[0][:2]}"
    for bridge in (f"0000:{each}.0" for each in bridges):
        if not (folder / bridge).exists():
            host.add(bridge, ids, "060400", driver="pcieport", under=folder)
        folder /= bridge
    return folder


def add_switched_cards(host: Sysfs, driver: str = "vfio-pci") -> Sysfs:
    """Six A100s, with every kind of PCIe link from the first to the others."""
    for bus, way in {
        "13": ("10:01", "11:00", "12:00"),
        "14": ("10:01", "11:00", "12:01"),
        "17": ("10:01", "11:00", "12:02", "15:00", "16:00"),
        "21": ("10:02",),
        "31": ("30:01",),
        "81": ("80:01",),
    }.items():
        host.add(
            f"0000:{bus}:00.0",
            "10de:20f1",
            driver=driver,
            numa=int(bus == "81"),
            under=add_ports(host, *way),
        )
    return host


def mixed_server(root: Path) -> Sysfs:
    """An A2 with one vGPU in being, and two A100s to pass through."""
    host = empty_server(root)
    vfs = add_a2(host, "0000:17:00.0")
    host.add_mdev(vfs[0], "nvidia-746", MDEV)
    add_a100(host, "0000:b1:00.0")
    add_a100(host, "0000:ca:00.0")
    return host


MIXED_TRAITS = frozenset(
    {
        *("CUSTOM_NVIDIA_A2", "CUSTOM_GPU_10DE_25B6", "CUSTOM_VGPU_CAPABLE"),
        *("CUSTOM_NVIDIA_A100_40GB", "CUSTOM_GPU_10DE_20F1", "CUSTOM_GPU_PASSTHROUGH_CAPABLE"),
    }
)
"""What the mixed server's root provider should have."""
