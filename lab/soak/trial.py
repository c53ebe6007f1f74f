"""Storms of faults, each followed by a calm in which all must come right."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lab import faults, hosts, processes
from lab.cloud import Cloud
from lab.servers.faulty import FaultyProxy
from lab.soak.other_writer import VGPU_PROVIDER, OtherWriter
from lab.waiting import until

NAME = "soak"
T4, WHOLE, COMING_AND_GOING = "0000:3b:00.0", "0000:b1:00.0", "0000:e3:00.0"

_SHARE = 0.3
_STORM_FAULTS = 50
_CALM_SECONDS = 60
_TRAITS = {"CUSTOM_NVIDIA_T4", "CUSTOM_NVIDIA_A100_40GB", "CUSTOM_VGPU_CAPABLE"}
_PASSING_TRAIT = "CUSTOM_NVIDIA_H100_80GB"


class Usage(NamedTuple):
    mib: float
    threads: int
    descriptors: int


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    racing_writes: int = 0
    settling_seconds: list[float] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    """Of one process, after each storm that it has lived through."""

    @property
    def growth(self) -> list[str]:
        """A connection, or a passing thread, may be there at one moment and not at another.

        The first third is left out, since the heap first grows to hold a storm's garbage.
        """
        allowed, first, last = Usage(3, 2, 3), self.usage[len(self.usage) // 3], self.usage[-1]
        limits = zip(Usage._fields, first, last, allowed, strict=True)
        return [f"{name} grew from {a:g} to {b:g}" for name, a, b, most in limits if b - a > most]


class Trial:
    def __init__(self, cloud: Cloud, folder: Path, seed: int, name: str = NAME) -> None:
        self._cloud, self._name, self._chance = cloud, name, random.Random(seed)
        self._host = hosts.empty_server(folder / "host")
        hosts.add_t4(self._host, T4)
        hosts.add_a100(self._host, WHOLE)
        self._agent = cloud.enrol(folder / "agent", name, self._host.root)
        self._proxies = [FaultyProxy(each, seed) for each in (cloud.kubernetes, cloud.placement)]
        kubeconfig = folder / "kubeconfig"
        direct = cloud.kubernetes.kubeconfig.read_text()
        kubeconfig.write_text(direct.replace(cloud.kubernetes.url, self._proxies[0].url))
        self._agent.configure(
            discovery={"interval": 0.3},
            health={"grace": 0.2, "hold_down": 0},
            kubernetes={"kubeconfig": kubeconfig, "timeout": 1},
            placement={"endpoint": self._proxies[1].url, "timeout": 1, "mdev_types": "nvidia-230"},
        )
        self._other_writer = OtherWriter(cloud, name, self._chance)
        self._service = contextlib.ExitStack()
        self._dead: set[str] = set()
        self._plugged = self._state_was_lost = self._ever_lost = False
        self._report = Report()

    def run(self, count: int) -> Report:
        """One process lives through the first 60%, so that a leak would show."""
        with self._proxies[0], self._proxies[1], self._service:
            self._start()
            self._calm()
            storm = min(_STORM_FAULTS, count // 5)
            while (done := self._count()) < count:
                may_kill = done >= 0.6 * count
                self._storm(done + storm, may_kill)
                self._calm()
                if not may_kill:
                    self._report.usage.append(self._usage())
        for proxy in self._proxies:
            self._report.faults += proxy.injected
        return self._report

    def _count(self) -> int:
        return self._report.faults.total() + sum(each.injected.total() for each in self._proxies)

    def _start(self) -> None:
        self._process = self._service.enter_context(self._agent.running())

    def _storm(self, until_count: int, may_kill: bool) -> None:
        for proxy in self._proxies:
            proxy.share = _SHARE
        steps = [
            *[self._race] * 12,
            *[self._break_or_mend] * 3,
            self._plug_or_pull,
            self._fill_disk,
        ]
        due = [self._corrupt_state, self._fill_disk] * (self._chance.random() < 0.4)
        steps += [self._kill] * (2 * may_kill)
        due += [self._kill] * may_kill
        while due or self._count() < until_count:
            (due.pop() if due and self._chance.random() < 0.1 else self._chance.choice(steps))()
            time.sleep(self._chance.uniform(0, 0.2))
            if self._process.poll() is not None:
                raise RuntimeError(f"the service has ended:\n{self._agent.log()[-3000:]}")
        for proxy in self._proxies:
            proxy.share = 0

    def _race(self) -> None:
        self._other_writer.write()
        self._report.racing_writes += 1

    def _break_or_mend(self) -> None:
        gpu = self._chance.choice((T4, WHOLE))
        (faults.answer_again if gpu in self._dead else faults.fall_off_bus)(self._host, gpu)
        self._dead ^= {gpu}

    def _plug_or_pull(self) -> None:
        if self._plugged:
            self._host.remove(COMING_AND_GOING)
        else:
            self._host.add(COMING_AND_GOING, "10de:2331", driver="vfio-pci")
        self._plugged = not self._plugged

    def _fill_disk(self) -> None:
        draft = self._agent.state_path / "state.new"
        with contextlib.suppress(FileExistsError):
            draft.symlink_to("/dev/full")
            self._report.faults["full disk"] += 1
            self._break_or_mend()
            time.sleep(self._chance.uniform(0.3, 0.8))
            draft.unlink()

    def _corrupt_state(self) -> None:
        for name in ("state.copy", "state.json")[self._chance.randrange(2) :]:
            path = self._agent.state_path / name
            path.write_bytes(path.read_bytes()[: self._chance.randrange(200)])
        self._report.faults["corrupt state"] += 1
        self._state_was_lost = self._ever_lost = True

    def _kill(self) -> None:
        self._check_log()
        self._process.kill()
        self._service.close()
        self._report.faults["kill -9"] += 1
        self._start()

    def _calm(self) -> None:
        began = time.monotonic()
        if not self._plugged:
            self._agent.api.call("DELETE", f"/v1/gpus/{COMING_AND_GOING}")
        problems = ["not checked yet"]

        def is_right() -> bool:
            self._release_the_unproven()
            problems[:] = self._problems()
            return not problems

        try:
            until(is_right, _CALM_SECONDS, pause=0.2)
        except TimeoutError:
            raise RuntimeError(f"{problems}\n{self._agent.log()[-5000:]}") from None
        self._report.settling_seconds.append(time.monotonic() - began)
        if self._dead:  # A reservation that a fence hides must be there when that ends.
            while self._dead:
                faults.answer_again(self._host, self._dead.pop())
            self._calm()
        self._state_was_lost = False
        self._check_log()

    def _release_the_unproven(self) -> None:
        """As the manual has an operator do, where the agent says that it cannot prove its own."""
        warned = self._state_was_lost or "has changed since the agent set out" in self._agent.log()
        for name in self._cloud.placement.names(self._name)[1:] if warned else ():
            gpu = T4 if name.endswith(VGPU_PROVIDER) else name.rpartition("_")[2].lower()
            with contextlib.suppress(TypeError, OSError):  # It has just been deleted.
                full = all(
                    v["reserved"] == v["total"]
                    for v in self._cloud.placement.inventories(name).values()
                )
                if full and gpu not in self._dead and gpu not in self._cloud.fences(self._name):
                    self._release(name, gpu)

    def _release(self, provider: str, gpu: str) -> None:
        inventories = self._cloud.placement.inventories(provider)
        if gpu == T4:
            self._other_writer.reserve_again()
        else:
            released = {name: each | {"reserved": 0} for name, each in inventories.items()}
            self._cloud.placement.put(provider, "inventories", released)

    def _problems(self) -> Iterator[str]:
        cloud, name, placement = self._cloud, self._name, self._cloud.placement
        gpus = [T4, WHOLE, *[COMING_AND_GOING] * self._plugged]
        providers = {gpu: f"{name}_{VGPU_PROVIDER if gpu == T4 else gpu.upper()}" for gpu in gpus}
        if (found := placement.names(name)) != sorted((name, *providers.values())):
            yield f"the providers are {found}"
            return
        hypervisor = cloud.kubernetes.hypervisor(name)
        listed = {
            d["pciAddress"]: d["health"] for d in hypervisor.get("status", {}).get("gpuDevices", ())
        }
        if listed != {gpu: "Unhealthy" if gpu in self._dead else "Healthy" for gpu in gpus}:
            yield f"the status has {listed}"
        for gpu, provider in providers.items():
            offered = any(
                v["reserved"] < v["total"] for v in placement.inventories(provider).values()
            )
            if offered == (gpu in self._dead):
                yield f"{gpu} is {'offered' if offered else 'not offered'}"
        for traits in (placement.traits(name), set(hypervisor["spec"].get("customTraits", ()))):
            stale = _PASSING_TRAIT in traits and not (self._plugged or self._ever_lost)
            if stale or not traits >= _TRAITS.union([_PASSING_TRAIT] * self._plugged):
                yield f"the traits are {traits}"
        for kind in ("GPUPlacementSynced", "GPUHypervisorSynced"):
            if cloud.conditions(name).get(kind, {}).get("status") != "True":
                yield f"{kind} is not True"
        yield from self._other_writer.losses(T4 in self._dead)

    def _check_log(self) -> None:
        if "Traceback" in (log := self._agent.log()):
            raise RuntimeError(log[log.index("Traceback") - 300 :][:4000])

    def _usage(self) -> Usage:
        """Return the minimum of a few samples."""
        pid, samples = self._agent.pid, []
        for _ in range(5):
            resident = round(processes.status(pid, "VmRSS") / 1024, 1)
            samples.append((resident, processes.status(pid, "Threads"), processes.descriptors(pid)))
            time.sleep(0.07)
        return Usage(*map(min, zip(*samples, strict=True)))
