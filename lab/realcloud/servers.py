"""What a tenant or an admin does with Nova's servers."""

from typing import Any

from lab.realcloud.services import IMAGE, NovaControllers
from lab.waiting import until

_SLOW_SECONDS = 600


class Servers:
    """Each call waits until Nova has finished, and returns the server as it is then."""

    def __init__(self, nova: NovaControllers) -> None:
        self._nova = nova

    def boot(self, flavor: str, name: str = "tenant", host: str | None = None) -> Any:
        request = {"name": name, "flavorRef": self._flavor_id(flavor), "imageRef": IMAGE}
        request["networks"] = "none"
        if host:
            request["host"] = host
        return self.settled(self._nova.call("POST", "/servers", {"server": request})["server"])

    def delete(self, *servers: Any) -> None:
        for server in servers:
            self._nova.call("DELETE", f"/servers/{server['id']}")
        ids = {server["id"] for server in servers}
        until(lambda: not ids & {s["id"] for s in self.all()}, _SLOW_SECONDS, pause=1)

    def act(self, server: Any, action: str, **arguments: object) -> Any:
        self._nova.call("POST", f"/servers/{server['id']}/action", {action: arguments or None})
        return self.settled(server)

    def resize(self, server: Any, flavor: str) -> Any:
        return self._confirm(self.act(server, "resize", flavorRef=self._flavor_id(flavor)))

    def migrate(self, server: Any, host: str) -> Any:
        return self._confirm(self.act(server, "migrate", host=host))

    def all(self) -> list[Any]:
        return list(self._nova.get("/servers/detail")["servers"])

    def named(self, name: str) -> Any:
        return next(server for server in self.all() if server["name"] == name)

    def read(self, server: Any) -> Any:
        return self._nova.get(f"/servers/{server['id']}")["server"]

    def settled(self, server: Any) -> Any:
        def probe() -> Any:
            now = self.read(server)
            return None if now["OS-EXT-STS:task_state"] or now["status"] == "BUILD" else now

        return until(probe, _SLOW_SECONDS, pause=1)

    def _confirm(self, server: Any) -> Any:
        if server["status"] != "VERIFY_RESIZE":
            actions = self._nova.get(f"/servers/{server['id']}/os-instance-actions")
            raise RuntimeError(f"The server is {server['status']}: {server.get('fault')} {actions}")
        self.act(server, "confirmResize")
        until(lambda: self.read(server)["status"] != "VERIFY_RESIZE", _SLOW_SECONDS, pause=1)
        return self.read(server)

    def _flavor_id(self, name: str) -> str:
        flavors = self._nova.get("/flavors")["flavors"]
        return str({flavor["name"]: flavor["id"] for flavor in flavors}[name])
