"""One host's service behind the faulty proxies, and the faults that strike its process."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from lab import processes
from lab.cloud import Cloud
from lab.servers.faulty import FaultyProxy


class Usage(NamedTuple):
    mib: float
    threads: int
    descriptors: int


class Service:
    def __init__(
        self,
        cloud: Cloud,
        proxies: Sequence[FaultyProxy],
        folder: Path,
        name: str,
        faults: Counter[str],
    ) -> None:
        """The built host is expected at `folder`/host. `faults` counts what is done to it."""
        self.agent = cloud.enrol(folder / "agent", name, folder / "host")
        self._faults = faults
        self._running = contextlib.ExitStack()
        kubeconfig = folder / "kubeconfig"
        direct = cloud.kubernetes.kubeconfig.read_text()
        kubeconfig.write_text(direct.replace(cloud.kubernetes.url, proxies[0].url))
        self.agent.configure(
            discovery={"interval": 0.3},
            health={"grace": 0.2, "hold_down": 0},
            kubernetes={"kubeconfig": kubeconfig, "timeout": 1},
            placement={"endpoint": proxies[1].url, "timeout": 1},
        )

    def start(self) -> None:
        self._process = self._running.enter_context(self.agent.running())

    def close(self) -> None:
        self._running.close()

    def kill(self) -> None:
        self.check_log()
        self._process.kill()
        self.close()
        self._faults["kill -9"] += 1
        self.start()

    def fill_disk(self, chance: random.Random, meanwhile: Callable[[], None]) -> None:
        draft = self.agent.state_path / "state.new"
        with contextlib.suppress(FileExistsError):
            draft.symlink_to("/dev/full")
            self._faults["full disk"] += 1
            meanwhile()
            time.sleep(chance.uniform(0.3, 0.8))
            draft.unlink()

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"the service has ended:\n{self.agent.log()[-3000:]}")

    def check_log(self) -> None:
        if "Traceback" in (log := self.agent.log()):
            raise RuntimeError(log[log.index("Traceback") - 300 :][:4000])

    def usage(self) -> Usage:
        """Return the minimum of a few samples.

        Mapped files are left out. The kernel drops those at will, which would hide a leak.
        """
        pid, samples = self.agent.pid, []
        for _ in range(5):
            own_kib = processes.status(pid, "RssAnon") + processes.status(pid, "VmSwap")
            own_mib = round(own_kib / 1024, 1)
            samples.append((own_mib, processes.status(pid, "Threads"), processes.descriptors(pid)))
            time.sleep(0.07)
        return Usage(*map(min, zip(*samples, strict=True)))
