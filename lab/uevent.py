"""Sends what the kernel would, to one process's socket alone. Only root may."""

import socket
import sys

from node_agent.host.uevents import NETLINK_KOBJECT_UEVENT


def send(pid: int, subsystem: str = "pci", count: int = 1, device: str = "") -> None:
    fields = (f"change@/devices/lab/{device}", "ACTION=change", f"SUBSYSTEM={subsystem}", "")
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT) as sender:
        for _ in range(count):
            sender.sendto("\0".join(fields).encode(), (pid, 0))


if __name__ == "__main__":
    send(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])
