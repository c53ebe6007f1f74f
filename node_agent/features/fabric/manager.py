"""Gives out turns at the fabric, one at a time among all threads and processes."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.features.fabric import settings
from node_agent.features.fabric.fmpm import FabricManager, Fmpm
from node_agent.features.fabric.model import Board, Claim, Listing
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Dependencies, Session
from node_agent.features.fabric.state import FabricFiles
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot, open_sysroot
from node_agent.model.errors import BadInput, Refused
from node_agent.model.outcome import Report
from node_agent.model.pci import PciAddress, is_vfio_driver
from node_agent.state.locks import Lock

FABRIC = Lock(
    "settings.lock",
    60.0,
    lambda: Refused(
        "FabricBusy",
        "Others have been changing the NVSwitch partitions for 60 s",
        "Find the holder of settings.lock with `lslocks`, and try again.",
    ),
)


def program(conf: cfg.ConfigOpts) -> str:
    if not conf.fabric.enabled:
        raise settings.switched_off()
    if conf.discovery.sysroot and not conf.fabric.fmpm:
        cause = "This machine's Fabric Manager has nothing to do with a sysroot"
        raise BadInput("BadConfiguration", cause, "Name the program to use in [fabric] fmpm.")
    return str(conf.fabric.fmpm or "fmpm")


class Manager:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        dry_run: bool = False,
        fabric_manager: FabricManager | None = None,
        clock: Callable[[], float] = time.time,
        after_turn: Callable[[Session], None] = lambda _: None,
    ) -> None:
        options = conf.fabric
        self._conf = conf
        self._fabric_manager = fabric_manager or Fmpm(
            program(conf), options.address, options.timeout
        )
        self._dry_run = dry_run
        self._clock = clock
        self._after_turn = after_turn
        self._root = open_sysroot(conf.discovery.sysroot)
        self._store = survey.open_store(conf, dry_run)
        self._store.read()  # Refuses another sysroot's state.
        self._board: Board | None = None

    def recorded_claims(self) -> dict[int, Claim]:
        """Once no change is under way."""
        with self._store.exclusively(FABRIC):
            return FabricFiles(self._conf.state_path).ledger().claims

    @contextlib.contextmanager
    def turn(self, facts: Facts, report: Report, dry_run: bool = False) -> Iterator[Session]:
        """Ask libvirt nothing inside it: libvirt may be waiting for its hook, and that for this."""
        dry_run |= self._dry_run
        client = _Rehearsal(self._fabric_manager) if dry_run else self._fabric_manager
        files = FabricFiles(self._conf.state_path, writes=not dry_run)
        with self._store.exclusively(FABRIC):
            facts = replace(facts, opened=_opened(self._root, facts.gpus))
            session = Session(
                Dependencies(self._conf, client, files, report, self._clock), facts, self._board
            )
            try:
                yield session
            finally:
                if dry_run == self._dry_run:
                    self._board = session.board if session.board.modules else self._board
                    self._after_turn(session)


class _Rehearsal:
    """Reads Fabric Manager, and changes nothing."""

    def __init__(self, real: FabricManager) -> None:
        self._real = real

    def listing(self) -> Listing:
        return self._real.listing()

    def activate(self, partition: int) -> None:
        pass

    def deactivate(self, partition: int) -> None:
        pass

    def set_active(self, partitions: Collection[int]) -> None:
        pass


def _opened(root: Sysroot, gpus: Collection[PciAddress]) -> frozenset[PciAddress]:
    """vfio-pci keeps a device enabled exactly while a process has it open."""
    attributes = Attributes(root)
    return frozenset(
        gpu
        for gpu in gpus
        if attributes.count(f"{PCI_DEVICES}/{gpu}/enable")
        and is_vfio_driver(attributes.link_name(f"{PCI_DEVICES}/{gpu}/driver"))
    )
