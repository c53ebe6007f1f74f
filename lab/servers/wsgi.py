"""An OpenStack service under gunicorn, with a log of its requests."""

from lab import paths
from lab.servers.base import Server


class WsgiServer(Server):
    prefix = paths.OPENSTACK

    def agent_requests(self) -> list[tuple[str, str]]:
        """Each request's method and path."""
        return [(method, path) for method, path, client in self._log() if "node-agent" in client]

    def writes(self) -> list[tuple[str, str]]:
        """From any client."""
        return [(method, path) for method, path, _ in self._log() if method != "GET"]

    def agent_writes(self) -> list[tuple[str, str]]:
        return [each for each in self.agent_requests() if each[0] != "GET"]

    def _log(self) -> list[list[str]]:
        lines = (self.folder / "access.log").read_text().split("\n")[:-1]
        return [line.split(" ", 2) for line in lines]

    def _serve(self, application: str, env: dict[str, str], threads: int = 1) -> None:
        settings = {
            "bind": f"127.0.0.1:{self.port}",
            "accesslog": "access.log",
            "access_log_format": "%(m)s %(U)s %(a)s",
            "control_socket_disable": True,
            "timeout": 0,
            "threads": threads,
        }
        # In a file, since Keystone would parse gunicorn's arguments as its own.
        lines = (f"{name} = {value!r}\n" for name, value in settings.items())
        hide_arguments = "import sys\ndel sys.argv[1:]\n"
        # Collecting among all that has been imported would slow down the requests.
        freeze = "import gc\npost_worker_init = lambda worker: gc.freeze()\n"
        (self.folder / "gunicorn.conf.py").write_text("".join(lines) + hide_arguments + freeze)
        self._launch(paths.program(self.prefix, "gunicorn"), application, env=env)
