"""A host whose agent owns the provider tree. Its cards die, return, come and go."""

import contextlib
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import faults, hosts
from lab.cloud import Cloud
from lab.soak.other_writer import VGPU_PROVIDER, OtherWriter
from lab.soak.report import Report
from lab.soak.service import Service

T4, WHOLE, COMING_AND_GOING = "0000:3b:00.0", "0000:b1:00.0", "0000:e3:00.0"

_TRAITS = {"CUSTOM_NVIDIA_T4", "CUSTOM_NVIDIA_A100_40GB", "CUSTOM_VGPU_CAPABLE"}
_PASSING_TRAIT = "CUSTOM_NVIDIA_H100_80GB"


class OwnedHost:
    def __init__(
        self, cloud: Cloud, service: Service, folder: Path, chance: random.Random, report: Report
    ) -> None:
        self.service = service
        self._cloud, self._chance, self._report = cloud, chance, report
        self._agent, self._name = service.agent, service.agent.name
        self._host = hosts.empty_server(folder / "host")
        hosts.add_t4(self._host, T4)
        hosts.add_a100(self._host, WHOLE)
        self._agent.configure(placement={"mdev_types": "nvidia-230"})
        self._other_writer = OtherWriter(cloud, self._name, chance)
        self._dead: set[str] = set()
        self._plugged = self._state_was_lost = self._ever_lost = False

    def steps(self) -> list[Callable[[], None]]:
        """What may happen in a storm. The likelier steps are listed more often."""
        return [*[self._race] * 12, *[self._break_or_mend] * 3, self._plug_or_pull, self.fill_disk]

    def fill_disk(self) -> None:
        self.service.fill_disk(self._chance, self._break_or_mend)

    def corrupt_state(self) -> None:
        for name in ("state.copy", "state.json")[self._chance.randrange(2) :]:
            path = self._agent.state_path / name
            path.write_bytes(path.read_bytes()[: self._chance.randrange(200)])
        self._report.faults["corrupt state"] += 1
        self._state_was_lost = self._ever_lost = True

    def begin_calm(self) -> None:
        if not self._plugged:
            self._agent.api.call("DELETE", f"/v1/gpus/{COMING_AND_GOING}")

    def mend_all(self) -> bool:
        """Return whether any card was dead. If none was, the calm is over."""
        dead, self._dead = self._dead, set()
        for gpu in dead:
            faults.answer_again(self._host, gpu)
        self._state_was_lost &= bool(dead)
        return bool(dead)

    def problems(self) -> Iterator[str]:
        self._release_the_unproven()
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
