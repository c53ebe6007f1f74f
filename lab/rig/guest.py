"""Runs the guest under software emulation. It can reach the lab's servers, and nothing else."""

import base64
import contextlib
import json
import os
import shlex
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lab import paths
from lab.servers.base import Server
from lab.waiting import until

T = TypeVar("T")

SERVERS = "10.0.2.100"
"""Where the guest finds the lab's servers, each on its own port."""

_KERNEL_ARGUMENTS = (
    "console=ttyS0 intel_iommu=on iommu=pt quiet mitigations=off modprobe.blacklist=nvme,igbvf",
    # Under load, the kernel's check of its timer fails, and it panics.
    "no_timer_check",
    # QEMU can then use its translations of a library again, in the next process.
    "norandmaps",
)
_BOARD = (
    "intel-iommu,intremap=on,caching-mode=on",
    *("virtio-blk-pci,drive=disk,bus=pcie.0", "virtio-net-pci,netdev=net,bus=pcie.0,romfile="),
    "virtio-serial-pci,bus=pcie.0",
    "virtserialport,chardev=commands,name=org.qemu.guest_agent.0",
    "pxb-pcie,id=node0,bus_nr=32,numa_node=0,bus=pcie.0",
    "pxb-pcie,id=node1,bus_nr=128,numa_node=1,bus=pcie.0",
    *(f"pcie-root-port,id=port{n},bus=node{int(n > 1)},chassis={n + 1}" for n in range(6)),
)
_BOOT_SECONDS, _SLOW_SECONDS = 240, 600


@dataclass(frozen=True)
class Hardware:
    """What a guest has beside its board. That has two PCIe ports on NUMA node 0, and four on 1."""

    name: str
    cards: Sequence[str]
    """Each is the value of a `-device`, in one of port0 to port5."""
    disks: Sequence[Path]
    """They are read-only, and become /dev/vdb and so on."""
    memory_gib: int = 2
    has_two_threads: bool = False
    """That is quicker, but now and then a processor loses its interrupts during the boot."""


class Guest(Server):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="rig-", dir="/tmp")))  # For short sockets.
        self.hardware = hardware
        self.reaches: dict[tuple[str, int], int] = {}
        """The port on this machine's loopback behind each address that the guest may call."""
        self.serves: dict[int, int] = {}
        """The port on this machine's loopback that leads to each of the guest's own."""

    def start(self) -> None:
        self.power_on()
        self.wait_for_boot()

    def power_on(self) -> None:
        qemu = paths.RIG / "qemu"
        self._launch(
            *(f"{qemu}/lib/ld-linux-x86-64.so.2", "--library-path", f"{qemu}/lib"),
            *(f"{qemu}/qemu-system-x86_64", "-L", f"{qemu}/firmware", "-nodefaults"),
            *(word for name, value in self._options() for word in (f"-{name}", value)),
            env={"QEMU_MODULE_DIR": str(qemu)},
        )
        # The guests' tests take the longest, so they get a core first.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PGRP, self._processes[0].pid, -5)
        self._wait_until_up(lambda: (self.folder / "commands").exists())

    def wait_for_boot(self, after: str | None = None) -> None:
        """Wait for a boot whose id is not `after`, and reset a guest whose boot hangs."""

        def has_booted() -> bool:
            return self._boot_id() not in (None, after)

        try:
            until(has_booted, _BOOT_SECONDS, pause=1)
        except TimeoutError:
            self.monitor("system_reset")
            until(has_booted, _SLOW_SECONDS, pause=1)

    def _options(self) -> list[tuple[str, str]]:
        hardware = self.hardware
        network = ["user,id=net,restrict=on,ipv6=off"]
        for (address, inside), outside in self.reaches.items():
            network.append(f"guestfwd=tcp:{address}:{inside}-cmd:socat - TCP:127.0.0.1:{outside}")
        for inside, outside in self.serves.items():
            network.append(f"hostfwd=tcp:127.0.0.1:{outside}-:{inside}")
        threads = "multi" if hardware.has_two_threads else "single"
        node_mib = hardware.memory_gib * 512
        disks = list(enumerate(hardware.disks))
        return [
            # Where /dev/kvm exists it may still not work, as on a machine that is itself a guest.
            ("accel", f"tcg,thread={threads}"),
            *(("machine", "q35,kernel-irqchip=split"), ("cpu", "Nehalem")),
            *(("smp", "2,sockets=2"), ("m", f"{hardware.memory_gib}G"), ("display", "none")),
            *(("serial", "file:console.log"), ("qmp", "unix:monitor,server=on,wait=off")),
            ("global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"),
            *(("kernel", f"{paths.RIG}/vmlinuz"), ("initrd", f"{paths.RIG}/initrd")),
            ("append", " ".join((*_KERNEL_ARGUMENTS, f"systemd.hostname={hardware.name}"))),
            *(("object", f"memory-backend-ram,id=memory{n},size={node_mib}M") for n in range(2)),
            *(("numa", f"node,nodeid={n},cpus={n},memdev=memory{n}") for n in range(2)),
            ("drive", f"id=disk,file={paths.RIG}/disk.img,format=raw,if=none,snapshot=on"),
            *(
                ("drive", f"id=d{n},file={path},format=raw,if=none,readonly=on")
                for n, path in disks
            ),
            ("netdev", ",".join(network)),
            ("chardev", "socket,id=commands,path=commands,server=on,wait=off"),
            *(("device", device) for device in _BOARD),
            *(("device", f"virtio-blk-pci,drive=d{n},bus=pcie.0") for n, _ in disks),
            *(("device", card) for card in hardware.cards),
        ]

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def run(
        self, script: str, stdin: str = "", check: bool = True, timeout: float = _SLOW_SECONDS
    ) -> tuple[int, str]:
        """In bash, as root. Returns the status, and standard output; on a failure errors too."""
        started = self._ask(
            "guest-exec",
            path="/bin/bash",
            arg=["-ec", script],
            **{"input-data": base64.b64encode(stdin.encode()).decode(), "capture-output": True},
        )

        began = time.monotonic()

        def result() -> Any:
            # Each question takes the emulated processor from the command.
            time.sleep(min((time.monotonic() - began) / 8, 1))
            status = self._ask("guest-exec-status", pid=started["pid"])
            return status if status["exited"] else None

        done = until(result, timeout, pause=0.1)
        out, errors = (base64.b64decode(done.get(f"{n}-data", "")).decode() for n in ("out", "err"))
        status = done.get("exitcode", 128)
        if status and check:
            raise RuntimeError(f"`{script}` ended with status {status}:\n{out}{errors}")
        return status, out + errors * bool(status)

    def output(self, script: str, stdin: str = "") -> str:
        return self.run(script, stdin)[1].strip()

    def write(self, path: str, text: str) -> None:
        """Write a file that only root may read."""
        self.run(f"install -D -m 600 /dev/stdin {shlex.quote(path)}", text)

    def wait(self, probe: Callable[[], T | None], timeout: float = 180) -> T:
        """Wait until the probe is true. A timeout's error has the end of the agent's log."""

        def unhurried() -> T | None:
            # A probe that runs in the guest takes its emulated processors from the agent.
            began = time.monotonic()
            if not (result := probe()):
                time.sleep(min(3 * (time.monotonic() - began), 4))
            return result

        try:
            return until(unhurried, timeout, pause=0.3)
        except TimeoutError as error:
            error.add_note(self.output("journalctl -u node-agent -n 40 -o cat"))
            raise

    def monitor(self, command: str, **arguments: object) -> Any:
        return self._converse("monitor", ("qmp_capabilities", {}), (command, arguments))

    def reboot(self) -> None:
        before = self._boot_id()
        self.run("systemctl reboot --no-block --when=+1s")
        self.wait_for_boot(after=before)

    def _boot_id(self) -> str | None:
        try:
            self._converse("commands", ("guest-ping", {}), timeout=2)
            return self.output("cat /proc/sys/kernel/random/boot_id")
        except (OSError, RuntimeError):
            return None

    def _ask(self, command: str, **arguments: object) -> Any:
        try:
            return self._converse("commands", (command, arguments))
        except TimeoutError as error:
            console = (self.folder / "console.log").read_text(errors="replace")
            error.add_note(f"The guest does not answer. Its console ends:\n{console[-8000:]}")
            raise

    def _converse(self, name: str, *requests: tuple[str, Any], timeout: float = 20) -> Any:
        """Replies are matched by id: events come between them, and so can late ones."""
        with socket.socket(socket.AF_UNIX) as channel, channel.makefile("rw") as stream:
            channel.settimeout(timeout)
            channel.connect(str(self.folder / name))
            for command, arguments in requests:
                mark = uuid.uuid4().hex
                print(
                    json.dumps({"execute": command, "arguments": arguments, "id": mark}),
                    file=stream,
                    flush=True,
                )
                reply = json.loads(next((line for line in stream if mark in line), "{}"))
                if "return" not in reply:
                    raise RuntimeError(f"{command}: {reply}")
        return reply["return"]
