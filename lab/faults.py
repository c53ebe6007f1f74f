"""Breaks and mends the cards of a built host, as sysfs and the kernel log would show it."""

import struct
import uuid

from lab.sysfs import Sysfs

_TOTALS = {"correctable": "COR", "nonfatal": "NONFATAL", "fatal": "FATAL"}


def fall_off_bus(host: Sysfs, address: str) -> None:
    _patch_config(host, address, 0, b"\xff" * 4)


def answer_again(host: Sysfs, address: str) -> None:
    ids = (int((host.path(address) / name).read_text(), 16) for name in ("vendor", "device"))
    _patch_config(host, address, 0, struct.pack("<HH", *ids))


def give_serial(host: Sysfs, address: str, serial: int) -> None:
    """The second extended capability, after AER."""
    _patch_config(host, address, 0x100, struct.pack("<I", 0x14810001))
    _patch_config(host, address, 0x148, struct.pack("<IQ", 0x00010003, serial))


def count_errors(host: Sysfs, address: str, **totals: int) -> None:
    for severity, name in _TOTALS.items():
        text = f"Undefined 0\nTOTAL_ERR_{name} {totals.get(severity, 0)}"
        host.write(address, **{f"aer_dev_{severity}": text})


def log(host: Sysfs, message: str) -> None:
    path = host.root / "dev/kmsg"
    position = len(path.read_bytes().splitlines()) if path.exists() else 0
    with path.open("a") as file:
        file.write(f"4,{position},{position + 1}000000,-;{message}\n")


def log_xid(host: Sysfs, address: str, xid: int, text: str = "pid=4242, name=python3") -> None:
    log(host, f"NVRM: Xid (PCI:{address.rpartition('.')[0]}): {xid}, {text}")


def boot(host: Sysfs) -> None:
    host.write(host.root / "proc/sys/kernel/random", boot_id=uuid.uuid4())
    (host.root / "dev/kmsg").write_text("")


def _patch_config(host: Sysfs, address: str, offset: int, data: bytes) -> None:
    with (host.path(address) / "config").open("r+b") as file:
        file.seek(offset)
        file.write(data)
