"""The calls that the agent makes to Placement, with typed replies."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from node_agent.clients.placement_session import PlacementSession
from node_agent.model.provider import Consumer, Inventory, Listing, Provider

_GENERATION = "resource_provider_generation"
_INVENTORY_FIELDS = [field.name for field in dataclasses.fields(Inventory)]


class PlacementClient:
    """Placement's API. A provider that is looked up lacks traits and inventories until `fill`."""

    def __init__(self, session: PlacementSession) -> None:
        self._session = session

    def by_uuid(self, uuid: str) -> Provider | None:
        found = self._session.request("GET", _path(uuid), allow=(404,))
        return _provider(found) if found else None

    def by_name(self, name: str) -> Provider | None:
        return next(iter(self._list(name=name)), None)

    def tree(self, root_uuid: str) -> list[Provider]:
        return self._list(in_tree=root_uuid)

    def tree_without(self, root_uuid: str, traits: Collection[str]) -> Listing | None:
        """List the tree's providers that have none of these traits. None if one does not exist."""
        params = {"in_tree": root_uuid}
        if traits:
            params["required"] = ",".join(f"!{each}" for each in sorted(traits))
        reply, modified = self._session.read_dated("/resource_providers", params, allow=(400,))
        if not reply:
            return None
        return Listing(tuple(map(_provider, reply["resource_providers"])), modified)

    def names_under(self, short_name: str) -> set[str]:
        """Return the provider names that consist of `short_name` and a domain.

        Placement can neither filter nor page this list, and a region's whole list would not fit
        the agent's memory. So it is searched as it arrives.
        """
        start = re.escape(json.dumps(short_name + ".")[:-1].encode())
        pattern = re.compile(rb'"name":\s*(' + start + rb'[^"\\]{0,200}")')
        names, tail = set(), b""
        for chunk in self._session.stream("/resource_providers"):
            names |= {json.loads(found) for found in pattern.findall(tail + chunk)}
            tail = (tail + chunk)[-1024:]
        return names

    def fill(self, provider: Provider) -> Provider:
        traits = self._session.request("GET", _path(provider.uuid, "traits"))
        reply = self._session.request("GET", _path(provider.uuid, "inventories"))
        return replace(
            provider,
            # Keep the older generation, so that a write between the two reads causes a conflict.
            generation=traits[_GENERATION],
            traits=frozenset(traits["traits"]),
            inventories={
                name: Inventory(**{field: inventory[field] for field in _INVENTORY_FIELDS})
                for name, inventory in reply["inventories"].items()
            },
        )

    def allocations(self, provider: Provider) -> dict[str, dict[str, int]]:
        """Return the amount of each class that each consumer has, by consumer UUID."""
        reply = self._session.request("GET", _path(provider.uuid, "allocations"))
        return {uuid: each["resources"] for uuid, each in reply["allocations"].items()}

    def activity(self, uuid: str) -> tuple[int, bool] | None:
        """Return a provider's generation and whether it has allocations, or None if it is gone."""
        reply = self._session.request("GET", _path(uuid, "allocations"), allow=(404,))
        return (reply[_GENERATION], bool(reply["allocations"])) if reply else None

    def consumer(self, uuid: str) -> Consumer:
        reply = self._session.request("GET", f"/allocations/{uuid}")
        amounts = {provider: each["resources"] for provider, each in reply["allocations"].items()}
        return Consumer(uuid, reply.get("consumer_generation"), amounts)

    def set_allocations(self, consumer: Consumer, amounts: Mapping[str, Mapping[str, int]]) -> None:
        """Replace all that the agent's own consumer has. It belongs to no tenant's quota."""
        path = f"/allocations/{consumer.uuid}"
        if not amounts:
            self._session.request("DELETE", path, allow=(404,))
            return
        self._session.request("PUT", path, _allocations(consumer, amounts))

    def reshape(
        self,
        changed: Iterable[Provider],
        consumer: Consumer,
        amounts: Mapping[str, Mapping[str, int]],
    ) -> None:
        """Set these providers' inventories and the consumer's allocations in one transaction."""
        self._reshape(changed, {consumer.uuid: _allocations(consumer, amounts)})

    def set_all_inventories(self, changed: Sequence[Provider]) -> list[Provider]:
        """Set these providers' inventories in one transaction. That needs the service role."""
        self._reshape(changed, {})
        # The reshaper writes each inventory twice. A wrong guess only costs a new read.
        return [replace(each, generation=each.generation + 2) for each in changed]

    def existing_traits(self, names: Collection[str]) -> set[str]:
        params = {"name": "in:" + ",".join(sorted(names))}
        return set(self._session.request("GET", "/traits", params=params)["traits"])

    def custom_traits(self) -> set[str]:
        params = {"name": "startswith:CUSTOM_"}
        return set(self._session.request("GET", "/traits", params=params)["traits"])

    def resource_classes(self) -> set[str]:
        reply = self._session.request("GET", "/resource_classes")
        return {each["name"] for each in reply["resource_classes"]}

    def create_trait(self, name: str) -> bool:
        """Create a trait. Return False if it already existed."""
        return self._session.status("PUT", f"/traits/{quote(name, safe='')}") == 201

    def create_resource_class(self, name: str) -> None:
        self._session.request("PUT", f"/resource_classes/{quote(name, safe='')}")

    def create(self, provider: Provider) -> Provider:
        body = {
            "uuid": provider.uuid,
            "name": provider.name,
            "parent_provider_uuid": provider.parent_uuid,
        }
        return _provider(self._session.request("POST", "/resource_providers", body))

    def delete(self, provider: Provider) -> None:
        """Delete a provider. Placement refuses while it has allocations or children."""
        self._session.request("DELETE", _path(provider.uuid), allow=(404,))

    def set_traits(self, provider: Provider, traits: Iterable[str]) -> Provider:
        generation = self._put(provider, "traits", sorted(traits))
        return replace(provider, generation=generation, traits=frozenset(traits))

    def set_inventories(self, provider: Provider, wanted: Mapping[str, Inventory]) -> Provider:
        generation = self._put(provider, "inventories", _inventories(wanted))
        return replace(provider, generation=generation, inventories=wanted)

    def _reshape(self, changed: Iterable[Provider], allocations: Mapping[str, object]) -> None:
        inventories = {
            each.uuid: {_GENERATION: each.generation, "inventories": _inventories(each.inventories)}
            for each in changed
        }
        body = {"inventories": inventories, "allocations": allocations}
        self._session.request("POST", "/reshaper", body)

    def _put(self, provider: Provider, part: str, value: object) -> int:
        body = {_GENERATION: provider.generation, part: value}
        return int(self._session.request("PUT", _path(provider.uuid, part), body)[_GENERATION])

    def _list(self, **params: str) -> list[Provider]:
        reply = self._session.request("GET", "/resource_providers", params=params)
        return [_provider(each) for each in reply["resource_providers"]]


def _path(uuid: str, *rest: str) -> str:
    return "/".join(("/resource_providers", quote(uuid, safe=""), *rest))


def _inventories(inventories: Mapping[str, Inventory]) -> dict[str, Any]:
    return {name: dataclasses.asdict(each) for name, each in inventories.items()}


def _allocations(consumer: Consumer, amounts: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
    return {
        "allocations": {uuid: {"resources": each} for uuid, each in amounts.items()},
        "consumer_generation": consumer.generation,
        "consumer_type": "GPU_FENCE",
        "project_id": "node-agent",
        "user_id": "node-agent",
    }


def _provider(document: dict[str, Any]) -> Provider:
    return Provider(
        document["uuid"], document["name"], document["parent_provider_uuid"], document["generation"]
    )
