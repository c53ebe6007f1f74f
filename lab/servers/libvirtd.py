"""A real libvirtd with its QEMU driver, on a socket of its own and on loopback TCP.

It runs unprivileged, so that it leaves the machine's own libvirt and devices alone.
"""

import os
import pwd
import shutil
import tempfile
from pathlib import Path
from typing import Any

import libvirt

from lab.servers.base import Server

_PRIVATE_FOLDERS = """
mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=work none /etc
echo libvirt-qemu:x:64055:64055::/:/bin/false >>/etc/passwd
echo libvirt-qemu:x:64055: >>/etc/group
ip link set lo up
mount --bind run /run
mount -o remount,bind,ro /sys
for folder in /var/lib /var/log /var/cache /sys/fs/cgroup /sys/bus/pci; do
  mount -t tmpfs none $folder
done
"$@" & wait  # As the first process, this shell reaps the QEMUs that libvirtd has probed.
"""
_PLAIN_QEMU = """\
user = "root"
group = "root"
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
namespaces = []
"""


class Libvirtd(Server):
    _wrapper: tuple[str, ...] = ()

    def __init__(self) -> None:
        # A socket's path must be short, and another user must be able to reach it.
        super().__init__(Path(tempfile.mkdtemp(prefix="libvirtd-", dir="/tmp")))
        self.socket_uri = f"qemu+unix:///session?socket={self.folder}/libvirt/libvirt-sock"
        self.tcp_uri = f"qemu+tcp://127.0.0.1:{self.port}/session"
        self._identity: dict[str, Any] = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        (self.folder / "libvirtd.conf").write_text(
            'listen_tls = 0\nlisten_tcp = 1\nlisten_addr = "127.0.0.1"\n'
            f'tcp_port = "{self.port}"\nauth_tcp = "none"\n'
            'auth_unix_ro = "none"\nauth_unix_rw = "none"\n'
        )

    def start(self) -> None:
        daemon = shutil.which("libvirtd", path=f"{os.environ['PATH']}:/usr/sbin")
        if daemon is None:
            raise RuntimeError("libvirtd is missing. `./run test` installs it.")
        homes = ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME")
        env = dict.fromkeys(homes, str(self.folder)) | {"PATH": "/usr/sbin:/usr/bin"}
        command = (*self._wrapper, daemon, "--listen", "--config=libvirtd.conf")
        self._launch(*command, env=env, **self._identity)
        self._wait_until_up(self._is_up)

    def connect(self, uri: str | None = None) -> Any:
        return libvirt.open(uri or self.tcp_uri)

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def _is_up(self) -> bool:
        libvirt.registerErrorHandler(lambda *_: None, None)
        try:
            connection = self.connect()
        except libvirt.libvirtError:
            return False
        connection.getCapabilities()  # The first one probes QEMU, which takes seconds.
        connection.close()
        return True


class HookedLibvirtd(Libvirtd):
    """Only the system's libvirtd has hooks. It needs root, and is shut off from the machine."""

    def __init__(self, hook: str) -> None:
        super().__init__()
        self._identity = {}
        self._wrapper = ("unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc")
        self._wrapper += ("sh", "-ec", _PRIVATE_FOLDERS, "sh")
        self.socket_uri = f"qemu+unix:///system?socket={self.folder}/run/libvirt/libvirt-sock"
        for name in ("run", "work", "etc/libvirt/hooks/qemu.d"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "etc/libvirt/qemu.conf").write_text(_PLAIN_QEMU)
        (script := self.folder / "etc/libvirt/hooks/qemu.d/node-agent").write_text(hook)
        script.chmod(0o755)

    def connect(self, uri: str | None = None) -> Any:
        return super().connect(uri or self.socket_uri)
