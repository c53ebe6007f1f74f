"""The installed `node-agent`, run as an operator runs it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lab import guests, paths, uevent
from lab.api import Api
from lab.inifile import Sections, write_ini
from lab.launcher import Forked, Launcher
from lab.servers.kubernetes import Kubernetes
from lab.servers.placement import Placement
from lab.waiting import until
from node_agent.agent import agent as core
from node_agent.agent.feature import build_agent
from node_agent.conf.loader import Configuration, Origin
from node_agent.conf.settings import Settings
from node_agent.service import FEATURES

Process = subprocess.Popen[bytes] | Forked

launcher: Launcher | None = None
"""The tests set this, so that their commands start quickly."""


def command(
    *arguments: object, program: Path = paths.NODE_AGENT
) -> subprocess.CompletedProcess[str]:
    words = [str(each) for each in (program, *arguments)]
    if launcher and program == paths.NODE_AGENT:
        return launcher.run(words, timeout=120)
    return subprocess.run(words, capture_output=True, text=True, timeout=120, cwd="/")


def start(*arguments: object, env: Mapping[str, str], log: IO[bytes]) -> Process:
    words = [str(word) for word in (paths.NODE_AGENT, *arguments)]
    if launcher:
        return launcher.start(words, env, log, log)
    streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    return subprocess.Popen(words, env=env, process_group=0, **streams)


def output(*arguments: object, program: Path = paths.NODE_AGENT) -> str:
    done = command(*arguments, program=program)
    if done.returncode:
        raise RuntimeError(f"node-agent ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


class Agent:
    def __init__(
        self,
        folder: Path,
        name: str,
        sysroot: Path,
        kubernetes: Kubernetes | None,
        placement: Placement | None,
    ) -> None:
        self.name = name
        self.config = folder / "node-agent.conf"
        self.state_path = folder / "state"
        self.log_path = folder / "node-agent.log"
        self.api = Api(self.state_path / "api.sock")
        self.pid = 0
        self._settings: Sections = {}
        folder.mkdir(parents=True, exist_ok=True)
        self.configure(
            DEFAULT={"host": name, "state_path": self.state_path},
            discovery={"sysroot": sysroot},
            kubernetes={"kubeconfig": kubernetes.kubeconfig} if kubernetes else {"enabled": False},
            placement=placement.credentials if placement else {"enabled": False},
        )
        if placement:
            self.configure(placement={"start_spread": 0})  # One host alone crowds nobody.

    def configure(self, **sections: dict[str, object]) -> None:
        """Add to the settings. A value of None removes one."""
        for section, options in sections.items():
            self._settings.setdefault(section, {}).update(options)
        write_ini(self.config, self._settings)

    def set_guests(self, *domains: str) -> None:
        """In libvirt's test driver, whose file each new connection reads again."""
        self.configure(
            libvirt={"uri": guests.driver_uri(self.config.with_name("node.xml"), domains)}
        )

    def command(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return command("--config-file", self.config, *arguments)

    def json(self, *arguments: object) -> Any:
        return json.loads(output("--config-file", self.config, *arguments, "--format", "json"))

    def findings(self) -> Any:
        done = self.command("doctor", "--format", "json")
        if done.returncode not in (0, 1) or done.stderr:
            raise RuntimeError(f"doctor ended with status {done.returncode}:\n{done.stderr}")
        return json.loads(done.stdout)["findings"]

    @contextlib.contextmanager
    def running(self, *arguments: str) -> Iterator[Process]:
        """Yields once the service has said that it is ready, as it does to systemd."""
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor,
            self.log_path.open("wb") as log,
        ):
            supervisor.bind("")
            supervisor.settimeout(0.1)
            env = os.environ | {"NOTIFY_SOCKET": "@" + supervisor.getsockname()[1:].decode()}
            process = start("--config-file", self.config, "run", *arguments, env=env, log=log)
            self.pid = process.pid
            self._supervisor = supervisor
            try:
                until(lambda: self._is_ready(process), pause=0)
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(20)
                finally:
                    process.kill()

    def notification(self) -> str | None:
        """The next thing that the running service tells systemd, if it comes within 0.1 s."""
        with contextlib.suppress(TimeoutError):
            return self._supervisor.recv(256).decode()
        return None

    def log(self) -> str:
        return self.log_path.read_text()

    def hang_up(self) -> None:
        assert self.pid, "the service has not been started"
        os.kill(self.pid, signal.SIGHUP)

    def uevent(self, subsystem: str = "pci", count: int = 1, device: str = "") -> None:
        assert self.pid, "the service has not been started"
        try:
            uevent.send(self.pid, subsystem, count, device)
        except PermissionError:
            sender = (
                sys.executable,
                "-B",
                "-m",
                "lab.uevent",
                str(self.pid),
                subsystem,
                str(count),
                device,
            )
            subprocess.run(("sudo", "-n", *sender), cwd=paths.PROJECT, check=True)

    def announce_change(self, device: str = "") -> str:
        """A built host has no kernel to do this. Returns what was sent."""
        assert self.pid, "the service has not been started"
        try:
            uevent.send(self.pid, device=device)
        except OSError:
            self.hang_up()
            return "SIGHUP"
        return "uevent"

    def _is_ready(self, process: Process) -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"node-agent ended with status {process.returncode}:\n{self.log()}")
        return "READY=1" in (self.notification() or "")


def settings_of(
    config: Path | str, sysroot: Path | None = None, publishes: bool = False
) -> Settings:
    """Load a configuration as the program does, for work in this process."""
    groups = [group for feature in FEATURES for group in feature.options]
    origin = Origin(
        [str(config)], sysroot=str(sysroot) if sysroot else None, publishes=publishes, groups=groups
    )
    return Configuration(origin).settings


def in_process(config: Path | str, dry_run: bool = True, publishes: bool = False) -> core.Agent:
    """Build the program's own Agent in this process."""
    return build_agent(settings_of(config, publishes=publishes), FEATURES, dry_run)
