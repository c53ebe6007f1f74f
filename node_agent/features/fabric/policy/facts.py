"""What the fabric's decisions need to know of the host."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from node_agent.features.fabric.model import GUEST, POD, Holder
from node_agent.features.kubelet.policy import pods
from node_agent.features.lifecycle.policy import access
from node_agent.model.errors import AgentError
from node_agent.model.gpu import Health
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.snapshot import Snapshot
from node_agent.model.topology import Topology
from node_agent.model.virt import LibvirtStatus
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.holdings import held_cards
from node_agent.policy.topology import links


@dataclass(frozen=True, slots=True)
class User:
    holder: Holder
    gpus: frozenset[PciAddress]
    running: bool = True
    whole: bool = True
    """False if it has a vGPU of one, which needs a call that fmpm lacks."""


@dataclass(frozen=True, slots=True)
class Facts:
    gpus: Mapping[PciAddress, PciId]
    """NVIDIA's, that are on the bus."""
    boot: str | None = None
    unfit: Mapping[PciAddress, str] = field(default_factory=dict)
    dead: frozenset[PciAddress] = frozenset()
    """Those of the unfit that are not merely fenced."""
    users: tuple[User, ...] = ()
    known: frozenset[str] = frozenset()
    """The kinds of holder of which `users` lacks none."""
    obstacle: AgentError | None = field(default=None, compare=False)
    """Why a source of holders cannot be read."""
    opened: frozenset[PciAddress] = frozenset()
    """GPUs on VFIO that some process has open."""
    kubelet: str | None = None
    read_at: float | None = field(default=None, compare=False)
    """When the reading of the holders began. None if it is an old one, which ends no hold."""
    topology: Callable[[], Topology] = field(default=Topology, compare=False)


def of_hardware(host: Host) -> Facts:
    """For libvirt's hook, which may ask nobody."""
    dead = frozenset(gpu.address for gpu in host.gpus if gpu.health is Health.UNHEALTHY)
    return Facts(_nvidia(host), host.signals.boot, dead=dead)


def of(snapshot: Snapshot) -> Facts:
    host, libvirt = snapshot.host, snapshot.host.libvirt
    guests, kubelet = access.unknown_guests(libvirt), access.unknown_pods(host)
    return Facts(
        gpus=_nvidia(host),
        boot=host.signals.boot,
        unfit=dict(_unfit(snapshot)),
        dead=snapshot.health.silent.union(
            a for a, gpu in snapshot.health.gpus.items() if gpu.health is Health.UNHEALTHY
        ),
        users=tuple(_users(snapshot)),
        known=frozenset(kind for kind, problem in ((GUEST, guests), (POD, kubelet)) if not problem),
        # A replay has no libvirt to ask, and may still try things out.
        obstacle=(None if libvirt.status is LibvirtStatus.OFF else guests) or kubelet,
        kubelet=host.pods.kubelet if host.pods else None,
        topology=lambda: links.of(host),
    )


def _nvidia(host: Host) -> dict[PciAddress, PciId]:
    return {gpu.address: gpu.id for gpu in host.gpus if gpu.id.vendor == NVIDIA}


def _unfit(snapshot: Snapshot) -> Iterator[tuple[PciAddress, str]]:
    for address, gpu in snapshot.health.gpus.items():
        if gpu.health is Health.UNHEALTHY:
            yield address, "is unhealthy"
        elif gpu.is_fenced:
            yield address, "is fenced"
        elif address in snapshot.health.silent:
            yield address, "does not answer"
        elif snapshot.lifecycle.decommission:
            yield address, "is decommissioned"


def _users(snapshot: Snapshot) -> Iterator[User]:
    for guest, held in held_cards(snapshot).items():
        yield User(
            Holder(GUEST, guest.id, guest.name),
            frozenset(each.gpu for each in held if each.gpu),
            guest.running,
            whole=not any(
                e.mdev or (e.gpu and e.function and _is_vf(snapshot, e.function)) for e in held
            ),
        )
    kubelet = snapshot.host.pods.kubelet if snapshot.host.pods else None
    for use in pods.uses(snapshot):
        yield User(Holder(POD, use.pod, use.pod, kubelet), use.gpus, whole=use.whole)


def _is_vf(snapshot: Snapshot, function: PciAddress) -> bool:
    return any(function in gpu.vfs for gpu in snapshot.gpus)
