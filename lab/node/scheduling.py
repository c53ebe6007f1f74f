"""The agent's extender, a real kube-scheduler that is configured to call it, and pods."""

import json
from pathlib import Path
from typing import Any

import yaml

from lab import paths
from lab.inifile import write_ini
from lab.node import image
from lab.servers.base import Server
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until

PODS = "/api/v1/namespaces/default/pods"
_REPORT = (
    # The shell's own environment lacks the names that have a hyphen.
    "{ /busybox tr '\\0' '\\n' </proc/$$$$/environ;"
    "/busybox find /dev/vfio /dev/iommu -type c; echo END; } >/dev/termination-log;"
    "trap exit TERM; /busybox sleep 3600 & wait"
)


class Extender(Server):
    def __init__(self, folder: Path, kubeconfig: Path | None) -> None:
        super().__init__(folder)
        write_ini(folder / "extender.conf", {"kubernetes": {"kubeconfig": kubeconfig}})

    def start(self) -> None:
        listen = f"--listen=127.0.0.1:{self.port}"
        self._launch(str(paths.NODE_AGENT), "--config-file=extender.conf", "extender", listen)
        self._wait_until_up(lambda: self.answers("/readyz"))


class Scheduler(Server):
    def __init__(self, folder: Path, cluster: Kubernetes, extender: Extender) -> None:
        """With the configuration that deploy/ ships."""
        super().__init__(folder)
        settings = yaml.safe_load((paths.PROJECT / "deploy/extender/scheduler.yaml").read_text())
        settings["clientConnection"]["kubeconfig"] = str(cluster.admin_kubeconfig)
        settings["leaderElection"] = {"leaderElect": False}
        settings["extenders"][0]["urlPrefix"] = extender.url
        (folder / "scheduler.json").write_text(json.dumps(settings))

    def start(self) -> None:
        program = paths.program(paths.KUBERNETES, "kube-scheduler")
        self._launch(program, "--config=scheduler.json", "--secure-port=0")


class Pods:
    def __init__(self, cluster: Kubernetes) -> None:
        self._cluster = cluster
        # No controller manager runs that would make it.
        account = {"metadata": {"name": "default"}, "automountServiceAccountToken": False}
        cluster.call("POST", "/api/v1/namespaces/default/serviceaccounts", account)

    def create(
        self, name: str, resource: str, count: int = 1, node: str | None = None, **more: object
    ) -> None:
        """With `node`, it goes past the scheduler. `more` overrides fields of its spec."""
        container = {
            "name": "report",
            "image": image.NAME,
            "command": ["/busybox", "sh", "-c", _REPORT],
            "resources": {"limits": {resource: count}},
        }
        spec = {
            "nodeName": node,
            "hostNetwork": True,
            "dnsPolicy": "Default",
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        }
        self._cluster.call("POST", PODS, {"metadata": {"name": name}, "spec": spec | more})

    def create_with_init_container(self, name: str, resource: str, node: str) -> None:
        """Only its init container has a device, and runs until the pod is deleted."""
        idle = {"name": "idle", "image": image.NAME}
        init = idle | {"name": "init", "resources": {"limits": {resource: 1}}}
        self.create(name, resource, node=node, containers=[idle], initContainers=[init])

    def get(self, name: str) -> Any:
        return self._cluster.get(f"{PODS}/{name}")

    def settled(self, name: str) -> Any:
        until(lambda: self.get(name)["status"]["phase"] != "Pending", 90, pause=0.2)
        return self.get(name)

    def delete(self, *names: str) -> None:
        for name in names:
            self._cluster.call("DELETE", f"{PODS}/{name}")
        until(lambda: not any(self._cluster.answers(f"{PODS}/{name}") for name in names), 90, 0.2)
