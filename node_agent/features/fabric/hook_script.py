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
# Only a whole NVIDIA GPU can need a partition. Whatever is not as libvirt writes it may be one.
printf '%s' "$guest" | DEVICES={devices} awk -v RS='<' -F "'" '
  /^[a-z0-9]+:(commandline|override)/ {{ exit 1 }}
  /^hostdev[^>]* type=.(mdev|usb|scsi|scsi_host|storage|misc|net).[ >]/ {{ next }}
  /^hostdev/ {{ if (unproved++) exit 1 }}
  unproved && /^address domain=.0x[^ ]+ bus=.0x[^ ]+ slot=.0x[^ ]+ function=.0x[0-7].\\/>/ {{
    name = sprintf("%4s:%2s:%2s.%s", substr($2, 3), substr($4, 3), substr($6, 3), substr($8, 3))
    gsub(/ /, "0", name)
    folder = ENVIRON["DEVICES"] "/" name
    if ((getline vendor < (folder "/vendor")) <= 0) exit 1
    if (vendor ~ /10de/ && (getline vendor < (folder "/physfn/vendor")) <= 0) exit 1
    unproved = 0
  }}
  /^\\/hostdev/ && unproved {{ exit 1 }}
  END {{ if (unproved) exit 1 }}' 2>/dev/null && exit 0
# The running service is quicker. Whatever it has not done, the command does, or says why not.
printf '%s' "$guest" | curl -q --silent --fail --max-time 30 --noproxy '*' --unix-socket {socket} \\
  --header Expect: --data-binary @- "http://agent/v1/fabric/hook/$2" >/dev/null 2>&1 && exit 0
printf '%s' "$guest" | {command} fabric hook -- "$@"
"""


def render(command: Sequence[str], socket: str, devices: str) -> str:
    """Return the script. `command` runs the agent, and `devices` is sysfs's PCI folder."""
    return _SCRIPT.format(
        command=shlex.join(command), socket=shlex.quote(socket), devices=shlex.quote(devices)
    )
