"""The Hypervisor's status as typed documents. Whoever writes it or reads it back uses these.

Another host's agent may be older, so whatever a release has left out has a default. A field that
is None is unknown, and is not written. Features add fields to `status.gpu` with types of their own.
"""

import msgspec

from node_agent.documents import Document, SparseDocument
from node_agent.model.finding import Severity
from node_agent.model.gpu import Health


class MdevTypeStatus(SparseDocument):
    """An mdev type. Both counts are for the whole card."""

    name: str
    description: str | None = None
    max_instances: int | None = None
    available_instances: int | None = None


class VgpuTypeStatus(SparseDocument):
    """A type that NVIDIA's vendor VFIO framework can create now."""

    name: str
    description: str


class GpuDevice(SparseDocument, kw_only=True):
    """A physical GPU, as in the Hypervisor's `status.gpuDevices`. What is unknown is left out."""

    pci_address: str
    vendor: str
    model: str
    vendor_id: str
    product_id: str
    driver: str | None = None
    numa_node: int | None = None
    iommu_group: int | None = None
    health: Health
    mdev_capable: bool
    mdev_types: list[MdevTypeStatus]
    vgpu_types: list[VgpuTypeStatus]
    health_reason: str | None = None
    health_message: str | None = None
    fenced: bool = False


class GroupMemberStatus(SparseDocument):
    """Another function in a card's IOMMU group."""

    pci_address: str
    pci_class: str | None = None
    driver: str | None = None


class VfStatus(SparseDocument):
    """A virtual function."""

    pci_address: str
    product_id: str | None = None
    driver: str | None = None
    iommu_group: int | None = None
    vgpu_type: str | None = None


class MdevStatus(SparseDocument, kw_only=True):
    """An mdev that exists."""

    uuid: str
    type: str | None = None
    parent: str
    iommu_group: int | None = None


class DeviceDetails(SparseDocument):
    """What `gpuDevices` has no field for, of a card that is present."""

    pci_address: str
    subsystem_id: str | None = None
    driver_version: str | None = None
    firmware_version: str | None = None
    iommu_group_members: list[GroupMemberStatus] = []
    total_vfs: int | None = None
    vfs: list[VfStatus] = []
    mdevs: list[MdevStatus] = []


class CardStatus(SparseDocument):
    """A card's identity, its offers and its next step. A card that has vanished keeps its entry."""

    pci_address: str
    slot: str | None = None
    serial: str | None = None
    uuid: str | None = None
    link_width: int | None = None
    offered_as: list[str] | None = None
    next_step: str | None = None
    next_step_message: str | None = None


class NumaNodeStatus(SparseDocument):
    """A NUMA node, with the kernel's list of its CPUs."""

    id: int
    cpus: str | None = None


class CellStatus(SparseDocument):
    """A NUMA cell as libvirt sees it, with the number of its CPUs."""

    id: int
    cpus: int | None = None
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")


class LibvirtDetails(SparseDocument):
    """The backend, its versions and its NUMA cells."""

    backend: str | None = None
    version: str | None = None
    hypervisor_version: str | None = None
    cells: list[CellStatus] | None = None


class GuestDevice(SparseDocument):
    """A part of a GPU that a guest has."""

    gpu: str | None = None
    function: str | None = None
    mdev: str | None = None
    mdev_type: str | None = None


class GuestStatus(SparseDocument):
    """A guest that has a GPU, or a part of one."""

    id: str
    name: str
    running: bool
    devices: list[GuestDevice]
    project_id: str | None = None


class TopologyRow(SparseDocument, kw_only=True):
    """One GPU's links to all. They are one string, which is a third of a list's size."""

    pci_address: str
    clique: int | None = None
    links: str


class VendorDeviceStatus(SparseDocument, kw_only=True):
    """A device that a vendor's file describes."""

    uuid: str
    vendor: str
    model: str
    minor: int | None = None
    pci_address: str | None = None
    resources: dict[str, str]
    healthy: bool | None = None
    message: str | None = None
    file: str


class LayoutType(SparseDocument):
    """A vGPU type that any layout of the host's file names for these cards."""

    name: str
    pci_addresses: list[str]
    id: str | None = None
    description: str | None = None


class VgpuChoice(SparseDocument):
    """A vGPU type that the host's cards of one model can take, and how many of it fit."""

    model: str
    id: str
    name: str
    count: int | None = None


class ReshapableCard(SparseDocument):
    """A card for which the host takes orders."""

    gpu: str
    tag: str
    can_share: bool = False
    can_pass_through: bool = False
    becoming: str | None = None
    """The type that it is about to be sold as, or `passthrough`."""
    changed_at: int | None = None
    answered: float | None = None
    """The time of the latest order that the host has taken up or declined."""


class Reshapable(SparseDocument):
    """`status.gpu.reshapable`. Only a host that can bring Nova along by itself has it."""

    cards: list[ReshapableCard]
    types: list[VgpuChoice] = []


class CardChange(Document, rename={"pci_address": "pciAddress", "was": "from"}):
    """One card in a plan of `reslice`. A type is a vGPU type, or `passthrough`."""

    host: str
    pci_address: str | None
    card: str
    """The card's tag."""
    model: str | None
    was: str | None
    to: str | None
    """None returns the card to its layout."""


class FenceStatus(SparseDocument):
    """A fence, and whether it keeps its GPU out of scheduling."""

    pci_address: str
    sources: list[str]
    reason: str
    since: str
    until: str
    enforced: bool
    effective: bool
    depends_on: str
    lifts_at: str | None = None
    method: str | None = None


class FindingStatus(Document, kw_only=True):
    """One of doctor's findings."""

    code: str
    severity: Severity
    device: str | None = None
    message: str
    remedy: str


class PublishedFinding(FindingStatus, omit_defaults=True):
    """A finding as the status has it. One that is about the host has no `device`."""


class UnfenceRequest(SparseDocument):
    """The annotation by which `unfence --host` has the host's service clear faults, or force."""

    id: str
    time: float
    address: str
    force: bool = False
    clear_faults: bool = False


class UnfenceAnswer(SparseDocument):
    """What has come of an UnfenceRequest."""

    id: str
    message: str
    errors: list[str] = []


class RecentEvent(SparseDocument):
    """One event of the host's history, without the kernel's lines."""

    time: str
    pci_address: str
    kind: str
    message: str


class CardFaults(SparseDocument, kw_only=True):
    """When one physical card has had faults in one slot."""

    card: str
    """The card's tag."""
    model: str
    serial: str | None = None
    pci_address: str
    slot: str
    times: list[int]
    """When the latest faults began, in seconds since 1970."""
    is_faulty: bool = False
    """Whether it is in this slot and has a fault now."""


class SuspectStatus(Document):
    """What the breakdowns at an address point to: `card`, `slot` or `undecided`."""

    pci_address: str
    suspect: str
    message: str


class HistoryStatus(SparseDocument):
    """`status.gpu.history`, the part of the host's history that is of use from a desk."""

    events: list[RecentEvent] = []
    faults: list[CardFaults] = []
    suspects: list[SuspectStatus] = []


class GpuDetails(SparseDocument):
    """`status.gpu`, which holds everything that `gpuDevices` has no field for."""

    count: int | None = None
    models: str | None = None
    agent_version: str | None = None
    kernel: str | None = None
    numa_nodes: list[NumaNodeStatus] | None = None
    devices: list[DeviceDetails] | None = None
    libvirt: LibvirtDetails | None = None
    guests_known: bool | None = None
    guests: list[GuestStatus] | None = None
    fences_known: bool | None = None
    topology: list[TopologyRow] | None = None
    vendor_devices: list[VendorDeviceStatus] = []
    traits: list[str] | None = None
    findings: list[PublishedFinding] | None = None
    fences: list[FenceStatus] | None = None
    cards: list[CardStatus] | None = None
    unfence_answer: UnfenceAnswer | None = None
    history: HistoryStatus | None = None


class Condition(SparseDocument):
    """The parts of anyone's condition that are read."""

    type: str
    status: str
    reason: str = ""
    message: str = ""


class HostStatus(SparseDocument):
    """What an agent publishes of its host's GPUs."""

    gpu_devices: list[GpuDevice]
    gpu: GpuDetails
    conditions: list[Condition] | None = None
