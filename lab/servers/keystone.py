"""Keystone on SQLite, with one user."""

import grp
import os
import pwd
import secrets
import shutil
from pathlib import Path

from lab import paths
from lab.inifile import write_ini
from lab.servers.wsgi import WsgiServer


class Keystone(WsgiServer):
    def __init__(self, folder: Path, token_seconds: int = 3600) -> None:
        super().__init__(folder)
        self.password = secrets.token_hex(12)
        self.credentials: dict[str, object] = {
            "auth_type": "password",
            "auth_url": f"{self.url}/v3",
            "username": "admin",
            "password": self.password,
            "project_name": "admin",
            "user_domain_name": "Default",
            "project_domain_name": "Default",
        }
        self._configure(token_seconds)
        self._manage("db_sync")
        self._manage("fernet_setup", *self._owner())
        self._manage(
            "bootstrap",
            f"--bootstrap-password={self.password}",
            f"--bootstrap-public-url={self.url}/v3",
            "--bootstrap-region-id=RegionOne",
        )

    def start(self) -> None:
        self._serve("keystone.wsgi.api:application", {"OS_KEYSTONE_CONFIG_DIR": str(self.folder)})
        self._wait_until_up(lambda: self.answers("/v3"))

    def restart_with(self, token_seconds: int) -> None:
        with self.stopped():
            self._configure(token_seconds)

    def token(self) -> str:
        domain = {"domain": {"id": "default"}}
        user = {"name": "admin", "password": self.password, **domain}
        auth = {
            "identity": {"methods": ["password"], "password": {"user": user}},
            "scope": {"project": {"name": "admin", **domain}},
        }
        reply = self.http.post(f"{self.url}/v3/auth/tokens", json={"auth": auth}, timeout=30)
        reply.raise_for_status()
        return reply.headers["X-Subject-Token"]

    def add_to_catalog(self, service_type: str, **urls: str) -> None:
        """`urls` has an address for each interface, such as `public`."""
        service = self._create("service", type=service_type, name=service_type)
        for interface, url in urls.items():
            self._create("endpoint", service_id=service, interface=interface, url=url)

    def add_user(self, name: str, *roles: str) -> dict[str, object]:
        """Add a user to the admin's project, and return its credentials."""
        user = self._create("user", name=name, password=self.password, domain_id="default")
        project = self._id_of("projects", "admin")
        for role in roles:
            path = f"/v3/projects/{project}/users/{user}/roles/{self._id_of('roles', role)}"
            self.call("PUT", path, headers={"X-Auth-Token": self.token()})
        return self.credentials | {"username": name}

    def _create(self, kind: str, **fields: str) -> str:
        headers = {"X-Auth-Token": self.token()}
        return str(self.call("POST", f"/v3/{kind}s", {kind: fields}, headers=headers)[kind]["id"])

    def _id_of(self, kinds: str, name: str) -> str:
        found = self.call("GET", f"/v3/{kinds}?name={name}", headers={"X-Auth-Token": self.token()})
        return str(found[kinds][0]["id"])

    def invalidate_tokens(self) -> None:
        """With new keys, a token that has not expired yet is refused."""
        with self.stopped():
            shutil.rmtree(self.folder / "keys")
            self._manage("fernet_setup", *self._owner())

    def _configure(self, token_seconds: int) -> None:
        folder = self.folder
        write_ini(
            folder / "keystone.conf",
            {
                "database": {"connection": f"sqlite:///{folder}/keystone.sqlite"},
                "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
                "identity": {"password_hash_rounds": 4},
                "token": {"expiration": token_seconds, "caching": False},
                "fernet_tokens": {"key_repository": folder / "keys"},
                "fernet_receipts": {"key_repository": folder / "keys"},
            },
        )

    def _owner(self) -> tuple[str, str]:
        user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
        return f"--keystone-user={user}", f"--keystone-group={group}"

    def _manage(self, *arguments: str) -> None:
        manage = paths.program(paths.OPENSTACK, "keystone-manage")
        self._run(manage, f"--config-file={self.folder}/keystone.conf", *arguments)
