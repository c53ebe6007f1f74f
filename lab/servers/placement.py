"""Placement on SQLite, open or behind Keystone, and the calls that other writers make to it."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import requests

from lab import paths
from lab.inifile import Sections, write_ini
from lab.servers.keystone import Keystone
from lab.servers.wsgi import WsgiServer


class Placement(WsgiServer):
    application = "placement.wsgi.api:application"

    def __init__(
        self, folder: Path, keystone: Keystone | None = None, token_cache_seconds: int = -1
    ) -> None:
        super().__init__(folder)
        self.http.headers["OpenStack-API-Version"] = "placement 1.39"
        self.http.headers["X-Auth-Token"] = "admin"
        self.http.headers["Accept"] = "application/json"
        self.credentials: dict[str, object] = {
            "auth_type": "admin_token",
            "token": "admin",
            "endpoint": self.url,
        }
        settings: Sections = {
            "api": {"auth_strategy": "keystone" if keystone else "noauth2"},
            "oslo_policy": {"policy_file": folder / "policy.yaml"},
            "placement_database": {
                "connection": f"sqlite:///{folder}/placement.sqlite",
                "sync_on_startup": True,
                "sqlite_synchronous": False,
            },
        }
        if keystone:
            self.credentials = keystone.credentials
            settings["keystone_authtoken"] = keystone.credentials | {
                "www_authenticate_uri": keystone.url,
                "interface": "public",
                "token_cache_time": token_cache_seconds,
            }
        write_ini(folder / "placement.conf", settings)
        (folder / "policy.yaml").write_text("{}")

    def let_admin_reshape(self) -> None:
        """Stand in for the service role, which no token has without Keystone."""
        with self.stopped():
            (self.folder / "policy.yaml").write_text('{"placement:reshaper:reshape": "role:admin"}')

    def start(self) -> None:
        self._serve(self.application, {"OS_PLACEMENT_CONFIG_DIR": str(self.folder)})
        self._wait_until_up(lambda: self.answers("/"))

    def find(self, name: str) -> Any:
        return next(iter(self.get("/resource_providers", name=name)["resource_providers"]), None)

    def path(self, name: str, part: str = "") -> str:
        return f"/resource_providers/{self.find(name)['uuid']}/{part}".rstrip("/")

    def names(self, root_name: str) -> list[str]:
        """The root and its children; empty if there is no such root."""
        root = self.find(root_name)
        listed = self.get("/resource_providers", in_tree=root["uuid"]) if root else {}
        return sorted(each["name"] for each in listed.get("resource_providers", ()))

    def traits(self, name: str) -> set[str]:
        return set(self.get(self.path(name, "traits"))["traits"])

    def inventories(self, name: str) -> Any:
        return self.get(self.path(name, "inventories"))["inventories"]

    def totals(self, root_name: str) -> dict[str, dict[str, int]]:
        """Each child's totals, by its name without the root's. One may be deleted meanwhile."""
        root, found = self.find(root_name), {}
        listed = self.get("/resource_providers", in_tree=root["uuid"]) if root else {}
        for child in listed.get("resource_providers", ()):
            if child["name"] == root_name:
                continue
            try:
                stock = self.get(f"/resource_providers/{child['uuid']}/inventories")["inventories"]
            except requests.HTTPError as error:
                if error.response.status_code != 404:
                    raise
                continue
            name = child["name"].removeprefix(f"{root_name}_")
            found[name] = {kind: inventory["total"] for kind, inventory in stock.items()}
        return dict(sorted(found.items()))

    def create(
        self, name: str, parent: str | None = None, traits: Iterable[str] = (), **totals: int
    ) -> str:
        body = {"name": name, "parent_provider_uuid": self.find(parent)["uuid"] if parent else None}
        created: str = self.call("POST", "/resource_providers", body)["uuid"]
        for kind in totals:
            if kind.startswith("CUSTOM_"):
                self.call("PUT", f"/resource_classes/{kind}")
        if totals:
            self.put(name, "inventories", {kind: {"total": n} for kind, n in totals.items()})
        if traits:
            self.set_traits(name, traits)
        return created

    def set_traits(self, name: str, traits: Iterable[str]) -> None:
        for trait in traits:
            if trait.startswith("CUSTOM_"):
                self.call("PUT", f"/traits/{trait}")
        self.put(name, "traits", sorted(traits))

    def put(self, name: str, part: str, value: object) -> None:
        provider = self.find(name)
        body = {"resource_provider_generation": provider["generation"], part: value}
        self.call("PUT", f"/resource_providers/{provider['uuid']}/{part}", body)

    def allocate(self, name: str, consumer: str | None = None, **amounts: int) -> str:
        """Returns the path that releases it, when deleted."""
        path = f"/allocations/{consumer or uuid.uuid4()}"
        body = {
            "allocations": {self.find(name)["uuid"]: {"resources": amounts}},
            "consumer_generation": None,
            "consumer_type": "INSTANCE",
            "project_id": "project",
            "user_id": "user",
        }
        self.call("PUT", path, body)
        return path

    def move(self, path: str) -> str:
        """Hand an allocation to a migration, as Nova does first. Returns the new path."""
        held, migration = self.get(path), str(uuid.uuid4())
        amounts = {key: {"resources": v["resources"]} for key, v in held["allocations"].items()}
        new = {"allocations": amounts, "consumer_generation": None, "consumer_type": "MIGRATION"}
        body = {path.rpartition("/")[2]: held | {"allocations": {}}, migration: held | new}
        self.call("POST", "/allocations", body)
        return f"/allocations/{migration}"

    def consumers(self, name: str) -> set[str]:
        return set(self.get(self.path(name, "allocations"))["allocations"])

    def candidates(self, root_name: str, resources: str, **params: str) -> list[str]:
        """The providers on which the scheduler could place this request."""
        root = self.find(root_name)["uuid"]
        found = self.get("/allocation_candidates", resources=resources, in_tree=root, **params)
        uuids = {
            each for request in found["allocation_requests"] for each in request["allocations"]
        }
        return sorted(self.get(f"/resource_providers/{each}")["name"] for each in uuids)


class OldPlacement(Placement):
    """The release 2024.1."""

    prefix = paths.OLD_PLACEMENT
    application = "placement.wsgi:init_application()"
