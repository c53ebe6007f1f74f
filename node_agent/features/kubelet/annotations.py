"""Keeps the topology plugin's annotations on the node and its pods in sync."""

from urllib.parse import quote

from node_agent.agent.agent import Agent
from node_agent.clients.hypervisors import FIELD_MANAGER
from node_agent.clients.kubernetes import MERGE, METADATA_ONLY, KubernetesApi
from node_agent.features.kubelet.model import TOPOLOGY_RESOURCE, PodReading
from node_agent.features.kubelet.policy import topology
from node_agent.model.errors import Refused
from node_agent.model.outcome import Change, Verdict
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot


class AnnotationPublisher:
    """A publisher that patches the node's and the pods' annotations where they differ."""

    name = "annotations"

    def __init__(self, agent: Agent) -> None:
        self._api = KubernetesApi(agent.settings.kubernetes)
        self._host = agent.settings.host
        self._node = f"nodes/{quote(self._host, safe='')}"
        self._report = agent.changes.report
        self._dry_run = agent.dry_run
        self._known: dict[str, str | None] = {}

    def refresh(self) -> None:
        self._known = {}

    def publish(self, snapshot: Snapshot) -> Verdict:
        if (pods := snapshot.host.reading(PodReading)) is None or pods.problem:
            message = "What is free is unknown, so the annotations stay as they are."
            return Verdict(False, "PodsUnknown", message)
        wanted = {self._node: topology.node_annotation(snapshot)} | {
            f"namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}": value
            for (namespace, name), value in topology.pod_annotations(pods).items()
        }
        self._known = {path: value for path, value in self._known.items() if path in wanted}
        for path, value in wanted.items():
            if not self._set(path, value) and path == self._node:
                cause = f"There is no Node {self._host}"
                raise Refused("NodeMissing", cause, "Set [DEFAULT] host to the node's name.")
        return Verdict(True, Reason.SYNCED, "The node's and the pods' annotations are in sync.")

    def withdraw(self) -> list[str]:
        """Remove the node's annotation. A pod's stays, since it is correct while the pod lives."""
        self._set(self._node, None)
        return []

    def close(self) -> None:
        self._api.close()

    def _set(self, path: str, value: str | None) -> bool:
        """Set or clear an object's annotation. Return False if there is no such object."""
        if path not in self._known:
            reply = self._api.request("GET", f"/api/v1/{path}", None, METADATA_ONLY, (404,))
            if reply.status == 404:
                return False
            annotations = reply.body["metadata"].get("annotations") or {}
            self._known[path] = annotations.get(TOPOLOGY_RESOURCE)
        if self._known[path] != value:
            if not self._dry_run:
                body = {"metadata": {"annotations": {TOPOLOGY_RESOURCE: value}}}
                target = f"/api/v1/{path}?fieldManager={FIELD_MANAGER}"
                self._api.request("PATCH", target, body, MERGE | METADATA_ONLY, (404,))
            self._known[path] = value
            self._report(Change(self.name, "annotate" if value else "clear", path))
        return True
