"""A host beside a played Nova. Its layout changes, and its cards are cleaned between tenants."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import requests

from lab import faults, hosts
from lab.cloud import Cloud
from lab.nvidia.driver import Driver
from lab.played_nova import PlayedNova
from lab.resets import Resets
from lab.restart_command import RestartCommand
from lab.soak.report import Report
from lab.soak.service import Service
from lab.waiting import until
from node_agent.policy import leases

CARDS = ("0000:17:00.0", "0000:3b:00.0")
_WHOLE, _WHOLE_CLASS = "passthrough: true", "CUSTOM_PCI_10DE_1EB8"
_CLASSES = {
    _WHOLE: _WHOLE_CLASS,
    "vgpu: {T4-4Q: 1}": "CUSTOM_VGPU_NVIDIA_232",
    "vgpu: {T4-1Q: 1}": "CUSTOM_VGPU_NVIDIA_230",
}


class NovaHost:
    def __init__(
        self, cloud: Cloud, service: Service, folder: Path, chance: random.Random, report: Report
    ) -> None:
        self.service = service
        self._cloud, self._chance, self._report = cloud, chance, report
        self._name = service.agent.name
        self._host = hosts.empty_server(folder / "host")
        self._layout, self._passed = folder / "layout.yaml", folder / "passed"
        self._conf = folder / "nova.conf.d/gpu.conf"
        self._nova = PlayedNova(cloud.placement, self._name, self._host, self._conf)
        self._nova_lock = threading.Lock()
        self._shapes = dict(zip(CARDS, _CLASSES, strict=False))
        self._tenants: dict[str, str] = {}
        """The allocation on each card that has a tenant."""
        self._cleanings_before: dict[str, int] = {}
        """How many cleanings each card had passed when its last tenant left."""
        self._harm: list[str] = []

    @contextlib.contextmanager
    def hardware(self) -> Iterator[None]:
        """Play the driver, the resets and Nova's restarts, and set the agent up for them."""
        faults.boot(self._host)
        with (
            Driver(self._host) as self._driver,
            Resets(self._host) as resets,
            RestartCommand(self._restart_for_agent) as command,
        ):
            for card in CARDS:
                self._driver.add(card, "T4")
                resets.equip(card)
            resets.on_reset = lambda card, _: self._note_touched(card)
            self._driver.after_effect = self._check_tenants_cards
            self._configure(command)
            yield

    def steps(self) -> list[Callable[[], None]]:
        """What may happen in a storm. The likelier steps are listed more often."""
        return [*[self.turn_tenant_over] * 5, self.change_layout, self.restart_nova, self.fill_disk]

    def change_layout(self) -> None:
        card = self._chance.choice(CARDS)
        is_whole = self._shapes[card] == _WHOLE
        others = [shape for shape in _CLASSES if shape != self._shapes[card]]
        self._shapes[card] = self._chance.choice(others if is_whole else [*others, *[_WHOLE] * 3])
        self._write_layout()
        self._report.work["layouts"] += 1

    def turn_tenant_over(self) -> None:
        if self._tenants and self._chance.random() < 0.6:
            self._let_go(self._chance.choice(sorted(self._tenants)))
        else:
            self.admit_tenant()

    def admit_tenant(self) -> None:
        with self._nova_lock, contextlib.suppress(requests.HTTPError, TypeError):
            offered = self._cloud.placement.candidates(self._name, f"MEMORY_MB:1,{_WHOLE_CLASS}:1")
            if cards := [name for name in offered if name != self._name]:
                self._let_in(self._chance.choice(cards))

    def restart_nova(self) -> None:
        """As an upgrade does, of which the agent is not told."""
        self._start_nova()
        self._report.faults["restart of Nova"] += 1

    def fill_disk(self) -> None:
        self.service.fill_disk(self._chance, self.turn_tenant_over)

    def begin_calm(self) -> None:
        for card in sorted(self._tenants):
            self._let_go(card)

    def problems(self) -> Iterator[str]:
        cloud, name = self._cloud, self._name
        if self._harm:
            raise RuntimeError(f"{self._harm}\n{self.service.agent.log()[-5000:]}")
        if fences := cloud.fences(name):
            yield f"the fences are {fences}"
            return
        for card, shape in self._shapes.items():
            provider = card.upper() if shape == _WHOLE else f"pci_0000_{card[5:7]}_00_0"
            offered = cloud.placement.answers(f"/resource_classes/{_CLASSES[shape]}") and (
                f"{name}_{provider}" in cloud.placement.candidates(name, f"{_CLASSES[shape]}:1")
            )
            if not offered or self._driver.driver_of(card) != _driver_for(shape):
                yield f"{card} is not offered as {shape}"
            elif self._is_dirty(card):
                yield f"{card} is offered uncleaned"
        if (sold := self._nova.on_sale()) != {_CLASSES[each] for each in self._shapes.values()}:
            yield f"{sold} are on sale"
        if not self._nova.is_open():
            yield "the host is closed"
        if cloud.kubernetes.answers(leases.path("default") + "/node-agent.nova-restart.0"):
            yield "a place for restarts is still taken"
        for kind in ("GPUPlacementSynced", "GPUHypervisorSynced"):
            if cloud.conditions(name).get(kind, {}).get("status") != "True":
                yield f"{kind} is not True"
        self._report.work["cleanings"] = len(self._passed.read_text().split())

    def _configure(self, command: RestartCommand) -> None:
        self._conf.parent.mkdir()
        self._conf.touch()
        self._passed.touch()
        self._write_layout()
        self.service.agent.set_guests()
        self.service.agent.configure(
            discovery={"vgpu_grace": 0},
            placement={"owner": "nova"},
            layout={"file": self._layout, **self._driver.options},
            cleaning={"enabled": True, "command": f"""sh -c 'echo "$0" >>{self._passed}'"""},
            nova={
                "version": "2025.2",
                "config_files": self._conf.parent,
                "managed_file": self._conf,
                "restart_command": command.line,
            },
        )

    def _write_layout(self) -> None:
        entries = (f"{{address: '{card}', {shape}}}" for card, shape in self._shapes.items())
        draft = self._layout.with_suffix(".new")
        draft.write_text(f"{{version: 1, layouts: {{all: [{', '.join(entries)}]}}}}")
        draft.replace(self._layout)

    def _let_in(self, provider: str) -> None:
        """Nova reserves a card for one use as soon as it is allocated."""
        placement, card = self._cloud.placement, provider.rpartition("_")[2].lower()
        self._tenants[card] = placement.allocate(provider, None, **{_WHOLE_CLASS: 1})
        if self._is_dirty(card):
            self._harm.append(f"{card} has gone to a tenant uncleaned")
        self._check_tenants_cards()
        reserved = {_WHOLE_CLASS: {"total": 1, "reserved": 1}}
        _despite_races(lambda: placement.put(provider, "inventories", reserved))
        self._report.work["tenants"] += 1

    def _let_go(self, card: str) -> None:
        self._cleanings_before[card] = self._cleanings(card)
        self._cloud.placement.call("DELETE", self._tenants.pop(card))

    def _cleanings(self, card: str) -> int:
        return self._passed.read_text().split().count(card)

    def _is_dirty(self, card: str) -> bool:
        return self._cleanings(card) == self._cleanings_before.get(card)

    def _note_touched(self, card: str) -> None:
        if card in self._tenants:
            self._harm.append(f"{card} was changed under its tenant")

    def _check_tenants_cards(self) -> None:
        for card in list(self._tenants):
            if self._driver.driver_of(card) != _driver_for(_WHOLE):
                self._note_touched(card)

    def _restart_for_agent(self) -> None:
        if self._nova.is_open():
            self._harm.append("Nova was restarted on an open host")
        self._start_nova()
        self._report.work["restarts of Nova by the agent"] += 1

    def _start_nova(self) -> None:
        with self._nova_lock:
            _despite_races(self._nova.start)


def _driver_for(shape: str) -> str:
    return "vfio-pci" if shape == _WHOLE else "nvidia"


def _despite_races(write: Callable[[], None]) -> None:
    """Repeat a write that has met one of the agent's, as Nova does."""

    def has_worked() -> bool:
        with contextlib.suppress(requests.HTTPError, TypeError, FileNotFoundError):
            write()
            return True
        return False

    until(has_worked)
