"""The lab's side of a real Nova."""

import json
import os
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lab import guests, paths
from lab.servers.base import Server
from lab.servers.placement import Placement
from lab.sysfs import Sysfs
from lab.waiting import until
from node_agent.model.plain_json import known

_IMAGE = "155d900f-4e14-4e4c-a73d-069cbf4541e6"
"""One that Nova's stand-in for Glance has."""


class Nova(Server):
    def __init__(self, folder: Path, placement: Placement, prefix: Path = paths.NOVA) -> None:
        super().__init__(folder)
        self._prefix = prefix
        self.http.headers["OpenStack-API-Version"] = "compute 2.90"
        self._placement = placement

    def start(self) -> None:
        python = paths.program(self._prefix, "python")
        env = {"PYTHONPATH": str(paths.PROJECT), "TMPDIR": str(self.folder)}
        self._launch(python, "-m", "lab.nova.main", str(self.port), self._placement.url, env=env)
        self._wait_until_up(lambda: self.answers("/v2.1/flavors"))

    def control(self, method: str, **arguments: object) -> Any:
        """Call a method of `lab.nova.main.Deployment`."""
        return self.call("POST", f"/lab/{method}", arguments)

    def start_compute(
        self,
        name: str,
        host: Sysfs,
        files: Sequence[Path],
        beside: bool = False,
        qemu: str = "8.2.2",
    ) -> str | None:
        """Returns why nova-compute did not start, if it did not."""
        refusal: str | None = self.control(
            "compute_start",
            name=name,
            files=[str(each) for each in files],
            documents=guests.node_devices(host),
            sysroot=str(host.root),
            beside=beside,
            qemu=int("".join(f"{int(part):03}" for part in qemu.split("."))),
        )
        return refusal

    def run_commands(self, script: str) -> None:
        """A shell script, with the real `openstack` client pointed at this Nova and Placement."""
        cloud = {
            "auth_type": "admin_token",
            "auth": {"token": "admin", "endpoint": self._placement.url},
            "compute_endpoint_override": f"{self.url}/v2.1",
        }
        (self.folder / "clouds.yaml").write_text(json.dumps({"clouds": {"lab": cloud}}))
        env = {
            "PATH": f"{paths.NOVA}/bin:{os.defpath}",
            "HOME": str(self.folder),
            "OS_CLOUD": "lab",
        }
        done = subprocess.run(
            ["sh", "-e"], input=script, cwd=self.folder, env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr)

    def boot(self, flavor: str, host: str | None = None, zone: str | None = None) -> Any:
        """Through the scheduler. Returns the server once it is ACTIVE or in ERROR.

        Only an admin may name a host. With a zone, a tenant asks.
        """
        flavors = {each["name"]: each["id"] for each in self.get("/v2.1/flavors")["flavors"]}
        request = {"name": flavor, "flavorRef": flavors[flavor], "imageRef": _IMAGE}
        body = {"server": request | {"networks": "none"} | known(host=host, availability_zone=zone)}
        headers = {"X-Roles": "member,reader"} if zone else {}
        created = self.call("POST", "/v2.1/servers", body, headers=headers)
        path = "/v2.1/servers/" + created["server"]["id"]
        until(lambda: self.get(path)["server"]["status"] != "BUILD", timeout=60, pause=0.2)
        return self.get(path)["server"]

    def make_zone(self, name: str, *hosts: str) -> None:
        request = {"aggregate": {"name": name, "availability_zone": name}}
        made = self.call("POST", "/v2.1/os-aggregates", request)["aggregate"]
        path = f"/v2.1/os-aggregates/{made['id']}"
        for host in hosts:
            self.call("POST", f"{path}/action", {"add_host": {"host": host}})

    def delete(self, server: Any) -> None:
        self.call("DELETE", f"/v2.1/servers/{server['id']}")
        until(lambda: not self.answers(f"/v2.1/servers/{server['id']}"))

    def migrate(self, server: Any) -> Any:
        """Move a server cold to any other host, and confirm that. Returns it afterwards."""
        path = f"/v2.1/servers/{server['id']}"
        for action, status in (("migrate", "VERIFY_RESIZE"), ("confirmResize", "ACTIVE")):
            self.call("POST", f"{path}/action", {action: None})
            until(partial(self._has_status, path, status), timeout=60, pause=0.2)
        return self.get(path)["server"]

    def _has_status(self, path: str, status: str) -> bool:
        return bool(self.get(path)["server"]["status"] == status)
