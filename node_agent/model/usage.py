"""Who holds and owns each GPU, what fences it, and what is unknown. policy/usage.py judges it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from node_agent.model.errors import AgentError, Refused
from node_agent.model.finding import Finding
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.task import TaskRecord
from node_agent.model.use import Cleaner

LEAVING = "leaving"
"""The fence source of every card of a host that is being decommissioned."""


class HolderKind(enum.StrEnum):
    """The kinds of thing that can hold a GPU."""

    GUEST = "guest"
    POD = "pod"
    ALLOCATION = "allocation"
    PROCESS = "process"


@dataclass(frozen=True, slots=True)
class Holder:
    """A guest, a pod, the consumer of an allocation in Placement, or a process on the host."""

    kind: HolderKind
    id: str = ""
    name: str = ""
    running: bool = True


@dataclass(frozen=True, slots=True)
class Holding:
    """One device that one holder has."""

    holder: Holder
    card: PciAddress | None
    """None if the device is on no GPU, or is an mdev whose parent is unknown."""
    whole: bool = True
    """False for a VF or an mdev, which leaves the rest of the card to others."""
    function: PciAddress | None = None
    """The function, or an mdev's parent. An allocation of a VF does not say which one it is."""
    mdev: str | None = None
    mdev_type: str | None = None
    resource: str = ""
    device: str = ""
    """The resource and the device id under which the kubelet gave it to a pod."""
    request: str = ""
    """A holder's holdings that have the same value were given out together."""

    @property
    def part(self) -> str | None:
        """The mdev's UUID or the VF's address, if it is known."""
        is_vf = self.function and not self.mdev_type
        return self.mdev or (str(self.function) if is_vf else None)

    @property
    def is_unplaced(self) -> bool:
        """Whether it is an mdev that could be on any card."""
        return self.card is None and self.function is None


@dataclass(frozen=True, slots=True)
class Owner:
    """Who offers a card: Nova, Cyborg, the agent's own providers, or a device plugin."""

    name: str
    remedy: str = ""
    """How to take a card away from this owner, as a clause."""
    in_placement: bool = False


NOVA = Owner("Nova", "take it out of nova.conf", in_placement=True)
CYBORG = Owner("Cyborg", "disable it in Cyborg", in_placement=True)
AGENT = Owner("the agent", in_placement=True)


@dataclass(frozen=True, slots=True)
class Unit:
    """What a question is about: whole cards, or one VF or mdev of a card."""

    cards: tuple[PciAddress, ...]
    part: str | None = None
    """The VF's address or the mdev's UUID."""
    functions: frozenset[PciAddress] = frozenset()
    """Functions that go with the cards, such as the other members of their IOMMU group."""
    plugin: Owner | None = None
    """The device plugin that offers the unit. It must be the cards' only owner."""


class Topic(enum.Enum):
    """What can be unknown about the GPUs. Each value is the reason code of the refusal."""

    GUESTS = "GuestsUnknown"
    PODS = "PodsUnknown"
    ALLOCATIONS = "AllocationsUnknown"
    FENCES = "FencesUnknown"
    OWNERS = "OwnersUnknown"


@dataclass(frozen=True, slots=True)
class Obstacle:
    """Why a unit may not be given out or changed."""

    reason: str
    cause: str
    """A clause such as "0000:84:00.0 is fenced", or whole sentences for what is unknown."""
    remedy: str = ""
    kind: type[AgentError] = Refused
    held_by: HolderKind | None = None
    """The kind of the holder, if the obstacle is one."""
    is_doubt: bool = False
    """Whether it is something that cannot be read, and no fact about the unit."""
    yields_to_force: bool = False
    """Whether a person can vouch for what the agent cannot see."""

    def error(self) -> AgentError:
        return self.kind(self.reason, self.cause, self.remedy)


@dataclass(frozen=True, slots=True)
class Unknown:
    """A source that cannot be read now."""

    topic: Topic
    why: Obstacle
    has_last_value: bool = False
    excused: bool = False
    """Whether GPUs are still given out: the source has only just failed, or a replay lacks it."""

    @property
    def obstacle(self) -> Obstacle:
        return replace(self.why, is_doubt=True)


@dataclass(frozen=True, slots=True)
class Contribution:
    """What one source, of the core or of a feature, knows about the use of the GPUs."""

    holdings: tuple[Holding, ...] = ()
    unknown: Unknown | None = None
    owners: tuple[tuple[PciAddress, Owner], ...] = ()
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    kubelet_run: str | None = None
    cleaner: Cleaner | None = None
    remembered_mdevs: tuple[tuple[PciAddress, Mdev], ...] = ()
    """Each card's mdevs as they were last seen. They place a guest's mdev that no longer exists."""


@dataclass(frozen=True, slots=True)
class CardUsage:
    """What decides, apart from its holders, whether one card may be used."""

    fences: tuple[str, ...] = ()
    """Its fence sources. It is schedulable only while it has none."""
    owners: tuple[Owner, ...] = ()
    answers: bool = True
    unhealthy: bool = False
    """An Unhealthy card has no fence under `fencing = report`, or past `max_fenced`."""
    readable: bool = True
    on_vfio: bool = False
    has_vgpu: bool = False
    tasks: Mapping[str, TaskRecord] = field(default_factory=dict)

    @property
    def plugin(self) -> Owner | None:
        """The card's only owner, if that owner offers it outside Placement."""
        return self.owners[0] if len(self.owners) == 1 and not self.owners[0].in_placement else None


@dataclass(frozen=True, slots=True)
class Usage:
    """The use of all the host's GPUs, those that have vanished included."""

    cards: Mapping[PciAddress, CardUsage] = field(default_factory=dict)
    holdings: tuple[Holding, ...] = ()
    unknown: Mapping[Topic, Unknown] = field(default_factory=dict)
    kubelet_run: str | None = None
    """An id for this run of the kubelet. A restarted kubelet lists no pods until it has synced."""
    cleaner: Cleaner | None = None

    def is_cleaned(self, card: PciAddress) -> bool:
        """Whether the agent is to clean this card after each tenant."""
        return bool(self.cleaner and card in self.cleaner.cards)

    def guests_on(self, card: PciAddress) -> list[Holder]:
        found = (each.holder for each in self.holdings if each.card == card)
        return [each for each in dict.fromkeys(found) if each.kind is HolderKind.GUEST]

    def held_by(self, *kinds: HolderKind) -> dict[Holder, list[Holding]]:
        """Return the GPUs' devices and the mdevs that each holder of these kinds has."""
        found: dict[Holder, list[Holding]] = {}
        for each in self.holdings:
            if each.holder.kind in kinds and (each.card or each.mdev):
                found.setdefault(each.holder, []).append(each)
        return found
