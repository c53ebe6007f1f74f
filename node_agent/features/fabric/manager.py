"""Lets one thread or process at a time work on the fabric."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.conf.settings import Settings
from node_agent.features.fabric.fmpm import FabricManager
from node_agent.features.fabric.model import Claim, Listing
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Dependencies, Session
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.fabric.source import BoardSource
from node_agent.features.fabric.state import FabricFiles
from node_agent.host.attributes import Attributes
from node_agent.host.vitals import is_open
from node_agent.model.errors import BadInput, Refused
from node_agent.model.outcome import Report
from node_agent.state.locks import Lock

FABRIC = Lock(
    "fabric.lock",
    60.0,
    lambda: Refused(
        "FabricBusy",
        "Another operation has held the lock on the NVSwitch partitions for 60 s",
        "Find the holder of fabric.lock with `lslocks`, and try again.",
    ),
)


def program(settings: Settings) -> str:
    """Return the fmpm program to run. Under a sysroot it must be named in the configuration."""
    named = settings.of(FabricOptions).fmpm
    if settings.discovery.sysroot and not named:
        cause = "A sysroot is set, so the agent will not use this machine's Fabric Manager"
        raise BadInput("BadConfiguration", cause, "Name the program to use in [fabric] fmpm.")
    return named or "fmpm"


class Manager:
    """Opens sessions with Fabric Manager, under the fabric's lock."""

    def __init__(
        self,
        agent: Agent,
        fabric_manager: FabricManager,
        after_session: Callable[[Session], None] = lambda _: None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._agent = agent
        self._fabric_manager = _ReadOnly(fabric_manager) if agent.dry_run else fabric_manager
        self._after_session = after_session
        self._clock = clock
        self._files = FabricFiles(agent.settings.state_path, writes=not agent.dry_run)
        self._has_checked_state = False

    def recorded_claims(self) -> dict[int, Claim]:
        """Return the ledger's claims, once no change is under way."""
        with self._agent.store.exclusively(FABRIC):
            return self._files.ledger().claims

    @contextlib.contextmanager
    def session(self, facts: Facts, report: Report) -> Iterator[Session]:
        """Open a session under the fabric's lock.

        Never call libvirt inside it: libvirt may be waiting for its hook, which waits for the lock.
        """
        agent = self._agent
        if not self._has_checked_state:
            agent.store.read()  # This raises if the state is another sysroot's.
            self._has_checked_state = True
        options, source = agent.settings.of(FabricOptions), agent.part(BoardSource)
        dependencies = Dependencies(options, self._fabric_manager, self._files, report, self._clock)
        with agent.store.exclusively(FABRIC):
            attributes = Attributes(agent.sources.root)
            opened = frozenset(gpu for gpu in facts.gpus if is_open(attributes, gpu))
            session = Session(dependencies, replace(facts, opened=opened), source.seen)
            try:
                yield session
            finally:
                source.seen = session.board if session.board.modules else source.seen
                self._after_session(session)


class _ReadOnly:
    """A FabricManager for dry runs, which reads the real one and changes nothing."""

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
