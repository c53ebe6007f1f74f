"""Glance, Neutron and Nova's controllers, as their packages install them."""

from pathlib import Path

from lab import paths
from lab.inifile import Sections, write_ini
from lab.realcloud.backends import MySql, RabbitMq
from lab.servers.keystone import Keystone
from lab.servers.wsgi import WsgiServer

IMAGE = "0e6f3c0a-5b1d-4c57-9a53-6d1f0c2b7e10"
"""A megabyte of zeros. A server that boots from it idles in its firmware."""

_FILTERS = "ComputeFilter,ComputeCapabilitiesFilter,PciPassthroughFilter,NUMATopologyFilter"
# Neutron's migrations do not run on SQLite.
_NEUTRON_SCHEMA = """
import sqlalchemy
from neutron.db.migration.models import head
head.get_metadata().create_all(sqlalchemy.create_engine("sqlite:///neutron.sqlite"))
"""


class _Service(WsgiServer):
    prefix = paths.NOVA

    def __init__(self, folder: Path, keystone: Keystone) -> None:
        super().__init__(folder)
        self._keystone = keystone

    def _configure(self, name: str, sections: Sections) -> None:
        login = {"www_authenticate_uri": self._keystone.url, "interface": "public"}
        common: Sections = {
            "oslo_concurrency": {"lock_path": self.folder},
            "keystone_authtoken": self._keystone.credentials | login,
        }
        write_ini(self.folder / name, sections | common)

    def _log_in(self) -> None:
        self.http.headers["X-Auth-Token"] = self._keystone.token()

    def _program(self, name: str) -> str:
        return paths.program(self.prefix, name)


class Glance(_Service):
    def start(self) -> None:
        paste = f"{self.prefix}/etc/glance/glance-api-paste.ini"
        self._configure(
            "glance-api.conf",
            {
                "DEFAULT": {"enabled_backends": "file:file"},
                "database": {"connection": f"sqlite:///{self.folder}/glance.sqlite"},
                "paste_deploy": {"flavor": "keystone", "config_file": paste},
                "glance_store": {"default_backend": "file"},
                "file": {"filesystem_store_datadir": self.folder / "images"},
            },
        )
        self._run(self._program("glance-manage"), "--config-file=glance-api.conf", "db_sync")
        self._serve("glance.wsgi.api:application", {"OS_GLANCE_CONFIG_DIR": str(self.folder)})
        self._wait_until_up(lambda: self.answers("/"))
        self._log_in()
        image = {"id": IMAGE, "name": "blank", "visibility": "public", "hw_machine_type": "q35"}
        self.call("POST", "/v2/images", image | {"disk_format": "raw", "container_format": "bare"})
        headers = {"Content-Type": "application/octet-stream"}
        self.call("PUT", f"/v2/images/{IMAGE}/file", data=bytes(1 << 20), headers=headers)


class Neutron(_Service):
    """It has no networks. Nova asks it for each server's ports all the same."""

    def start(self) -> None:
        paste = f"{self.prefix}/etc/neutron/api-paste.ini"
        self._configure(
            "neutron.conf",
            {
                "DEFAULT": {
                    "core_plugin": "ml2",
                    "api_paste_config": paste,
                    "transport_url": "fake:/",
                    "state_path": self.folder,
                },
                "database": {"connection": f"sqlite:///{self.folder}/neutron.sqlite"},
            },
        )
        self._run(self._program("python"), "-c", _NEUTRON_SCHEMA)
        env = {"OS_NEUTRON_CONFIG_DIR": str(self.folder), "OS_NEUTRON_CONFIG_FILES": "neutron.conf"}
        self._serve("neutron.wsgi.api:application", env)
        self._wait_until_up(lambda: self.answers("/"))


class NovaControllers(_Service):
    """The API, the conductor and the scheduler. They read the aliases only when they start."""

    def __init__(self, folder: Path, keystone: Keystone) -> None:
        super().__init__(folder, keystone)
        self.url += "/v2.1"
        self.http.headers["OpenStack-API-Version"] = "compute 2.96"
        self.aliases = folder / "gpu.conf"
        self.aliases.touch()
        self._files = (f"--config-file={folder}/nova.conf", f"--config-file={self.aliases}")

    def install(self, database: MySql, bus: RabbitMq, login: dict[str, object]) -> None:
        client = login | {"valid_interfaces": "public"}
        self._configure(
            "nova.conf",
            {
                "DEFAULT": {
                    "transport_url": bus.transport_url("127.0.0.1"),
                    "my_ip": "127.0.0.1",
                    "state_path": self.folder,
                    "allow_resize_to_same_host": True,
                    "service_down_time": 600,
                    "rpc_response_timeout": 300,
                },
                "wsgi": {"api_paste_config": f"{self.prefix}/etc/nova/api-paste.ini"},
                "database": {"connection": database.connection("nova")},
                "api_database": {"connection": database.connection("nova_api")},
                "conductor": {"workers": 1},
                "scheduler": {"workers": 1},
                "filter_scheduler": {"enabled_filters": _FILTERS},
                "oslo_messaging_rabbit": {"heartbeat_timeout_threshold": 0},
                "quota": {"instances": -1, "cores": -1, "ram": -1},
                "placement": client,
                "neutron": client,
                "glance": {"valid_interfaces": "public"},
                "service_user": login | {"send_service_user_token": True},
            },
        )
        self.manage("api_db", "sync")
        self.manage("cell_v2", "map_cell0")
        self.manage("cell_v2", "create_cell", "--name=cell1")
        self.manage("db", "sync")

    def start(self) -> None:
        for name in ("nova-conductor", "nova-scheduler"):
            self._launch(self._program(name), *self._files)
        paste = f"{self.prefix}/etc/nova/api-paste.ini"
        env = {
            "OS_NOVA_CONFIG_DIR": str(self.folder),
            "OS_NOVA_CONFIG_FILES": f"{paste};nova.conf;{self.aliases.name}",
        }
        self._serve("nova.wsgi.osapi_compute:application", env, threads=4)
        self._log_in()
        self._wait_until_up(lambda: self.answers("/flavors"))

    def manage(self, *arguments: str) -> None:
        self._run(self._program("nova-manage"), *self._files, *arguments)
