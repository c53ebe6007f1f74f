"""For stand-ins of the kernel, which find out by polling what has been written to its files."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def polling(act: Callable[[], None]) -> Iterator[None]:
    stopping = threading.Event()

    def run() -> None:
        while not stopping.wait(0.03):
            act()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def take(path: Path) -> str:
    if text := path.read_text().strip():
        path.write_text("")
    return text
