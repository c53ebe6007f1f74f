"""What the fabric's decisions need to know of the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from node_agent.features.fabric.model import GUEST, POD, PartitionHolder
from node_agent.model.errors import AgentError
from node_agent.model.gpu import Health
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.snapshot import Snapshot
from node_agent.model.topology import Topology
from node_agent.model.usage import Holder, HolderKind, Holding, Topic, Usage
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.topology import links

_TOPICS = {GUEST: Topic.GUESTS, POD: Topic.PODS}


@dataclass(frozen=True, slots=True)
class User:
    """A guest or a pod, with the GPUs that it was given together."""

    holder: PartitionHolder
    gpus: frozenset[PciAddress]
    running: bool = True
    whole: bool = True
    """False if it has a vGPU, whose partition needs a call that fmpm lacks."""


@dataclass(frozen=True, slots=True)
class Facts:
    """The host's GPUs and who uses them, as the decisions about partitions need them."""

    gpus: Mapping[PciAddress, PciId]
    """The NVIDIA GPUs that are on the bus."""
    boot: str | None = None
    usage: Usage = field(default_factory=Usage)
    dead: frozenset[PciAddress] = frozenset()
    """The GPUs that are Unhealthy or do not answer."""
    users: tuple[User, ...] = ()
    known: frozenset[str] = frozenset()
    """The kinds of holder for which `users` is complete."""
    obstacle: AgentError | None = field(default=None, compare=False)
    """Why a source of holders cannot be read."""
    opened: frozenset[PciAddress] = frozenset()
    """The GPUs on VFIO that some process has open."""
    read_at: float | None = field(default=None, compare=False)
    """When the holders began to be read. It is None for a cached reading, which ends no hold."""
    topology: Callable[[], Topology] = field(default=Topology, compare=False)


def of_hardware(host: Host) -> Facts:
    """Return the facts without any holders, for libvirt's hook, which must not ask for them."""
    dead = frozenset(gpu.address for gpu in host.gpus if gpu.health is Health.UNHEALTHY)
    return Facts(_nvidia(host), host.signals.boot, dead=dead)


def of(snapshot: Snapshot) -> Facts:
    host = snapshot.host
    facts = of_usage(_nvidia(host), snapshot.usage)
    return replace(facts, boot=host.signals.boot, topology=lambda: links.of(host))


def of_usage(gpus: Mapping[PciAddress, PciId], usage: Usage) -> Facts:
    unknown = {kind: usage.unknown[t] for kind, t in _TOPICS.items() if t in usage.unknown}
    # A replay has no libvirt to ask, which must not keep it from changing partitions.
    away = (each for each in unknown.values() if each.has_last_value or not each.excused)
    users = [
        User(
            PartitionHolder(
                h.kind.value, h.id, h.name, usage.kubelet_run if h.kind == POD else None
            ),
            frozenset(each.card for each in held if each.card),
            h.running,
            whole=all(each.whole for each in held),
        )
        for (h, _), held in requests(usage).items()
        if h.kind in _TOPICS
    ]
    return Facts(
        gpus,
        usage=usage,
        dead=frozenset(a for a, card in usage.cards.items() if card.unhealthy or not card.answers),
        users=tuple(users),
        known=frozenset(_TOPICS.keys() - unknown.keys()),
        obstacle=next((each.obstacle.error() for each in away), None),
    )


def requests(usage: Usage) -> dict[tuple[Holder, str], list[Holding]]:
    """Group the holdings that were given out together, by holder and request."""
    found: dict[tuple[Holder, str], list[Holding]] = {}
    for holder, held in usage.held_by(*HolderKind).items():
        for each in held:
            found.setdefault((holder, each.request), []).append(each)
    return found


def _nvidia(host: Host) -> dict[PciAddress, PciId]:
    return {gpu.address: gpu.id for gpu in host.gpus if gpu.id.vendor == NVIDIA}
