"""An HGX board in a built host, with its Fabric Manager."""

import contextlib
import fcntl
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.fabric import fmpm, tables
from lab.sysfs import Sysfs
from node_agent.features.fabric.fmpm import Fmpm


@dataclass(frozen=True)
class Model:
    ids: str
    table: dict[int, list[int]]
    links: int
    buses: dict[str, int]
    """Module ids by bus. They do not follow the order of the buses."""
    gives_bus_ids: bool = False


def _buses(buses: str, *modules: int) -> dict[str, int]:
    return dict(zip(buses.split(), modules, strict=True))


MODELS = {
    "h200": Model(
        "10de:2335", tables.H200, 18, _buses("53 64 75 86 97 a8 b9 ca", 7, 5, 6, 8, 1, 3, 4, 2)
    ),
    "b200": Model(
        "10de:2901", tables.B200, 18, _buses("8f 90 96 97 c4 c5 cb cc", 6, 8, 7, 5, 2, 4, 3, 1)
    ),
    "a100": Model(
        "10de:20b2",
        tables.A100,
        12,
        {f"{0x20 + 8 * place:02x}": (place ^ 2) + 1 for place in range(16)},
        gives_bus_ids=True,
    ),
}


class Crash(BaseException):
    """The agent dies here."""


class InProcess(Fmpm):
    """The real client, with the stand-in called in this process and on the caller's clock."""

    def __init__(self, state: dict[str, Any], clock: Callable[[], float]) -> None:
        super().__init__("fmpm", None, timeout=0.05)  # Too short to wait for a retry.
        self.crash: tuple[str, bool] | None = None
        """At the next call with this flag; and whether that takes effect first."""
        self._state, self._clock = state, clock

    def _once(self, arguments: tuple[str, ...], seconds: float) -> tuple[int, str]:
        flag, value = (*arguments, "")[:2]
        if self.crash != (flag, False):
            code, text = fmpm.answer(self._state, flag, value, self._clock())
        if self.crash and self.crash[0] == flag:
            self.crash = None
            raise Crash
        return code % 256, text


class Hgx:
    def __init__(self, host: Sysfs, folder: Path, model: str = "h200", ids: str = "") -> None:
        self.host, self.model = host, MODELS[model]
        self.addresses = {n: f"0000:{bus}:00.0" for bus, n in self.model.buses.items()}
        """By module id."""
        for module, address in self.addresses.items():
            numa = (module - 1) * 2 // len(self.addresses)
            host.add(address, ids or self.model.ids, driver="vfio-pci", numa=numa, enable=0)
        folder.mkdir(parents=True, exist_ok=True)
        self.program, self.module_map = folder / "fmpm", folder / "modules.json"
        self.module_map.write_text(json.dumps({a: n for n, a in self.addresses.items()}))
        self._path = folder / "fabric-manager.json"
        bus_ids = {n: f"0000{address.upper()}" for n, address in self.addresses.items()}
        state: dict[str, object] = {
            "table": self.model.table,
            "links": self.model.links,
            "busIds": bus_ids if self.model.gives_bus_ids else {},
            "running": True,
            "waitingSince": None,
            "codeWhileWaiting": fmpm.NOT_CONFIGURED,
            "emptiesLists": False,
            **{name: [] for name in ("active", "calls", "faults", "failedLinks", "failedGpus")},
        }
        self._path.write_text(json.dumps(state))
        command = shlex.join((sys.executable, "-IS", fmpm.__file__, str(self._path)))
        self.program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.program.chmod(0o755)

    @property
    def settings(self) -> dict[str, object]:
        """For the agent's [fabric] group."""
        module_map = None if self.model.gives_bus_ids else self.module_map
        return {"enabled": True, "fmpm": self.program, "module_map": module_map}

    @property
    def active(self) -> set[int]:
        with self.state() as state:
            return set(state["active"])

    @property
    def changes(self) -> list[str]:
        """The calls that would change something."""
        with self.state() as state:
            return [each for each in state["calls"] if each.startswith(("-a", "-d", "--set"))]

    def gpus(self, partition: int) -> list[str]:
        return sorted(self.addresses[module] for module in self.model.table[partition])

    def set(self, **fields: object) -> None:
        with self.state() as state:
            state.update(fields)

    def restart(self, waits: bool = True) -> None:
        """With `waits`, as with FABRIC_MODE_RESTART=1."""
        self.set(running=True, active=[], waitingSince=time.time() if waits else None)

    def fail(self, flag: str, code: int = 0, times: int = 1, **how: object) -> None:
        """`how` may have `takesEffect`, `hang` and `output`."""
        with self.state() as state:
            fault = {"flag": flag, "code": code, "times": times, "takesEffect": False}
            state["faults"].append(fault | how)

    @contextlib.contextmanager
    def state(self) -> Iterator[dict[str, Any]]:
        with self._path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            state = json.load(file)
            yield state
            file.seek(0)
            file.write(json.dumps(state))
            file.truncate()
