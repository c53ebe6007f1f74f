"""Reads and writes this host's Hypervisor object, in whichever API group serves it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from node_agent.clients.kubernetes import (
    APPLY,
    JSON,
    MERGE,
    METADATA_LIST,
    METADATA_ONLY,
    KubernetesApi,
)
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import (
    API_GROUPS,
    FENCE_ANNOTATION,
    OWN_PREFIX,
    SHAPES_ANNOTATION,
    UNFENCE_ANNOTATION,
    Hypervisor,
)
from node_agent.model.reasons import Reason
from node_agent.model.text import one_line, timestamp
from node_agent.threads import read_ahead

FIELD_MANAGER = "node-agent"


class HypervisorClient:
    """The Kubernetes calls that concern one host's Hypervisor and its Node."""

    def __init__(self, api: KubernetesApi, name: str, group: str | None) -> None:
        self._api = api
        self._name = name
        self._groups = (group,) if group else API_GROUPS
        self._schemas: dict[str, tuple[str | None, dict[str, Any] | None]] = {}

    def get(self) -> Hypervisor:
        for group in self._groups:
            reply = self._api.request("GET", self._path(group), allow=(404,))
            if reply.status != 404:
                return parse(group, reply.body)
            if (reply.body.get("details") or {}).get("name"):
                raise Refused(
                    Reason.HYPERVISOR_MISSING,
                    f"There is no Hypervisor {self._name} in {group}",
                    "Wait for the operator to create it, create it with `spec: {}`, or correct "
                    "[DEFAULT] host.",
                )
        raise self._crd_missing()

    def all(self, group: str) -> Iterator[dict[str, Any]]:
        """Yield every host's Hypervisor. One page is fetched while the last one is worked on."""
        for page in read_ahead("list", self._api.pages(f"/apis/{group}/v1/hypervisors", {})):
            yield from page["items"]

    def document(self) -> dict[str, Any] | None:
        """Return the whole object, or None if there is none of this name."""
        reply = self._api.request("GET", self._path(self.served_group()), allow=(404,))
        return None if reply.status == 404 else dict(reply.body)

    def names(self) -> list[str]:
        pages = self._api.pages(
            f"/apis/{self.served_group()}/v1/hypervisors", {}, METADATA_LIST, 500
        )
        return [each["metadata"]["name"] for page in pages for each in page["items"]]

    def served_group(self) -> str:
        for group in self._groups:
            path = f"/apis/{group}/v1/hypervisors?limit=1"
            if self._api.request("GET", path, allow=(404,)).status != 404:
                return group
        raise self._crd_missing()

    def apply_status(self, current: Hypervisor, status: dict[str, Any]) -> Hypervisor:
        """Apply `status` server-side. This removes the agent's earlier fields that it lacks."""
        body = {
            "apiVersion": f"{current.group}/v1",
            "kind": "Hypervisor",
            "metadata": {"name": self._name},
            **({"status": status} if status else {}),
        }
        return self._patch(current, f"/status?fieldManager={FIELD_MANAGER}&force=true", body, APPLY)

    def merge(self, current: Hypervisor, part: str, fields: dict[str, Any]) -> Hypervisor:
        """Change `spec` or `status`, unless the object has changed since it was read."""
        body = {"metadata": {"resourceVersion": current.resource_version}, part: fields}
        subresource = "/status" if part == "status" else ""
        return self._patch(current, f"{subresource}?fieldManager={FIELD_MANAGER}", body, MERGE)

    def annotate(self, current: Hypervisor, key: str, value: str | None) -> Hypervisor:
        """Set or remove an annotation, unless the object has changed since it was read."""
        metadata = {"resourceVersion": current.resource_version, "annotations": {key: value}}
        return self._patch(
            current, f"?fieldManager={FIELD_MANAGER}-desk", {"metadata": metadata}, MERGE
        )

    def status_schema(self, group: str) -> dict[str, Any] | None:
        """Return the schema of `status`, or None if it is not published yet.

        It comes from the OpenAPI document, which every client may read.
        """
        etag, schema = self._schemas.get(group, (None, None))
        reply = self._api.request(
            "GET",
            f"/openapi/v3/apis/{group}/v1",
            headers={"If-None-Match": etag} if etag else None,
            allow=(304, 403, 404),
        )
        if reply.status != 304:
            name = ".".join((*reversed(group.split(".")), "v1", "Hypervisor"))
            kind = reply.body.get("components", {}).get("schemas", {}).get(name, {})
            schema = kind.get("properties", {}).get("status")
            self._schemas[group] = reply.etag, schema
        return schema

    def node_metadata(self) -> dict[str, Any]:
        """Return the Node's metadata, which is empty if the Node is absent or forbidden."""
        path = f"/api/v1/nodes/{quote(self._name, safe='')}"
        reply = self._api.request("GET", path, headers=METADATA_ONLY, allow=(403, 404))
        return dict(reply.body.get("metadata") or {})

    def node_annotation(self, key: str) -> str | None:
        annotations: dict[str, str] = self.node_metadata().get("annotations") or {}
        return annotations.get(key)

    def record_event(self, current: Hypervisor, reason: str, message: str, warning: bool) -> None:
        now = timestamp(time.time())
        body = {
            "metadata": {"name": f"{self._name}.{time.time_ns():x}"},
            "involvedObject": {
                "apiVersion": f"{current.group}/v1",
                "kind": "Hypervisor",
                "name": self._name,
                "uid": current.uid,
            },
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": one_line(message, 1000),
            "source": {"component": FIELD_MANAGER, "host": self._name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        # Events of an object that has no namespace go into the default one.
        self._api.request("POST", "/api/v1/namespaces/default/events", body, JSON)

    def _patch(
        self, current: Hypervisor, suffix: str, body: object, headers: dict[str, str]
    ) -> Hypervisor:
        reply = self._api.request("PATCH", self._path(current.group) + suffix, body, headers)
        return parse(current.group, reply.body)

    def _crd_missing(self) -> AgentError:
        return Refused(
            Reason.CRD_MISSING,
            f"The cluster serves no hypervisors in {' or '.join(self._groups)}",
            "Install the CRD with `node-agent generate crd | kubectl apply -f -`, or correct "
            "[kubernetes] api_group.",
        )

    def _path(self, group: str) -> str:
        return f"/apis/{group}/v1/hypervisors/{quote(self._name, safe='')}"


@contextlib.contextmanager
def connected(settings: Settings) -> Iterator[HypervisorClient]:
    """Yield a short-lived client, and close it afterwards."""
    with contextlib.closing(KubernetesApi(settings.kubernetes)) as api:
        yield HypervisorClient(api, settings.host, settings.kubernetes.api_group)


def parse(group: str, document: dict[str, Any]) -> Hypervisor:
    metadata, spec = document["metadata"], document.get("spec") or {}
    applied = [
        field.removeprefix("f:")
        for entry in metadata.get("managedFields", ())
        if (entry.get("manager"), entry.get("operation")) == (FIELD_MANAGER, "Apply")
        for field in entry.get("fieldsV1", {}).get("f:status", {})
    ]
    return Hypervisor(
        group=group,
        name=metadata["name"],
        resource_version=metadata["resourceVersion"],
        custom_traits=tuple(spec.get("customTraits") or ()),
        terminating=spec.get("maintenance") == "termination",
        status=document.get("status") or {},
        applied_fields=frozenset(applied) - {"."},
        uid=metadata.get("uid"),
        fence_annotation=(metadata.get("annotations") or {}).get(FENCE_ANNOTATION),
        unfence_annotation=(metadata.get("annotations") or {}).get(UNFENCE_ANNOTATION),
        shapes_annotation=(metadata.get("annotations") or {}).get(SHAPES_ANNOTATION),
        maintenance=spec.get("maintenance") or None,
        labels={
            name: value
            for name, value in (metadata.get("labels") or {}).items()
            if name.startswith(OWN_PREFIX)
        },
    )
