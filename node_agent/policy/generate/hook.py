"""libvirt's hook for NVSwitch partitions."""

import shlex
from collections.abc import Sequence

_SCRIPT = """\
#!/bin/sh
# Activates a guest's NVSwitch partition before it starts, and releases it after it stops.
# Install it as /etc/libvirt/hooks/qemu.d/node-agent, executable, and restart libvirt.
case $2 in prepare | stopped | release) ;; *) exit 0 ;; esac
guest=$(cat)
case $guest in *"<hostdev"* | *vfio-pci*) ;; *) exit 0 ;; esac
printf '%s' "$guest" | {command} fabric hook -- "$@"
"""


def render(command: Sequence[str]) -> str:
    """`command` runs the agent with its configuration."""
    return _SCRIPT.format(command=shlex.join(command))
