"""The shell script that is installed as libvirt's hook for NVSwitch partitions."""

import shlex
from collections.abc import Sequence

_SCRIPT = """\
#!/bin/sh
# Activates a guest's NVSwitch partition before it starts, and releases it after it stops.
# Install it as /etc/libvirt/hooks/qemu.d/node-agent, executable, and restart libvirt.
case $2 in prepare | stopped | release) ;; *) exit 0 ;; esac
guest=$(cat)
case $guest in *"<hostdev"* | *vfio-pci*) ;; *) exit 0 ;; esac
# The running service is quicker. Whatever it has not done, the command does, or says why not.
printf '%s' "$guest" | curl -q --silent --fail --max-time 30 --noproxy '*' --unix-socket {socket} \\
  --header Expect: --data-binary @- "http://agent/v1/fabric/hook/$2" >/dev/null 2>&1 && exit 0
printf '%s' "$guest" | {command} fabric hook -- "$@"
"""


def render(command: Sequence[str], socket: str) -> str:
    """Return the script. `command` runs the agent with its configuration."""
    return _SCRIPT.format(command=shlex.join(command), socket=shlex.quote(socket))
