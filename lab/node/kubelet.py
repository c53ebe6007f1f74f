"""A kubelet and its containerd. They reach the lab's API server, and nothing else."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lab import paths
from lab.node import image
from lab.servers.base import Server
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until

_CONTAINERD = """\
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "{folder}/cni"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
}


class Kubelet(Server):
    def __init__(self, name: str, cluster: Kubernetes, nodes: Iterable[str]) -> None:
        """`nodes` are the paths under /dev that its pods can be given."""
        super().__init__(Path(tempfile.mkdtemp(prefix="node-", dir="/tmp")))  # For short sockets.
        self.name = name
        self._cluster = cluster
        self.settings = {
            "directory": self.folder / "kubelet/device-plugins",
            "pod_resources_socket": self.folder / "kubelet/pod-resources/kubelet.sock",
        }
        """For the agent's [kubelet] group."""
        # Pods use the node's network, but the node is Ready only with some configuration.
        network = {"cniVersion": "0.3.1", "name": "none", "type": "loopback"}
        for path, text in {
            "cni/none.conf": json.dumps(network),
            "containerd.toml": _CONTAINERD.format(folder=self.folder, image=image.NAME),
            "kubelet.json": json.dumps(_KUBELET),
            "kubeconfig": cluster.admin_kubeconfig.read_text(),
            "nodes": "".join(f"{each}\n" for each in nodes),
        }.items():
            (self.folder / path).parent.mkdir(exist_ok=True)
            (self.folder / path).write_text(text)
        (self.folder / "kubelet").mkdir()
        image.write(self.folder / "image.tar")

    def start(self) -> None:
        if os.geteuid():
            raise RuntimeError("A kubelet and its plugins need root. Run the system tests as root.")
        port = self._cluster.port
        self._launch("socat", "UNIX-LISTEN:api.sock,fork", f"TCP:127.0.0.1:{port}")
        folders = (paths.CONTAINERD / "usr/bin", paths.CONTAINERD / "usr/sbin")
        programs = ":".join(map(str, (*folders, paths.KUBERNETES / "bin")))
        script = str(paths.PROJECT / "lab/node/enter.sh")
        self._launch(script, programs, self.name, str(port), stdin=subprocess.PIPE)

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            conditions = self.node()["status"]["conditions"]
            return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

        path = f"/api/v1/nodes/{self.name}"
        self._wait_until_up(lambda: self._cluster.answers(path) and is_ready())
        # No controller manager runs that would.
        self._cluster.merge(path, {"spec": {"taints": None}})

    def restart(self) -> None:
        """The kubelet alone. Its pods go on running."""
        self._tell(b"\n")

    @contextlib.contextmanager
    def rebooting(self) -> Iterator[None]:
        """End the kubelet and every container, and start the kubelet again after the block."""
        self._tell(b"halt\n")
        until((self.folder / "halted").exists)
        (self.folder / "halted").unlink()
        try:
            yield
        finally:
            self._tell(b"\n")

    def node(self) -> Any:
        return self._cluster.get(f"/api/v1/nodes/{self.name}")

    def allocatable(self, resource: str) -> int:
        return int(self.node()["status"]["allocatable"].get(resource, 0))

    def seen_by(self, pod: Any) -> tuple[dict[str, str], set[str]]:
        """The environment and the VFIO nodes that a running pod has found inside itself."""
        reports = self.folder / f"kubelet/pods/{pod['metadata']['uid']}/containers"
        (report,) = reports.glob("*/*")
        until(lambda: report.read_text().endswith("END\n"))
        lines = report.read_text().splitlines()
        pairs = (line.partition("=") for line in lines if "=" in line)
        return {name: value for name, _, value in pairs}, {
            e for e in lines if e.startswith("/dev/")
        }

    def _tell(self, line: bytes) -> None:
        commands = self._processes[-1].stdin
        assert commands
        commands.write(line)
        commands.flush()

    def __exit__(self, *_: object) -> None:
        self._processes[-1].communicate(timeout=60)
        self.stop()
        shutil.rmtree(self.folder)
