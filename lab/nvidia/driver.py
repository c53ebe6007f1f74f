"""Plays the kernel and NVIDIA's driver on a built host, and answers the two programs."""

import contextlib
import functools
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Self

from inotify_simple import INotify, flags

from lab import kernel_files
from lab.nvidia import nvml, smi
from lab.nvidia.cards import MODELS, Card
from lab.nvidia.mig import Mig
from lab.sysfs import Sysfs

_PROGRAM = """\
#!{python} -IS
import _socket, sys
channel = _socket.socket(_socket.AF_UNIX)
channel.connect({socket!r})
channel.sendall("\\n".join(sys.argv).encode())
channel.shutdown(_socket.SHUT_WR)
reply = b"".join(iter(lambda: channel.recv(65536), b""))
sys.stdout.buffer.write(reply[1:])
sys.exit(reply[0])
"""
_DRIVERS = ("nvidia", "vfio-pci", "pci-pf-stub", "xe")
_FLEX_VFS = 7


class Driver:
    """`faults` counts how often each (name, address) is still to happen.

    sriov-manage can be "busy", "silent", "cut" short, too "early" or "hang". nvidia-smi can find
    the card "in-use", take "no-starts", give "no-list" of types, or tell "lies".

    With `library`, which is the lab's NVML, NVIDIA's own nvidia-smi does all that is about MIG.
    """

    def __init__(self, host: Sysfs, library: Path | None = None) -> None:
        self._library = library
        self.host = host
        self.cards: dict[str, Card] = {}
        self.faults: Counter[tuple[str, str]] = Counter()
        self.calls: list[str] = []
        self.effects = 0
        self.after_effect: Callable[[], None] = lambda: None
        self.is_loaded = True
        self._folder = Path(tempfile.mkdtemp(prefix="nvidia-", dir="/tmp"))  # For a short socket.
        self._lock = threading.RLock()
        self._events = INotify()
        self._watched: dict[int, Path] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=each) for each in (self._serve, self._follow)]

    @property
    def options(self) -> dict[str, object]:
        return {
            "sriov_manage": self._folder / "sriov-manage",
            "nvidia_smi": self._folder / "nvidia-smi",
        }

    def __enter__(self) -> Self:
        self._listener.bind(str(self._folder / "socket"))
        self._listener.listen(32)
        for name in ("sriov-manage", "nvidia-smi"):
            text = _PROGRAM.format(python=sys.executable, socket=str(self._folder / "socket"))
            (self._folder / name).write_text(text)
            (self._folder / name).chmod(0o755)
        bus = self.host.root / "sys/bus/pci"
        self.host.write(bus, drivers_probe="")
        self._watch(bus)
        for name in _DRIVERS:
            self.host.write(bus / "drivers" / name, unbind="")
            self._watch(bus / "drivers" / name)
        for each in self._threads:
            each.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in self._threads:
            each.join()
        self._listener.close()
        self._events.close()
        shutil.rmtree(self._folder)

    def add(self, address: str, model: str) -> Card:
        """Add a bare card."""
        self.cards[address] = card = Card(address, MODELS[model])
        self.host.add(address, card.model.ids, sriov_totalvfs=card.model.vfs, sriov_numvfs=0)
        if card.model.subsystem:
            self.host.write(
                address, subsystem_vendor="0x10de", subsystem_device=card.model.subsystem
            )
        self._bind(address, "nvidia")
        return card

    def add_flex(self, address: str) -> None:
        """Add an Intel card, whose VFs are set through sriov_numvfs."""
        self.host.add(address, "8086:56c0", "038000", driver="xe")
        self.host.write(address, sriov_totalvfs=_FLEX_VFS, sriov_numvfs=0)
        self._watch(self.host.path(address))

    def reboot(self, with_driver: bool = True) -> None:
        with self._lock:
            for address in [
                each.name for each in self.host.devices.glob("*") if (each / "virtfn0").exists()
            ]:
                self.host.remove_vfs(address)
            for card in self.cards.values():
                self._bind(card.address, None)
                self.host.write(card.address, driver_override="(null)")
                card.vfs, card.vgpus = [], {}
                card.mig = card.pending = card.pending and card.model.needs_reset
            self.is_loaded = False
            if with_driver:
                self.load()
            else:
                shutil.rmtree(self.host.root / "sys/bus/pci/drivers/nvidia")

    def load(self) -> None:
        with self._lock:
            self.host.write(folder := self.host.root / "sys/bus/pci/drivers/nvidia", unbind="")
            self._watch(folder)
            for address in self.cards:
                self._bind(address, "nvidia")
            self.is_loaded = True

    def vgpus(self, address: str) -> dict[str, int]:
        with self._lock:
            return Counter(each.name.split()[-1] for each in self.cards[address].vgpus.values())

    def instances(self, address: str) -> dict[str, int]:
        return Counter(each.profile.name for each in self.cards[address].instances.values())

    def driver_of(self, address: str) -> str | None:
        link = self.host.path(address) / "driver"
        return link.resolve().name if link.is_symlink() else None

    def settle(self) -> None:
        """Wait until what has been written so far has been acted on."""
        marker = self.host.root / "sys/bus/pci/settled"
        marker.write_text("")
        while marker.exists():
            time.sleep(0.002)

    def _bind(self, address: str, driver: str | None) -> None:
        card, folder = self.cards.get(address), self.host.path(address)
        if card and not card.model.on_vfs:
            for name in list(card.vgpus):
                self._remove_mdev(card, name)
            shutil.rmtree(folder / "mdev_supported_types", ignore_errors=True)
            (self.host.root / "sys/class/mdev_bus" / address).unlink(missing_ok=True)
        if card:
            card.instances, card.mixes = {}, False
        if card and not card.model.on_vfs and driver == "nvidia":
            self._add_types(card)
        self.host.bind(address, driver)

    def _add_types(self, card: Card) -> None:
        if card.model.vendor_vfio:
            for vf in card.vfs:
                self.host.add_vendor_vfio(vf, {})
                self._watch(self.host.path(vf) / "nvidia")
        else:
            self.host.add_mdev_types(card.address, card.model.types)
            for parent in card.vfs or [card.address]:
                for kind in card.model.types:
                    self._watch(self.host.path(parent) / "mdev_supported_types" / kind.id)
        self._show_room(card)

    def _show_room(self, card: Card) -> None:
        rooms = {kind: card.room_for(kind) for kind in card.model.types}
        for vf in card.vfs:
            folder = self.host.path(vf)
            if (folder / "nvidia").exists():
                rows = (
                    f"{k.id:<6}: {k.name}" for k, n in rooms.items() if n and vf not in card.vgpus
                )
                text = "\n".join(("ID    : vGPU Name", *rows))
                if (folder / "nvidia/creatable_vgpu_types").read_text() != f"{text}\n":
                    self.host.write(folder / "nvidia", creatable_vgpu_types=text)
            elif card.model.profiles and (folder / "mdev_supported_types").exists():
                is_free = not any(folder.glob("*/mdev_type"))
                for kind, room in rooms.items():
                    available = int(is_free and room > 0)
                    self.host.write(
                        folder / "mdev_supported_types" / kind.id, available_instances=available
                    )

    def _has_fault(self, name: str, address: str) -> bool:
        if self.faults[name, address] <= 0:
            return False
        self.faults[name, address] -= 1
        return True

    def _took_effect(self) -> None:
        self.effects += 1
        self.after_effect()

    def _serve(self) -> None:
        hanging = []
        with contextlib.suppress(OSError):
            while channel := self._listener.accept()[0]:
                with channel.makefile() as stream:
                    program, *words = stream.read().split("\n")
                with self._lock:
                    self.calls.append(" ".join((Path(program).name, *words)))
                    run = self._smi if program.endswith("smi") else self._sriov_manage
                    answer = run(words)
                if answer is None:
                    hanging.append(channel)
                    continue
                with channel, contextlib.suppress(OSError):
                    channel.sendall(bytes([answer[0]]) + answer[1].encode() + b"\n")
        for channel in hanging:
            channel.close()

    def _smi(self, words: list[str]) -> smi.Answer | None:
        if not self.is_loaded:
            return (
                9,
                "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
            )
        at = words.index("-i")
        address, rest = words[at + 1], words[:at] + words[at + 2 :]
        if address not in self.cards or self.driver_of(address) != "nvidia":
            return smi.NOT_FOUND, "No devices were found"
        card = self.cards[address]
        before = repr(card)
        has_fault = functools.partial(self._has_fault, address=address)
        will_lie = "-cgi" in rest and self.faults["lies", address] > 0
        if self._library and nvml.can_answer(rest) and not will_lie:
            answer = nvml.run_nvidia_smi(self._library, Mig(card, has_fault), rest)
        else:
            answer = smi.answer(card, rest, has_fault)
        if repr(card) != before:
            self._show_room(card)
            self._took_effect()
        return answer

    def _sriov_manage(self, words: list[str]) -> smi.Answer | None:
        flag, address = words
        card = self.cards[address]
        if self.driver_of(address) != "nvidia" or not card.model.on_vfs:
            return 1, f"{address} is not bound to the nvidia driver, or has no SR-IOV mode."
        if card.vgpus or self._has_fault("busy", address):
            return 1, f"Cannot obtain unbindLock for {address}"
        if self._has_fault("hang", address):
            return None
        if self._has_fault("silent", address) or bool(card.vfs) == (flag == "-e"):
            return 0, f"Enabling VFs on {address}"
        self._bind(address, "pci-pf-stub")
        if self._has_fault("cut", address):
            return 137, ""
        self.host.remove_vfs(address)
        self._bind(address, "nvidia")
        card.vfs = self.host.add_vfs(address, card.model.vfs) if flag == "-e" else []
        if card.vfs and not self._has_fault("early", address):
            self._add_types(card)
        self._took_effect()
        return 0, f"{'En' if card.vfs else 'Dis'}abling VFs on {address}"

    def _watch(self, folder: Path) -> None:
        self._watched[self._events.add_watch(folder, flags.CLOSE_WRITE)] = folder

    def _follow(self) -> None:
        while not self._stopping.is_set():
            found = [self._watched[e.wd] / e.name for e in self._events.read(50) if e.name]
            with self._lock:
                cards = {}
                for path in (each for each in found if each.name[0] != "." and each.exists()):
                    if card := self._written(path):
                        cards[card.address] = card
                for card in cards.values():
                    self._show_room(card)

    def _written(self, path: Path) -> Card | None:
        """Act on a write, and return the card whose vGPUs it has changed."""
        if path.name == "settled":
            path.unlink()
        elif path.name == "current_vgpu_type":
            return self._set_type(path.parents[1].name, path.read_text().strip())
        elif path.name == "sriov_numvfs":
            self._set_vfs(path.parent.name, path.read_text().strip())
        elif path.name in ("create", "remove", "unbind", "drivers_probe") and (
            text := kernel_files.take(path)
        ):
            if path.name in ("create", "remove"):
                return self._change_mdev(path, text)
            override = (self.host.path(text) / "driver_override").read_text().strip()
            self._bind(text, None if path.name == "unbind" else override)
            self._took_effect()
        return None

    def _card_of(self, function: str) -> Card:
        return next(each for each in self.cards.values() if function in (each.address, *each.vfs))

    def _set_type(self, vf: str, number: str) -> Card:
        card = self._card_of(vf)
        kind = next((each for each in card.model.types if each.id == number), None)
        if number == "0":
            card.vgpus.pop(vf, None)
        elif kind and vf not in card.vgpus and card.room_for(kind):
            card.vgpus[vf] = kind
        elif number:
            current = card.vgpus[vf].id if vf in card.vgpus else 0
            self.host.write(self.host.path(vf) / "nvidia", current_vgpu_type=current)
        self._took_effect()
        return card

    def _set_vfs(self, address: str, count: str) -> None:
        present = len(list(self.host.path(address).glob("virtfn*")))
        if count == "0":
            self.host.remove_vfs(address)
        elif count and present:  # The kernel answers EBUSY.
            self.host.write(address, sriov_numvfs=present)
        elif count:
            self.host.add_vfs(address, int(count), total=_FLEX_VFS)
        self._took_effect()

    def _change_mdev(self, path: Path, text: str) -> Card:
        parent = path.parents[1 if path.name == "remove" else 2]
        card = self._card_of(parent.name)
        if path.name == "remove":
            self._remove_mdev(card, path.parent.name)
        else:
            kind = next(each for each in card.model.types if each.id == path.parent.name)
            if card.room_for(kind) and not (card.vfs and any(parent.glob("*/mdev_type"))):
                card.vgpus[text] = kind
                self.host.add_mdev(parent.name, kind.id, text)
                self._watch(parent / text)
                self._written(parent / text / "remove")  # It may have come before the watch.
        self._took_effect()
        return card

    def _remove_mdev(self, card: Card, name: str) -> None:
        del card.vgpus[name]
        self.host.remove_mdev(name)
