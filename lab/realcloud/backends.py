"""Nova's database and message bus."""

import os
from pathlib import Path

from lab import paths
from lab.servers.base import Server, unused_port

_DATABASES = ("nova", "nova_api", "nova_cell0")


class MySql(Server):
    def __init__(self, folder: Path, password: str) -> None:
        super().__init__(folder)
        self._password = password

    def connection(self, database: str) -> str:
        return f"mysql+pymysql://root:{self._password}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        statements = [f"alter user root@localhost identified by '{self._password}';"]
        statements += (f"create database {name} character set utf8mb3;" for name in _DATABASES)
        (self.folder / "init.sql").write_text("\n".join(statements))
        command = (
            *(paths.program(paths.BACKENDS, "mysqld"), "--no-defaults", "--user=root"),
            *(f"--datadir={self.folder}/data", "--skip-log-bin", "--performance-schema=off"),
            *("--innodb-flush-method=nosync", "--innodb-doublewrite=off"),
        )
        self._run(*command, "--initialize-insecure")
        self._launch(
            *command,
            *("--bind-address=127.0.0.1", f"--port={self.port}", "--socket=socket", "--mysqlx=off"),
            f"--init-file={self.folder}/init.sql",
        )
        self._wait_until_up(lambda: "ready for connections" in self.log())


class RabbitMq(Server):
    def __init__(self, folder: Path, password: str) -> None:
        super().__init__(folder)
        self._password = password

    def transport_url(self, address: str) -> str:
        return f"rabbit://nova:{self._password}@{address}:{self.port}/"

    def start(self) -> None:
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"default_user = nova\ndefault_pass = {self._password}\n"
        )
        env = {
            "PATH": f"{paths.BACKENDS}/bin:{os.defpath}",
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(unused_port()),
            "RABBITMQ_DIST_PORT": str(unused_port()),
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_CONFIG_FILE": f"{self.folder}/rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{self.folder}/data",
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            # Erlang would otherwise spin while it waits.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        # Left to itself, Erlang starts this as a daemon, which would outlive the lab.
        self._launch(paths.program(paths.BACKENDS, "epmd"), env=env)
        self._launch(paths.program(paths.BACKENDS, "rabbitmq-server"), env=env)
        self._wait_until_up(lambda: "startup complete" in self.log())
