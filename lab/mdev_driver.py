"""Acts on writes to a built host's `create` and `remove` files, as an mdev driver does."""

import contextlib
from collections.abc import Callable, Iterator

from lab import kernel_files
from lab.sysfs import Sysfs


@contextlib.contextmanager
def running(
    host: Sysfs, on_create: Callable[[str], object] = lambda _: None
) -> Iterator[list[str]]:
    """Yields the UUIDs that have been created so far."""
    created: list[str] = []

    def act() -> None:
        for path in list(host.devices.glob("*/mdev_supported_types/*/create")):
            if uuid := kernel_files.take(path):
                created.append(uuid)
                on_create(uuid)
                host.add_mdev(path.parents[2].name, path.parent.name, uuid)
        for path in list(host.devices.glob("*/*/remove")):
            if kernel_files.take(path):
                host.remove_mdev(path.parent.name)

    with kernel_files.polling(act):
        yield created
