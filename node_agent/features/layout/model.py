"""What a layout asks for, and what a card has."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from node_agent.model.errors import BadInput, Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.hypervisor import OWN_PREFIX
from node_agent.model.order import Order
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.plain_json import Json, known
from node_agent.model.task import Impact, Purpose, Reach, TaskRecord, TaskStage
from node_agent.model.text import counted

LAYOUT_LABEL = f"{OWN_PREFIX}layout"
FENCE_SOURCE = "layout"
RESHAPING = Purpose(
    "layout", FENCE_SOURCE, "It is being reshaped", Impact.RESHAPE, Reach.CARD, outlasts_reboot=True
)
"""Each plan gives it the impact and the reach of its own steps."""
VFS_BEFORE = "vfsBefore"
"""The task's one note: the number of VFs that the card had."""

MIG_NAME = re.compile(r"(?:([1-8])c\.)?(([1-8])g\.[0-9]{1,4}gb(?:[+-][a-z][a-z.+,]*)?)")
"""Its groups are the compute slices of a split instance, the profile, and the profile's slices."""


class NotReady(Refused):
    """A card cannot be planned yet, since its driver has not come up."""


class NoLayoutChosen(BadInput):
    """The file is sound, but the option and the label name none of its layouts."""


class CannotFit(Refused):
    """A card cannot carry what the layout asks for."""

    def __init__(self, cause: str, remedy: str = "Correct the layout.") -> None:
        super().__init__("LayoutCannotFit", cause, remedy)


class State(enum.StrEnum):
    """How a card stands against its layout."""

    APPLIED = "applied"
    DRIFTED = "drifted"
    WAITING = "waiting"
    FAILED = "failed"
    UNMANAGED = "unmanaged"

    @property
    def predicate(self) -> str:
        """The words that follow a card's address in a sentence."""
        return f"has {self}" if self in (State.FAILED, State.DRIFTED) else f"is {self}"


class Dialect(enum.Enum):
    """Whose file format an entry comes from."""

    OWN = "layouts"
    MIG_PARTED = "mig-configs"
    VGPU_MANAGER = "vgpu-configs"


@dataclass(frozen=True, slots=True)
class Shape:
    """How one card is set up. What is None is left as it is, as far as the rest allows."""

    passthrough: bool = False
    vfs: int | None = None
    mig: Mapping[str, int] | None = None
    """The MIG instances by profile. An empty mapping means MIG mode with no instance."""
    mig_off: bool = False
    vgpus: Mapping[str, int | None] | None = None
    """The vGPUs by the name of their type. A count of None means as many as fit."""

    def as_entry(self) -> Json:
        """Return it as the keys of an entry in the layout file."""
        vgpus = dict(self.vgpus or {})
        instances = None if self.mig is None else dict(self.mig)
        return known(
            passthrough=self.passthrough or None,
            vfs=self.vfs,
            mig=False if self.mig_off else instances,
            vgpu=next(iter(vgpus)) if None in vgpus.values() else vgpus or None,
        )

    def __str__(self) -> str:
        words = ["passthrough"] if self.passthrough else []
        if self.vfs is not None:
            words.append(counted(self.vfs, "VF"))
        if self.mig_off or self.mig == {}:
            words.append("MIG off" if self.mig_off else "MIG on")
        counts = (*(self.mig or {}).items(), *(self.vgpus or {}).items())
        words += (name if count is None else f"{count} x {name}" for name, count in counts)
        return ", ".join(words) or "bare"


@dataclass(frozen=True, slots=True)
class Entry:
    """One entry of a layout. A card must meet every criterion that is not empty."""

    shape: Shape
    dialect: Dialect = Dialect.OWN
    models: tuple[str, ...] = ()
    """The names as slugs."""
    ids: tuple[tuple[PciId, PciId | None], ...] = ()
    """Pairs of an id and, optionally, a subsystem id."""
    addresses: tuple[PciAddress, ...] = ()
    indexes: tuple[int, ...] = ()
    """Positions among the host's NVIDIA cards, by address."""


@dataclass(frozen=True, slots=True)
class Layout:
    """A named list of entries, of which the last that picks a card wins."""

    name: str
    entries: tuple[Entry, ...]
    is_stand_in: bool = False
    """Whether it only stands in while the host has no layout, so that guests get their vGPUs."""
    orders: tuple[Order, ...] | None = None
    """What `reslice` has ordered in its place for single cards. None while that is unknown."""


NO_LAYOUT = Layout("that guests need", (), is_stand_in=True)


@dataclass(frozen=True, slots=True)
class VgpuKind:
    """A vGPU type, whether it is an mdev type or one of vendor VFIO."""

    id: str
    """The name of the mdev type, or the vendor VFIO type's number."""
    label: str
    limit: int | None = None
    memory_mib: int | None = None
    profile_id: int | None = None
    per_instance: int | None = None
    """How many fit on one MIG instance."""

    @property
    def number(self) -> str:
        """What NVIDIA's mdev type and vendor VFIO type have in common."""
        return self.id.removeprefix("nvidia-")

    @property
    def short_name(self) -> str:
        return self.label.rpartition(" ")[2]


@dataclass(frozen=True, slots=True)
class Vgpu:
    """An mdev, or the type on a vendor VFIO function, which has no UUID."""

    function: PciAddress | None
    type: str | None
    """The function and the type can be unknown for a vGPU that a guest names and that is gone."""
    uuid: str | None = None


@dataclass(frozen=True, slots=True)
class MigProfile:
    """A size of MIG instance, and the memory slices at which it can start."""

    id: int
    name: str
    starts: tuple[int, ...]
    size: int
    limit: int


@dataclass(frozen=True, slots=True)
class GpuInstance:
    """A MIG instance on a card."""

    id: int
    profile: str
    start: int
    size: int
    compute: tuple[int, ...] | None = None
    """The slices of each of its compute instances, sorted. None if they are unknown."""


@dataclass(frozen=True, slots=True)
class Mig:
    """A card's MIG state. `enabled` is None on a card without MIG."""

    enabled: bool | None
    pending: bool | None = None
    profiles: tuple[MigProfile, ...] = ()
    instances: tuple[GpuInstance, ...] = ()


@dataclass(frozen=True, slots=True)
class Modes:
    """A card's vGPU modes. Each is None where the driver does not say."""

    sriov: bool | None = None
    can_mix: bool | None = None
    mixes: bool | None = None
    """Whether it is in heterogeneous mode, which allows vGPUs of several sizes."""


class DriverView(Protocol):
    """What only NVIDIA's driver can tell of a card. Each part costs a run of nvidia-smi."""

    @property
    def mig(self) -> Mig | None:
        """None if the driver cannot be asked."""

    @property
    def modes(self) -> Modes: ...

    @property
    def kinds(self) -> tuple[VgpuKind, ...]: ...


@dataclass(frozen=True, slots=True)
class FormerOffer:
    """A card's vGPU types and its PCI classes before a change that Nova has yet to follow."""

    types: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class CardRecord:
    """What is remembered of one card."""

    id: PciId
    shape: Shape | None = None
    """The shape that it was last seen to have."""
    vgpus: tuple[Vgpu, ...] = ()
    """Its vGPUs as they were last seen, so that the same ones come back."""
    vfs: int = 0
    """How many VFs it was last seen to have, if it had any."""
    changed_at: float | None = None
    kinds: tuple[VgpuKind, ...] = ()
    """Its vGPU types, which it shows only at times."""
    knows_all_kinds: bool = False
    profiles: tuple[MigProfile, ...] = ()
    awaits_nova: FormerOffer | None = None
    """It is set from the start of a change until Placement offers exactly what the card is."""
    order: Order | None = None
    """The order that it has taken up."""
    declined: float | None = None
    """The time of the last order that came while it had a tenant, or too late."""


class RestartStage(enum.StrEnum):
    """How far a restart of nova-compute has come. Each stage is recorded before it begins."""

    NONE = "none"
    REFUSED = "refused"
    """The restart would do harm, or cannot be made. Nothing has been touched."""
    NOVA_STOPPED = "novaStopped"
    """Someone has stopped nova-compute. Its file is written, and it is theirs to start."""
    NOVA_STARTING = "novaStarting"
    """nova-compute has just been started with the right file, and needs only time."""
    QUEUED = "queued"
    """The host waits for one of the cluster's places."""
    CLOSING = "closing"
    """The host is closed, and waits until nothing is in flight."""
    BUSY = "busy"
    """The host did not get quiet, and is open again."""
    RESTARTING = "restarting"
    REPORTING = "reporting"
    """Nova has been restarted, and has yet to report the cards."""
    UNDOING = "undoing"
    UNDONE = "undone"
    """Nova has been restarted with the earlier file, and is given time to start."""
    FAILED = "failed"
    """The host is open again, and keeps its place."""

    @property
    def has_touched_nova(self) -> bool:
        stage = RestartStage
        return self in (stage.RESTARTING, stage.REPORTING, stage.UNDOING, stage.UNDONE)

    @property
    def is_closed(self) -> bool:
        return self.has_touched_nova or self is RestartStage.CLOSING

    @property
    def may_have_place(self) -> bool:
        return self.is_closed or self in (RestartStage.QUEUED, RestartStage.FAILED)


@dataclass(frozen=True, slots=True)
class Restart:
    """The content of restart.json."""

    stage: RestartStage = RestartStage.NONE
    since: float = 0.0
    message: str = ""
    """What it waits for, or what has gone wrong."""
    root: str | None = None
    """The UUID of the root provider that is closed."""
    path: str = ""
    text: str = ""
    earlier_text: str | None = None
    """The file's earlier bytes as Latin-1, or None if there was no file."""
    log_size: int = 0
    """How long Nova's log was before the restart."""
    in_the_way: tuple[str, ...] = ()
    """The consumers and domains for which the host did not get quiet."""


@dataclass(frozen=True, slots=True)
class Record:
    """The content of layout.json."""

    label: str | None = None
    """The Hypervisor's label as it was last seen, for when Kubernetes cannot be asked."""
    cards: Mapping[PciAddress, CardRecord] = field(default_factory=dict)

    def of(self, gpu: Gpu) -> CardRecord:
        found = self.cards.get(gpu.address)
        return found if found and found.id == gpu.id else CardRecord(gpu.id)

    def order_for(self, tag: str | None) -> Order | None:
        """Return the order that this card has taken up, at whichever address it was then."""
        taken = (
            card.order for card in self.cards.values() if card.order and card.order.card == tag
        )
        return max(taken, key=lambda order: order.time, default=None)

    def with_card(self, address: PciAddress, card: CardRecord) -> "Record":
        return replace(self, cards={**self.cards, address: card})


@dataclass(frozen=True, slots=True)
class Card:
    """All that a plan for one card is made from."""

    gpu: Gpu
    driver: DriverView
    record: CardRecord
    host_name: str = ""
    host_driver: str | None = None
    """The loaded driver to bind it to, if it is not on one of the host's."""
    defined: tuple[Mdev, ...] = ()
    held: tuple[Vgpu, ...] = ()
    """The vGPUs that guests name, whether or not they exist."""
    task: TaskRecord | None = None
    """The change that is under way on it, or has not ended well."""
    type_names: Mapping[str, str] = field(default_factory=dict)
    """The names of the vendor VFIO types that its model has listed on this host, by number."""
    tag: str | None = None
    order: Order | None = None
    """The order that takes the place of its layout, whether or not it has been taken up yet."""

    @property
    def has_new_order(self) -> bool:
        return self.order not in (None, self.record.order)

    @property
    def is_half_changed(self) -> bool:
        return bool(self.task and self.task.has_touched_card)

    @property
    def failure(self) -> str | None:
        return self.task.reason if self.task and self.task.stage is TaskStage.FAILED else None

    @property
    def vfs_before(self) -> int:
        """How many VFs it had before the change that has not ended."""
        return int(self.task.notes.get(VFS_BEFORE, 0)) if self.task else 0


def vgpus_on(gpu: Gpu) -> list[Vgpu]:
    typed = (
        Vgpu(function.address, str(function.vendor_vfio.current))
        for function in gpu.functions
        if function.vendor_vfio and function.vendor_vfio.current
    )
    return [*(Vgpu(mdev.parent, mdev.type, mdev.uuid) for mdev in gpu.mdevs), *typed]
