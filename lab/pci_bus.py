"""Acts on writes to a built host's `unbind` and `drivers_probe`, as the kernel's PCI bus does."""

import contextlib
from collections.abc import Collection, Iterator

from lab import kernel_files
from lab.sysfs import Sysfs


@contextlib.contextmanager
def running(host: Sysfs, refusing: Collection[tuple[str, str]] = ()) -> Iterator[None]:
    """`refusing` are pairs of an address, and a driver whose probe fails for it."""
    bus = host.root / "sys/bus/pci"
    host.write(bus, drivers_probe="")
    for driver in {*(path.name for path in (bus / "drivers").iterdir()), "vfio-pci"}:
        host.write(bus / "drivers" / driver, unbind="")

    def act() -> None:
        for path in bus.glob("drivers/*/unbind"):
            if path.is_file() and (address := kernel_files.take(path)):
                host.bind(address, None)
        if address := kernel_files.take(bus / "drivers_probe"):
            driver = (host.path(address) / "driver_override").read_text().strip()
            if (address, driver) not in refusing:
                host.bind(address, driver)

    with kernel_files.polling(act):
        yield
