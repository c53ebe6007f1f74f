"""What a drain needs to know of a host: what it has free, and what its guests hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from node_agent.model.order import Order

MDEV, VENDOR_VGPU, VF, WHOLE = "mdev", "vgpu", "vf", "whole"
VCPU, PCPU, MEMORY, DISK = SIZE_CLASSES = "VCPU", "PCPU", "MEMORY_MB", "DISK_GB"
Strategy = Literal["live", "cold"]
SILENT = "silent"
"""Why a host is unavailable when its agent's Lease has expired."""


class Kind(NamedTuple):
    """A class of interchangeable devices."""

    form: str
    card: str
    """The card's vendor:product id."""
    type: str = ""


@dataclass(frozen=True, slots=True)
class Need:
    """One device that a guest holds, and so needs on its destination."""

    kind: Kind
    model: str
    obstacle: str | None = None
    """Why this device prevents a live migration, if it does."""


@dataclass(frozen=True, slots=True)
class Instance:
    """A guest, with what matters for moving it."""

    id: str
    name: str
    running: bool
    vcpus: int = 0
    memory_mib: int = 0
    needs: tuple[Need, ...] = ()
    other_devices: tuple[str, ...] = ()
    """The passed-through devices that are not GPUs."""
    unknown_devices: tuple[str, ...] = ()
    """The mdevs of an unknown type, for which no destination can be found."""
    cards: tuple[str, ...] = ()
    """The addresses of the cards that it is on."""


class Offer(NamedTuple):
    """How a flavor can ask for a card's devices of one kind."""

    resource_class: str | None = None
    """None if they have no provider in Placement."""
    traits: frozenset[str] = frozenset()
    device_type: str | None = None
    """Nova's type of PCI device. An mdev has none."""
    product: str | None = None
    """The product id of a VF, where it is not the card's."""
    per_provider: int | None = None
    """The most that is free on one provider, where the card has several."""
    label: str | None = None
    """The vGPU type as tenants know it."""


@dataclass(frozen=True, slots=True)
class Slots:
    """How many devices of one kind a card has in use and free."""

    kind: Kind
    used: int
    free: int
    idle: int = 0
    """How many of the free ones are existing mdevs, which take no more of the card."""
    live_migratable: bool = False
    reserved: int = 0
    """How many more would be free, if Placement did not have them reserved."""
    offer: Offer = field(default_factory=Offer)
    one_time_use: bool = False
    tagged_not_live: bool = False


class Layout(NamedTuple):
    """A set of mdev types that a card can carry together, and how many mdevs in all."""

    types: tuple[str, ...]
    limit: int


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU of a host. If it has `layouts`, it can take on only one of them."""

    id: str
    model: str
    fenced: bool = False
    held: bool = False
    unhealthy: bool = False
    """Whether it is unfit and still schedulable. No drain should use it."""
    unknown: bool = False
    """Whether its host cannot tell if it may be given out."""
    in_plugin: bool = False
    """Whether a device plugin offers it to pods, so that it has no slots for guests."""
    slots: tuple[Slots, ...] = ()
    layouts: tuple[Layout, ...] = ()
    fenced_by: tuple[str, ...] = ()
    """The sources of its fence, whether or not that holds."""
    numa_node: int | None = None
    driver: str | None = None
    firmware: str | None = None
    address: str | None = None

    @property
    def takes_guests(self) -> bool:
        return not (self.fenced or self.unhealthy or self.unknown)


class Versions(NamedTuple):
    """The versions on a host that decide whether a live migration can work."""

    libvirt: str | None = None
    qemu: str | None = None
    kernel: str | None = None
    nova: str | None = None
    vgpu_manager: str | None = None


class Room(NamedTuple):
    """What Placement has free on a host of one class, and the most that one guest may have."""

    resource_class: str
    free: int
    max_unit: int


class Alias(NamedTuple):
    """A `[pci] alias` of a host's nova.conf."""

    name: str
    vendor: str | None = None
    product: str | None = None
    device_type: str | None = None
    resource_class: str | None = None
    traits: frozenset[str] = frozenset()
    numa_policy: str = "legacy"
    in_placement: bool = False
    """Whether the scheduler asks Placement for its devices."""
    live_migratable: bool | None = None


@dataclass(frozen=True, slots=True)
class FleetHost:
    """A host of the fleet, as the source or a destination of a drain."""

    name: str
    zone: str | None = None
    backend: str | None = None
    unavailable: str | None = None
    versions: Versions = field(default_factory=Versions)
    free_vcpus: int | None = None
    free_memory_mib: int | None = None
    cards: tuple[Card, ...] | None = None
    """Its GPUs, or None if the host publishes nothing about them."""
    guests_known: bool = False
    layout_drift: tuple[str, str] | None = None
    """The reason and the message of GPULayoutApplied, while that is not true."""
    draining: bool = False
    """Whether it is in maintenance or has a running Eviction."""
    guests: tuple[Instance, ...] | None = None
    """Its guests, if they are known and the question needs them."""
    agent_version: str | None = None
    traits: frozenset[str] = frozenset()
    """The custom traits of its root provider."""
    aliases: tuple[Alias, ...] = ()
    numa_nodes: int | None = None
    other_devices: tuple[Card, ...] = ()
    """The devices that an alias can ask for and that are no GPUs, by kind."""
    permits_post_copy: bool = False
    leaves_for_older_hypervisor: bool = False
    shapes: "Shapes | None" = None
    """What `reslice` needs, if that has been asked for."""
    room: tuple[Room, ...] = ()
    """It is empty where Nova's root provider is unknown."""

    @property
    def pool(self) -> tuple[str | None, str | None]:
        """Guests move only among hosts that have the same zone and backend."""
        return self.zone, self.backend


class Reshapable(NamedTuple):
    """A card for which its host takes orders."""

    address: str
    tag: str
    can_share: bool
    can_pass_through: bool
    becoming: str | None = None
    changed_at: float | None = None
    answered: float | None = None


class Choice(NamedTuple):
    """A vGPU type that a model can take, and how many of it fit, if that is known."""

    model: str
    number: str
    name: str
    per_card: int | None


class Shapes(NamedTuple):
    """What a host's cards can become, and what has been ordered for them."""

    cards: tuple[Reshapable, ...] = ()
    choices: tuple[Choice, ...] = ()
    annotation: str | None = None
    orders: tuple[Order, ...] | None = ()
    """None if the annotation is malformed."""


@dataclass(frozen=True, slots=True)
class InstanceMove:
    """The planned move of one guest: its destination, live or cold, and why."""

    id: str
    name: str
    host: str
    running: bool
    strategy: Strategy
    destination: str | None
    reasons: list[str]


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A resource of which the other hosts have too little for a drain."""

    resource: str
    needed: int
    available: int
    short: int
    message: str

    @classmethod
    def of(cls, resource: str, needed: int, available: int, message: str) -> Self:
        return cls(resource, needed, available, needed - available, message)


@dataclass(frozen=True, slots=True)
class Drain:
    """The plan for moving every guest off some hosts at once."""

    hosts: tuple[str, ...]
    moves: tuple[InstanceMove, ...] = ()
    undecided: bool = False
    """Whether the solver reached its limit with neither a plan nor a proof that there is none."""
    shortfalls: tuple[Shortfall, ...] = ()
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many hosts were ruled out as destinations, by reason."""
    notes: tuple[str, ...] = ()

    @property
    def evictable(self) -> bool:
        return all(move.destination for move in self.moves)


@dataclass(frozen=True, slots=True)
class WaveMove:
    """One guest's move in a rollout. Waves are counted from 1."""

    wave: int
    id: str
    host: str
    destination: str
    strategy: Strategy = "cold"
    running: bool = True


@dataclass(frozen=True, slots=True)
class Blocked:
    """A host that a rollout cannot drain, and the cards that would free it, by model."""

    host: str
    message: str
    guests: tuple[str, ...] = ()
    cards: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Rollout:
    """An order in which to drain hosts. Each returns to service, empty, before the next wave."""

    waves: list[list[str]]
    moves: list[WaveMove]
    blocked: list[Blocked]
