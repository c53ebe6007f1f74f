"""The plan from which Nova's files and flavors are generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from node_agent.model.gpu import Function, Gpu, VgpuType
from node_agent.model.nova import TYPE_PF, TYPE_VF
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.text import slug
from node_agent.model.virt import NumaCell
from node_agent.policy import traits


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
    """It is `class_of_mdev_type`, unless a card that is in use has another."""


@dataclass(frozen=True, slots=True)
class PciCard:
    """A card that is offered as PCI devices: whole, or as its VFs."""

    gpu: Gpu
    traits: frozenset[str]
    model_trait: str
    functions: tuple[PciAddress, ...]
    id: PciId
    device_type: str
    name: str
    """An alias is defined once for the whole cloud, so its name holds all that it matches."""
    label: str
    vgpu_type: int | None = None
    """The vGPU type of its VFs, if it uses vendor VFIO."""
    resource_class: str | None = None
    kept_class: str | None = None
    """The other class that it has, and keeps for as long as it is in use."""
    managed: bool = True
    live_migratable: bool = False
    one_time_use: bool = False
    gpus_per_guest: int | None = None
    """For a GPU of an NVSwitch board, how many of this alias a guest must take."""

    @property
    def alias(self) -> str:
        return slug(self.name, "live" if self.live_migratable else "")


@dataclass(slots=True)
class Plan:
    """The cards that Nova is to offer on one host, and how."""

    root_name: str
    root_traits: frozenset[str]
    backend: str | None = None
    cells: tuple[NumaCell, ...] = ()
    mdev_cards: list[MdevCard] = field(default_factory=list)
    pci_cards: list[PciCard] = field(default_factory=list)
    migrate_vgpus: bool = False
    reports_pci: bool = False
    """Whether Nova has reported PCI devices before. It then refuses to start without that."""
    aliases_elsewhere: frozenset[str] = frozenset()
    """The aliases that another of Nova's files defines. Nova refuses to start with one twice."""
    warnings: list[str] = field(default_factory=list)


def class_of_mdev_type(name: str) -> str:
    """Return the type's own resource class. Placement knows nothing else of types."""
    return traits.custom_name("VGPU", name)


def as_pci_devices(
    gpu: Gpu, model_traits: Mapping[PciId, str], device_type: str, functions: Sequence[Function]
) -> PciCard:
    pci_id = PciId(gpu.id.vendor, functions[0].product_id or gpu.id.product)
    suffix = {TYPE_PF: "pf", TYPE_VF: "vf"}.get(device_type, "")
    return PciCard(
        gpu,
        *traits_of(gpu, model_traits),
        functions=tuple(function.address for function in functions),
        id=pci_id,
        device_type=device_type,
        name=slug(gpu.model, pci_id.product, suffix),
        label=f"{gpu.vendor} {gpu.model}",
    )


def as_vendor_vfio(card: PciCard, kind: VgpuType) -> PciCard:
    """Return the VFs as vGPUs of this type."""
    return replace(
        card,
        name=slug(card.gpu.model, "vgpu", str(kind.number)),
        label=kind.description,
        vgpu_type=kind.number,
        resource_class=traits.custom_name("VGPU", card.gpu.vendor, str(kind.number)),
    )


def traits_of(gpu: Gpu, model_traits: Mapping[PciId, str]) -> tuple[frozenset[str], str]:
    """Return all of the card's traits, and the one by which a flavor asks for its model."""
    names = traits.gpu_traits(gpu, model_traits)
    return names, traits.model_trait(gpu, model_traits) or min(names)
