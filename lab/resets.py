"""Plays the kernel's resets on a built host.

Each file that acts is a pipe that is kept full. So a write to it blocks until the stand-in has
acted, as a write to sysfs does.
"""

import contextlib
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from inotify_simple import INotify, flags

from lab import faults
from lab.sysfs import Sysfs

_PIPE_BYTES = 4096
_BAR0_BYTES = 16 << 20
BOOTED, CLEARED = 0x118234, 0x100B20
"""Where the cards from Turing to Ada have their flags."""


class Resets:
    """`done` lists each (address, method). `on_reset` runs during a reset, and may block it."""

    def __init__(self, host: Sysfs) -> None:
        self.host = host
        self.done: list[tuple[str, str]] = []
        self.on_reset: Callable[[str, str], object] = lambda address, method: None
        self.default_driver: str | None = None
        """The driver that takes a card which a rescan has found."""
        self._removed: list[Path] = []
        self._events = INotify()
        self._files: dict[int, tuple[int, Callable[[], None], threading.Lock]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self) -> Self:
        self._serve(self.host.root / "sys/bus/pci/rescan", self._rescan)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._events.close()
        for descriptor, *_rest in self._files.values():
            os.close(descriptor)

    def equip(self, address: str, methods: str = "flr bus", rom: bytes | None = None) -> None:
        """Give a function the files through which it is reset."""
        folder = self.host.path(address)
        self.host.write(folder, reset_method=methods, current_link_width=16)
        faults.count_errors(self.host, address)
        if rom:
            (folder / "rom").write_bytes(rom)
        self._serve(folder / "reset", lambda: self._reset(address, _first_method(folder)))
        self._serve(folder / "remove", lambda: self._remove(address))

    def equip_bridge(self, folder: Path) -> None:
        def reset_all() -> None:
            for each in sorted(folder.glob("0000:*.0")):
                self._reset(each.name, "bridge")

        self._serve(folder / "reset_subordinate", reset_all)

    def set_register(self, address: str, offset: int, value: int) -> None:
        descriptor = os.open(self.host.path(address) / "resource0", os.O_RDWR | os.O_CREAT)
        os.ftruncate(descriptor, _BAR0_BYTES)
        os.pwrite(descriptor, struct.pack("<I", value), offset)
        os.close(descriptor)

    def methods(self, address: str) -> list[str]:
        return [method for each, method in self.done if each == address]

    def _reset(self, address: str, method: str) -> None:
        self.done.append((address, method))
        self.on_reset(address, method)

    def _remove(self, address: str) -> None:
        self._removed.append(self.host.path(address))
        self.host.bind(address, None)
        self.host.write(address, driver_override="(null)")
        (self.host.devices / address).unlink()

    def _rescan(self) -> None:
        while self._removed:
            folder = self._removed.pop()
            self.host.bind(folder, self.default_driver)
            self.host.plug(folder)
            if folder.name.endswith(".0"):
                self._reset(folder.name, "rescan")

    def _serve(self, path: Path, act: Callable[[], None]) -> None:
        os.mkfifo(path)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.write(descriptor, bytes(_PIPE_BYTES))
        self._files[self._events.add_watch(path, flags.OPEN)] = descriptor, act, threading.Lock()

    def _follow(self) -> None:
        while not self._stopping.is_set():
            for event in self._events.read(timeout=20):
                if event.mask & flags.OPEN:
                    threading.Thread(
                        target=_answer, args=self._files[event.wd], daemon=True
                    ).start()


def _answer(descriptor: int, act: Callable[[], None], lock: threading.Lock) -> None:
    with lock, contextlib.suppress(OSError):
        act()
        os.read(descriptor, _PIPE_BYTES)
        if select.select([descriptor], [], [], 0.5)[0]:  # Else the writer has been killed.
            os.read(descriptor, _PIPE_BYTES)
        os.write(descriptor, bytes(_PIPE_BYTES))


def _first_method(folder: Path) -> str:
    return (folder / "reset_method").read_text().split()[0]
