"""The verdict on each GPU, and on its fence."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from node_agent.model.gpu import Health
from node_agent.model.history import SwitchFault
from node_agent.model.pci import PciAddress, PciId

BY_FAULT, BY_COMMAND, BY_ANNOTATION, BY_FINDING = "fault", "command", "annotation", "finding"
BY_CLEANING = "cleaning"
"""The fence source of a card that a tenant has left dirty."""
RESERVED, ALLOCATION, KUBELET = "reserved", "allocation", "kubelet"


class Advice(enum.StrEnum):
    """What an Unhealthy card's faults call for, the mildest first."""

    WAIT = "wait"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"


@dataclass(frozen=True, slots=True)
class NextStep:
    """The one thing that a person should do about a card, and how."""

    action: Literal["none", "wait", "reset", "reboot", "reseat", "return"]
    message: str


@dataclass(frozen=True, slots=True)
class HealthRules:
    """The `[health]` options that decide verdicts and fences. Times are in seconds."""

    grace: float = 10
    hold_down: float = 300
    enforce: bool = True
    max_fenced: int | None = None
    max_fenced_percent: int = 50
    max_temperature: int = 85
    max_single_bit_errors: int = 0
    max_double_bit_errors: int = 0
    ignored_xids: frozenset[int] = frozenset()
    unhealthy_xids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Effect:
    """Whether a fence really keeps its GPU out of scheduling, and by which method."""

    effective: bool
    depends_on: str
    """What must hold for it to work, or why it does not."""
    method: str | None = None


PENDING = Effect(False, "The fence has not reached Placement yet.")
AWAITS_NOVA = Effect(
    False, "The GPU has no provider in Placement, since Nova has not reported yet."
)


@dataclass(frozen=True, slots=True)
class Fence:
    """Why a GPU is kept out of scheduling, and what will end that."""

    sources: tuple[str, ...]
    reason: str
    since: float
    until: str
    lifts_at: float | None = None
    withheld: str | None = None
    """Why the fence is not enforced, although faults call for it."""
    by_kubelet: bool = False
    """Whether a device plugin offers the GPU, so that the kubelet enforces the fence."""
    effect: Effect = PENDING


@dataclass(frozen=True, slots=True)
class GpuHealth:
    """The verdict on one GPU, with its fence."""

    address: PciAddress
    id: PciId
    vendor: str
    model: str
    numa_node: int | None
    present: bool
    health: Health
    reason: str | None = None
    message: str | None = None
    fence: Fence | None = None
    advice: Advice | None = None
    next_step: NextStep | None = None
    """None if it has no fault."""
    slot: str | None = None
    serial: str | None = None
    uuid: str | None = None
    widest_link: int | None = None
    firmware: str | None = None
    tag: str | None = None
    type_names: Mapping[str, str] = field(default_factory=dict)
    """The names of its vendor VFIO types by number, also of those that it no longer lists."""

    @property
    def is_fenced(self) -> bool:
        """Whether the agent means to keep it out of scheduling, which may not have worked."""
        return bool(self.fence and not self.fence.withheld)

    @property
    def fence_holds(self) -> bool:
        """Whether it really is out of scheduling. Only then may any output call it fenced."""
        return bool(self.fence and self.fence.effect.effective)


@dataclass(frozen=True, slots=True)
class HostHealth:
    """The verdicts on all of a host's GPUs."""

    gpus: Mapping[PciAddress, GpuHealth] = field(default_factory=dict)
    """The verdicts in address order, including those on GPUs that have vanished."""
    silent: frozenset[PciAddress] = frozenset()
    """The GPUs that are gone or do not answer, for however short a time."""
    notes: tuple[str, ...] = ()
    switch_faults: tuple[SwitchFault, ...] = ()
    others: tuple[str, ...] = ()
    """The faults of devices that have no PCI address."""
    timers: Mapping[PciAddress, float] = field(default_factory=dict, compare=False)
    """The next time at which a card's verdict changes without any new evidence."""

    @property
    def fenced(self) -> frozenset[PciAddress]:
        return frozenset(address for address, gpu in self.gpus.items() if gpu.is_fenced)


@dataclass(frozen=True, slots=True)
class Effects:
    """The effect of each fence, judged by the providers in Placement."""

    fences: Mapping[PciAddress, Effect] = field(default_factory=dict)
    still_reserved: frozenset[PciAddress] = frozenset()
    """The GPUs that have no fence, but that a reservation keeps wholly out of scheduling."""
    must_watch_host: bool = False
    """Whether the agent has an allocation, which must go as soon as it would be in Nova's way."""
    must_watch_tree: bool = False
    """Whether room can appear on a fenced GPU without an event, as when an allocation ends."""

    @property
    def must_watch(self) -> bool:
        return self.must_watch_host or self.must_watch_tree
