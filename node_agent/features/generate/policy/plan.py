"""The plan from which Nova's files and flavors are generated."""

from dataclasses import dataclass, field

from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.virt import NumaCell


@dataclass(frozen=True, slots=True)
class MdevCard:
    """A card that is offered as mdevs of one type."""

    gpu: Gpu
    traits: frozenset[str]
    model_trait: str
    type: str
    label: str
    """The type's display name, such as NVIDIA A2-4Q."""
    parents: tuple[PciAddress, ...]
    capacity: int | None
    """The card's limit, where its parents together would claim more than it can carry."""
    resource_class: str


@dataclass(frozen=True, slots=True)
class PciCard:
    """A card that is offered as PCI devices: whole, or as its VFs."""

    gpu: Gpu
    traits: frozenset[str]
    model_trait: str
    functions: tuple[PciAddress, ...]
    id: PciId
    device_type: str
    alias: str
    label: str
    vgpu_type: int | None = None
    """The vGPU type of its VFs, if it uses vendor VFIO."""
    resource_class: str | None = None
    managed: bool = True
    live_migratable: bool = False
    one_time_use: bool = False
    gpus_per_guest: int | None = None
    """For a GPU of an NVSwitch board, how many of this alias a guest must take."""


@dataclass(slots=True)
class Plan:
    """The cards that Nova is to offer on one host, and how."""

    root_name: str
    root_traits: frozenset[str]
    mixed: bool
    """Whether a flavor's trait could be met by the root while its vGPU comes from another card."""
    backend: str | None = None
    cells: tuple[NumaCell, ...] = ()
    mdev_cards: list[MdevCard] = field(default_factory=list)
    pci_cards: list[PciCard] = field(default_factory=list)
    migrate_vgpus: bool = False
    warnings: list[str] = field(default_factory=list)
