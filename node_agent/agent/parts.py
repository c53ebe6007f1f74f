"""The two parts through which a feature takes part in the agent's work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from node_agent.agent.changes import Changes
from node_agent.agent.scan_requests import ScanRequests
from node_agent.model.health import NextStep
from node_agent.model.history import Card, History
from node_agent.model.hypervisor import StatusPart
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Links
from node_agent.model.task import Purpose, TaskEvent
from node_agent.model.usage import Contribution, Holder
from node_agent.publish.publisher import Publisher


@dataclass(frozen=True, slots=True)
class CardNotes:
    """What a feature adds to the facts of one card."""

    fields: Json = field(default_factory=dict)
    graver_step: NextStep | None = None
    """What to do if the card is Unhealthy, where the feature knows more than its faults tell."""
    warnings: tuple[str, ...] = ()


class Source:
    """Something more to read about the host. Every method has a default that does nothing."""

    def follow(self, requests: ScanRequests) -> None:
        """Start following it in the service, and ask for a scan when it may have changed."""

    def read_anew(self) -> None:
        """Ask now whatever `read` answers from memory. This may wait for a server."""

    def read(self) -> object | None:
        """Return the latest reading, for `Host.readings`. This must neither wait nor raise."""
        return None

    def contribute(self, snapshot: Snapshot) -> Contribution:
        """Return what the reading says about the GPUs. The snapshot has no usage yet."""
        return Contribution()

    def remember(self, snapshot: Snapshot, history: History) -> None:
        """Take note of a scan that has been saved, by the service or a command. Never raise."""

    def remember_event(self, card: Card, event: TaskEvent) -> None:
        """Take note of an attempt to change a card. Never raise."""

    def read_links(self, snapshot: Snapshot) -> Links | None:
        """Ask which cards are in partitions, since one is to be changed. Never raise."""
        return None

    def read_processes(
        self, snapshot: Snapshot, card: PciAddress, purpose: Purpose
    ) -> Sequence[Holder]:
        """Ask which processes run on a card that is to be changed. Never raise."""
        return ()

    def describe(self, card: PciAddress) -> CardNotes:
        """Return what it has to say to someone who looks after this card."""
        return CardNotes()


class Reconciler:
    """Acts on the snapshots. Every method has a default that does nothing."""

    def fence_sources(self) -> Collection[str]:
        """Return the sources of the fences that it will lift by itself. `unfence` leaves those."""
        return ()

    def publishers(self) -> Sequence[Publisher]:
        """Return its publishers. Each gets a thread, a backoff and metrics of its own."""
        return ()

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        """Return its share of the Hypervisor's status. `published` is the present `status.gpu`."""
        return StatusPart()

    def annotations(self) -> Mapping[str, str]:
        """Return what it keeps on the host in place of the Hypervisor's annotations."""
        return {}

    def sync(self, result: Changes) -> None:
        """Do once what it does in the service, for `node-agent sync`."""

    def release(self) -> None:
        """Undo its work on the cards of a host that is being decommissioned."""

    def start(self) -> None:
        """Set up its controllers. Only the service calls this and the methods below."""

    def wait_until_ready(self) -> None:
        """Wait, for a limited time, until systemd may start what is ordered after the service."""

    def on_snapshot(self, snapshot: Snapshot) -> None:
        """Take note of a new snapshot. This must not wait: the next scan waits for it."""

    def on_resync(self) -> None:
        """Check for drift, since `[discovery] interval` has passed or SIGHUP has come."""

    def stop(self) -> None:
        """Close what it has opened. The runner stops its controllers."""
