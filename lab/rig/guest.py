"""Runs the guest under software emulation. It can reach the lab's servers, and nothing else."""

import base64
import contextlib
import json
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab import paths
from lab.servers.base import Server
from lab.waiting import until

SERVERS = "10.0.2.100"
"""Where the guest finds the lab's servers, each on its own port."""

WITH_AUDIO, WITH_VFS = "0000:21:00.0", "0000:22:00.0"
SWITCHED, MDEV_PARENT, WITH_AER, HOT_PLUGGED = (f"0000:{bus}:00.0" for bus in (83, 84, 85, 86))
GPU_IDS = ("1234:1111", "1002:5046", "1af4:1050", "1b36:0010")
"""Three kinds of display, and an NVMe controller for its VFs."""

_KERNEL_ARGUMENTS = (
    "console=ttyS0 intel_iommu=on iommu=pt quiet mitigations=off modprobe.blacklist=nvme"
)
_DEVICES = (
    "intel-iommu,intremap=on,caching-mode=on",
    *("virtio-blk-pci,drive=disk,bus=pcie.0", "virtio-blk-pci,drive=image,bus=pcie.0"),
    *("virtio-net-pci,netdev=net,bus=pcie.0,romfile=", "virtio-serial-pci,bus=pcie.0"),
    "virtserialport,chardev=commands,name=org.qemu.guest_agent.0",
    "pxb-pcie,id=node0,bus_nr=32,numa_node=0,bus=pcie.0",
    "pxb-pcie,id=node1,bus_nr=128,numa_node=1,bus=pcie.0",
    *(f"pcie-root-port,id=port{n},bus=node{int(n > 1)},chassis={n + 1}" for n in range(5)),
    "bochs-display,bus=port0,addr=0.0,multifunction=on,romfile=",
    "ich9-intel-hda,bus=port0,addr=0.1",
    "nvme-subsys,id=subsystem",
    "nvme,bus=port1,serial=1,subsys=subsystem,sriov_max_vfs=2,sriov_vq_flexible=4,sriov_vi_flexible=2",
    "x3130-upstream,id=switch,bus=port2",
    *(f"xio3130-downstream,id=down{n},bus=switch,chassis={n + 7}" for n in range(2)),
    *("secondary-vga,bus=down0", "ati-vga,bus=down1,romfile="),
    "virtio-gpu-pci,id=aer,bus=port3,aer=on",
)
_SLOW_SECONDS = 300


class Guest(Server):
    def __init__(self, image: Path, ports: Mapping[int, int]) -> None:
        """`image` becomes /dev/vdb. `ports` maps the guest's view to this machine's."""
        super().__init__(Path(tempfile.mkdtemp(prefix="rig-", dir="/tmp")))  # For short sockets.
        self._image = image
        self._ports = ports

    def start(self) -> None:
        forwards = "".join(
            f",guestfwd=tcp:{SERVERS}:{inside}-cmd:socat - TCP:127.0.0.1:{outside}"
            for inside, outside in self._ports.items()
        )
        options = [
            # With a thread for each CPU, QEMU before 8.1 can run code that the kernel has since
            # patched, and the guest panics with "Oops: int3".
            ("accel", "tcg,thread=single"),
            *(("machine", "q35,kernel-irqchip=split"), ("cpu", "Nehalem")),
            *(("smp", "2,sockets=2"), ("m", "2048"), ("display", "none")),
            *(("serial", "file:console.log"), ("qmp", "unix:monitor,server=on,wait=off")),
            ("global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"),
            *(("kernel", f"{paths.RIG}/vmlinuz"), ("initrd", f"{paths.RIG}/initrd")),
            ("append", _KERNEL_ARGUMENTS),
            *(("object", f"memory-backend-ram,id=memory{n},size=1G") for n in range(2)),
            *(("numa", f"node,nodeid={n},cpus={n},memdev=memory{n}") for n in range(2)),
            ("drive", f"id=disk,file={paths.RIG}/disk.img,format=raw,if=none,snapshot=on"),
            ("drive", f"id=image,file={self._image},format=raw,if=none,readonly=on"),
            ("netdev", f"user,id=net,restrict=on,ipv6=off{forwards}"),
            ("chardev", "socket,id=commands,path=commands,server=on,wait=off"),
            *(("device", device) for device in _DEVICES),
        ]
        words = (word for name, value in options for word in (f"-{name}", value))
        self._launch("qemu-system-x86_64", "-nodefaults", *words)
        # The guest's tests take the longest and have only one thread, so it gets a core first.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PGRP, self._processes[0].pid, -5)
        self._wait_until_up(lambda: (self.folder / "commands").exists())
        until(self._boot_id, _SLOW_SECONDS, pause=1)

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def run(self, script: str, stdin: str = "", check: bool = True) -> tuple[int, str]:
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

        done = until(result, _SLOW_SECONDS, pause=0.1)
        out, errors = (base64.b64decode(done.get(f"{n}-data", "")).decode() for n in ("out", "err"))
        status = done.get("exitcode", 128)
        if status and check:
            raise RuntimeError(f"`{script}` ended with status {status}:\n{out}{errors}")
        return status, out + errors * bool(status)

    def output(self, script: str, stdin: str = "") -> str:
        return self.run(script, stdin)[1].strip()

    def monitor(self, command: str, **arguments: object) -> Any:
        return self._converse("monitor", ("qmp_capabilities", {}), (command, arguments))

    def reboot(self) -> None:
        before = self._boot_id()
        self.run("systemctl reboot --no-block --when=+1s")
        until(lambda: self._boot_id() not in (None, before), _SLOW_SECONDS, pause=1)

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
