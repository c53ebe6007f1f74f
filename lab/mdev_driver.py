"""Acts on writes to a built host's `create` and `remove` files, as an mdev driver does."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from lab.sysfs import Sysfs


@contextlib.contextmanager
def running(
    host: Sysfs, on_create: Callable[[str], object] = lambda _: None
) -> Iterator[list[str]]:
    """Yields the UUIDs that have been created so far."""
    created: list[str] = []
    stopping = threading.Event()

    def act() -> None:
        while not stopping.wait(0.02):
            for path in list(host.devices.glob("*/mdev_supported_types/*/create")):
                if uuid := _take(path):
                    created.append(uuid)
                    on_create(uuid)
                    host.add_mdev(path.parents[2].name, path.parent.name, uuid)
            for path in list(host.devices.glob("*/*/remove")):
                if _take(path):
                    host.remove_mdev(path.parent.name)

    thread = threading.Thread(target=act)
    thread.start()
    try:
        yield created
    finally:
        stopping.set()
        thread.join()


def _take(path: Path) -> str:
    if text := path.read_text().strip():
        path.write_text("")
    return text
