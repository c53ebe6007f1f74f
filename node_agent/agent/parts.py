"""The two parts through which a feature takes part in the agent's work."""

from collections.abc import Callable, Sequence

from node_agent.agent.changes import Changes
from node_agent.model.history import History
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution
from node_agent.publish.publisher import Publisher


class Source:
    """Something more to read about the host. Every method has a default that does nothing."""

    def follow(self, wake: Callable[[], None]) -> None:
        """Start following it in the service, and call `wake` when it may have changed."""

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


class Reconciler:
    """Acts on the snapshots. Every method has a default that does nothing."""

    fence_sources: tuple[str, ...] = ()
    """The sources of the fences that it sets, and will lift, while it changes cards."""

    def publishers(self) -> Sequence[Publisher]:
        """Return its publishers. Each gets a thread, a backoff and metrics of its own."""
        return ()

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        """Return its share of the Hypervisor's status. `published` is the present `status.gpu`."""
        return StatusPart()

    def sync(self, result: Changes) -> None:
        """Do once what it does in the service, for `node-agent sync`."""

    def release(self) -> None:
        """Undo its work on the cards of a host that is being decommissioned."""

    def start(self) -> None:
        """Start its threads. Only the service calls this and the methods below."""

    def wait_until_ready(self) -> None:
        """Wait, for a limited time, until systemd may start what is ordered after the service."""

    def on_snapshot(self, snapshot: Snapshot) -> None:
        """Take note of a new snapshot. This must not wait: the next scan waits for it."""

    def on_resync(self) -> None:
        """Check for drift, since `[discovery] interval` has passed or SIGHUP has come."""

    def stop(self) -> None:
        """Stop acting. Whatever is cut short must be safe to complete at the next start."""
