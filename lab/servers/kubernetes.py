"""kube-apiserver on etcd. The agent gets only the rights of deploy/."""

import json
import secrets
import subprocess
from pathlib import Path
from typing import Any

import yaml

from lab import paths
from lab.servers.base import Server, unused_port
from lab.waiting import until
from node_agent.model.hypervisor import DOCUMENTED_GROUP

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
AGENT_USER = "node-agent"
SERVICE_ADDRESS = "10.0.2.97"
"""Where a pod calls the API server. It lies in the network of the lab's guest."""

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": [AGENT_USER]}],
}


class Kubernetes(Server):
    def __init__(self, folder: Path, with_rights: bool = True) -> None:
        super().__init__(folder)
        self._with_rights = with_rights
        self.url = f"https://127.0.0.1:{self.port}"
        self.group = DOCUMENTED_GROUP
        self.certificate = folder / "server.crt"
        self._etcd = [f"http://127.0.0.1:{unused_port()}" for _ in ("clients", "peers")]
        openssl = "openssl req -x509 -noenc -newkey rsa:2048 -keyout server.key -out server.crt"
        names = f"-subj /CN=kube-apiserver -addext subjectAltName=IP:127.0.0.1,IP:{SERVICE_ADDRESS}"
        subprocess.run(f"{openssl} {names}".split(), cwd=folder, check=True, capture_output=True)
        admin, agent = secrets.token_urlsafe(), secrets.token_urlsafe()
        (folder / "users.csv").write_text(
            f"{admin},lab,1,system:masters\n{agent},{AGENT_USER},2,node-agents\n"
        )
        (folder / "audit.yaml").write_text(json.dumps(_AUDIT_POLICY))
        self.admin_kubeconfig = self.write_kubeconfig("admin", admin)
        self.kubeconfig = self.write_kubeconfig("agent", agent)
        self.http.verify = str(self.certificate)
        self.http.headers["Authorization"] = f"Bearer {admin}"

    def start(self) -> None:
        clients, peers = self._etcd
        self._launch(
            paths.program(paths.KUBERNETES, "etcd"),
            *("--data-dir", "etcd", "--listen-peer-urls", peers),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
        )
        flags = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.2.96/28",
            "tls-cert-file": "server.crt",
            "tls-private-key-file": "server.key",
            "service-account-issuer": self.url,
            "service-account-key-file": "server.key",
            "service-account-signing-key-file": "server.key",
            "client-ca-file": "server.crt",
            "token-auth-file": "users.csv",
            "allow-privileged": "true",
            "authorization-mode": "RBAC",
            "audit-policy-file": "audit.yaml",
            "audit-log-path": "audit.log",
        }
        server = paths.program(paths.KUBERNETES, "kube-apiserver")
        self._launch(server, *(f"--{name}={value}" for name, value in flags.items()))
        self._wait_until_up(lambda: self.answers("/readyz"))
        until(lambda: self.answers("/api/v1/namespaces/default"))
        if self._with_rights:
            self._grant_agent()

    def start_controllers(self, names: str = "csrsigning,daemonset") -> None:
        """By default, start those that sign certificates and create a DaemonSet's pods."""
        self._launch(
            paths.program(paths.KUBERNETES, "kube-controller-manager"),
            *self._component_flags(),
            *(f"--controllers={names}", "--root-ca-file=server.crt"),
            *("--cluster-signing-cert-file=server.crt", "--cluster-signing-key-file=server.key"),
        )

    def start_scheduler(self) -> None:
        self._launch(paths.program(paths.KUBERNETES, "kube-scheduler"), *self._component_flags())

    def _component_flags(self) -> tuple[str, ...]:
        return f"--kubeconfig={self.admin_kubeconfig}", "--secure-port=0", "--leader-elect=false"

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        command = [
            paths.program(paths.KUBERNETES, "kubectl"),
            f"--kubeconfig={self.admin_kubeconfig}",
            f"--cache-dir={self.folder}/kubectl",
            *arguments,
        ]
        return subprocess.run(
            command, input=stdin, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def install(self, stream: str) -> None:
        """Create or replace the CRDs in a YAML stream, and wait until they are served."""
        self.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=stream)
        for crd in filter(None, yaml.safe_load_all(stream)):
            spec = crd["spec"]
            self._wait_until_served(
                spec["group"], spec["names"]["plural"], spec["versions"][0]["name"]
            )

    def path(self, name: str = "", group: str | None = None) -> str:
        return f"/apis/{group or self.group}/v1/hypervisors/{name}".rstrip("/")

    def create_hypervisor(self, name: str, group: str | None = None, **spec: object) -> None:
        group = group or self.group
        body = {"apiVersion": f"{group}/v1", "kind": "Hypervisor", "metadata": {"name": name}}
        self.call("POST", self.path(group=group), body | {"spec": spec})

    def evict(self, name: str, host: str, group: str | None = None) -> str:
        """Returns the new Eviction's path."""
        version = f"{group or self.group}/v1"
        body = {"apiVersion": version, "kind": "Eviction", "metadata": {"name": name}}
        spec = {"hypervisor": host, "reason": "lab"}
        self.call("POST", f"/apis/{version}/evictions", body | {"spec": spec})
        return f"/apis/{version}/evictions/{name}"

    def hypervisor(self, name: str, group: str | None = None) -> Any:
        return self.get(self.path(name, group))

    def merge(self, path: str, body: object) -> Any:
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.call("PATCH", path, body, headers=headers)

    def annotate(self, name: str, key: str, value: str | None) -> None:
        """Set an annotation of a Hypervisor. None removes it."""
        self.merge(self.path(name), {"metadata": {"annotations": {key: value}}})

    def apply(self, path: str, body: object, manager: str) -> Any:
        headers = {"Content-Type": "application/apply-patch+yaml"}
        params = {"fieldManager": manager, "force": "true"}
        return self.call("PATCH", path, body, headers=headers, params=params)

    def agent_requests(self) -> list[tuple[str, str]]:
        """Each request's verb and path, from the audit log."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        return [(event["verb"], event["requestURI"]) for event in map(json.loads, lines)]

    def agent_writes(self) -> list[tuple[str, str]]:
        """Those of the heartbeat are left out."""
        requests = (each for each in self.agent_requests() if "/leases" not in each[1])
        return [each for each in requests if each[0] not in ("get", "list", "watch")]

    def _wait_until_served(self, group: str, plural: str, version: str = "v1") -> None:
        until(lambda: self.answers(f"/apis/{group}/{version}/{plural}"))
        until(lambda: self.answers(f"/openapi/v3/apis/{group}/{version}"))

    def _grant_agent(self) -> None:
        """Without the admission policy, so that one user can stand for every host."""
        rights = ("base/rights.yaml", "components/kubelet/rights.yaml")
        self.kubectl("apply", *(f"--filename={paths.PROJECT}/deploy/{each}" for each in rights))

    def write_kubeconfig(self, user: str, token: str) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        document = {
            "current-context": user,
            "contexts": [{"name": user, "context": {"cluster": "loopback", "user": user}}],
            "clusters": [{"name": "loopback", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Config", **document}))
        return path
