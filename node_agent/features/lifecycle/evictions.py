"""Reads and updates this host's Eviction objects."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from node_agent.clients.hypervisors import FIELD_MANAGER
from node_agent.clients.informer import Informer
from node_agent.clients.kubernetes import APPLY, KubernetesApi
from node_agent.features.lifecycle.model import Eviction


class EvictionClient:
    """Watches this host's Evictions, and writes the agent's conditions to them."""

    def __init__(
        self, api: KubernetesApi, host: str, group: Callable[[], str], on_change: Callable[[], None]
    ) -> None:
        self._api = api
        self._host = host
        self._group = group
        # The deployed CRD has no selectable field, so the fallback watches every Eviction.
        selectors = (f"spec.hypervisor={host}", None)
        self._informer = Informer(api, self._path, selectors, self._parse, on_change)

    def start(self) -> None:
        self._informer.start("eviction-watch")

    @property
    def known(self) -> list[Eviction] | None:
        """This host's Evictions, or None until they have been listed."""
        objects = self._informer.objects
        return None if objects is None else list(objects.values())

    def apply_conditions(self, eviction: Eviction, conditions: list[dict[str, Any]]) -> None:
        body = {
            "apiVersion": f"{self._group()}/v1",
            "kind": "Eviction",
            "metadata": {"name": eviction.name},
            "status": {"conditions": conditions},
        }
        path = f"{self._path()}/{quote(eviction.name, safe='')}/status"
        query = f"fieldManager={FIELD_MANAGER}&force=true"
        self._api.request("PATCH", f"{path}?{query}", body, APPLY, allow=(404,))

    def _path(self) -> str:
        return f"/apis/{self._group()}/v1/evictions"

    def _parse(self, document: dict[str, Any]) -> Eviction | None:
        if (document.get("spec") or {}).get("hypervisor") != self._host:
            return None
        conditions = (document.get("status") or {}).get("conditions") or ()
        return Eviction(document["metadata"]["name"], {each["type"]: each for each in conditions})
