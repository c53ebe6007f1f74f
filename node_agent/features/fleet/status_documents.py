"""`status.gpu.mobility`, which each host writes and the planners read, and what they read beside.

Another host's agent may be older, so whatever a release has left out has a default.
"""

from typing import Any

import msgspec

from node_agent.documents import SparseDocument
from node_agent.status import Condition, LibvirtDetails, NumaNodeStatus


class SlotsStatus(SparseDocument, kw_only=True):
    """A card's devices of one kind, and how a flavor asks for one."""

    form: str
    type: str | None = None
    label: str | None = None
    used: int
    free: int
    idle: int = 0
    """How many of the free ones are mdevs that exist already."""
    reserved: int = 0
    per_provider: int | None = None
    resource_class: str | None = None
    traits: list[str] = []
    live_migratable: bool = False
    tagged_not_live: bool = False
    """Whether their device_spec says that they are not live_migratable, rather than nothing."""
    one_time_use: bool = False
    device_type: str | None = None
    product: str | None = None


class LayoutStatus(SparseDocument):
    """Types that an empty card can carry together, and how many of them in all."""

    types: list[str]
    room: int


class CardMobility(SparseDocument, kw_only=True):
    """What a card could take. While the guests are unknown, it has no slots."""

    gpu: str | None = None
    id: str
    model: str
    numa_node: int | None = None
    driver_version: str | None = None
    firmware_version: str | None = None
    fenced: bool = False
    fenced_by: list[str] = []
    held: bool = False
    unhealthy: bool = False
    unknown: bool = False
    in_plugin: bool = False
    slots: list[SlotsStatus] = []
    layouts: list[LayoutStatus] = []


class NeedStatus(SparseDocument, kw_only=True):
    """A device that a guest needs on its destination."""

    form: str
    card: str
    type: str | None = None
    model: str
    obstacle: str | None = None
    """Why it cannot move live."""


class GuestMobility(SparseDocument):
    """What a guest needs of a destination."""

    id: str
    name: str
    running: bool
    vcpus: int | None = None
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")
    needs: list[NeedStatus] = []
    other_devices: list[str] = []
    unknown_devices: list[str] = []
    cards: list[str] = []
    project_id: str | None = None
    """Only a guest with a GPU has it."""


class AliasStatus(SparseDocument):
    """One of Nova's PCI aliases."""

    name: str
    vendor: str | None = None
    product: str | None = None
    device_type: str | None = None
    resource_class: str | None = None
    traits: list[str] = []
    numa_policy: str | None = None
    in_placement: bool = False
    live_migratable: bool | None = None


class RoomStatus(SparseDocument):
    """What Placement has free of one of the root provider's classes."""

    free: int
    max_unit: int


class Mobility(SparseDocument):
    """What a host has free, and what its guests need."""

    nova_version: str | None = None
    decommissioned: bool = False
    disabled: bool = False
    other_traits: list[str] = []
    aliases: list[AliasStatus] = []
    permits_post_copy: bool = False
    leaves_for_older_hypervisor: bool = False
    """Whether the site's Nova skips its check of the destination's version in a live move."""
    room: dict[str, RoomStatus] = {}
    cards: list[CardMobility] | None = None
    other_devices: list[CardMobility] = []
    """The functions that Nova passes through and that are no GPUs, such as a card's audio."""
    guests: list[Any] | None = None
    """Each is a GuestMobility. They are parsed only for a host that drains, which few do."""


class FleetDetails(SparseDocument):
    """The fields of `status.gpu` that the planners read."""

    agent_version: str | None = None
    kernel: str | None = None
    numa_nodes: list[NumaNodeStatus] | None = None
    libvirt: LibvirtDetails | None = None
    traits: list[str] | None = None
    mobility: Mobility | None = None


class FleetStatusFields(SparseDocument):
    """The fields of a Hypervisor's status that the planners read. Others write the quantities."""

    gpu: FleetDetails | None = None
    conditions: list[Condition] | None = None
    domain_capabilities: dict[str, Any] | None = None
    capacity: dict[str, Any] | None = None
    effective_capacity: dict[str, Any] | None = None
    allocation: dict[str, Any] | None = None
