"""What `doctor` finds. Scripts and alerts match on the codes, so none is ever renamed."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from node_agent.model.pci import PciAddress


class Severity(enum.StrEnum):
    """How serious a finding is, the worst first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Code(enum.Enum):
    """The kind of a finding."""

    GPU_OFF_BUS = enum.auto()
    GPU_UNHEALTHY = enum.auto()
    GPU_DEGRADED = enum.auto()
    GPU_FENCED = enum.auto()
    GPU_STILL_SCHEDULABLE = enum.auto()
    NVSWITCH_FAULT = enum.auto()
    DEVICE_UNREADABLE = enum.auto()
    IOMMU_GROUP_MISSING = enum.auto()
    INTERRUPT_REMAPPING_MISSING = enum.auto()
    IOMMU_GROUP_NOT_VIABLE = enum.auto()
    IOMMU_GROUP_HAS_HOST_DEVICE = enum.auto()
    IOMMU_GROUP_SHARED = enum.auto()
    UNMANAGED_DEVICE_NOT_BOUND = enum.auto()
    VFIO_NODE_MISSING = enum.auto()
    PASSTHROUGH_PF_HAS_VFS = enum.auto()
    DEVICE_ON_WRONG_DRIVER = enum.auto()
    PLATFORM_KEEPS_DEVICE = enum.auto()
    DEVICE_OPEN_ON_HOST = enum.auto()

    VFS_DISABLED = enum.auto()
    VFS_WITHOUT_VGPU = enum.auto()
    MDEV_ON_VENDOR_VFIO = enum.auto()
    MDEV_ON_CLOUD_HYPERVISOR = enum.auto()
    MDEV_TYPE_UNSUPPORTED = enum.auto()
    MDEV_TYPE_UNAVAILABLE = enum.auto()
    MDEV_ADDRESS_IS_PF = enum.auto()
    MDEV_ADDRESS_UNKNOWN = enum.auto()
    VGPU_OVERCOMMITTED = enum.auto()
    MAX_INSTANCES_TOO_LOW = enum.auto()
    VF_TYPES_MIXED = enum.auto()
    MDEV_TYPE_UNCONFIGURED = enum.auto()
    MDEV_DEFINITION_ORPHANED = enum.auto()
    MDEV_NOT_RUNNING = enum.auto()
    VF_WITHOUT_VGPU_TYPE = enum.auto()

    GUEST_MDEV_MISSING = enum.auto()
    GUEST_DEVICE_MISSING = enum.auto()
    GUEST_DEVICE_UNMATCHED = enum.auto()
    LIBVIRT_DIFFERS = enum.auto()

    DEVICE_SPEC_UNMATCHED = enum.auto()
    GPU_OFFERED_TWICE = enum.auto()
    GPU_HAS_TWO_OWNERS = enum.auto()
    GPU_NOT_OFFERED = enum.auto()
    ALIAS_UNMATCHED = enum.auto()
    ALIAS_FOR_OTHER_HOSTS = enum.auto()
    ALIAS_NOT_LIVE_MIGRATABLE = enum.auto()
    POST_COPY_PERMITTED = enum.auto()
    ALIAS_REPEATED = enum.auto()
    NOVA_RELEASE_MATTERS = enum.auto()
    NOVA_OPTION_MISSPELT = enum.auto()
    NOVA_OPTION_IGNORED = enum.auto()
    NOVA_ORDER_UNKNOWN = enum.auto()

    NOVA_CONFIG_MISSING = enum.auto()
    NOVA_CONFIG_SYNTAX = enum.auto()
    NOVA_CONFIG_ENCODING = enum.auto()
    DEVICE_SPEC_INVALID = enum.auto()
    ALIAS_INVALID = enum.auto()
    MDEV_CONFIG_INVALID = enum.auto()
    PF_AND_VFS_MATCHED = enum.auto()
    VFS_MIXED = enum.auto()
    ONE_TIME_USE_ON_VF = enum.auto()
    LIVE_MIGRATABLE_UNSUPPORTED = enum.auto()
    PCI_REPORTING_TURNED_OFF = enum.auto()

    PASSTHROUGH_NOT_IN_PLACEMENT = enum.auto()
    PROVIDER_DEVICE_GONE = enum.auto()
    PROVIDER_DUPLICATE = enum.auto()
    PROVIDER_OVERSTOCKED = enum.auto()
    PROVIDER_MISSING = enum.auto()
    ALLOCATION_MISMATCH = enum.auto()

    LAYOUT_INVALID = enum.auto()
    LAYOUT_PICKS_NO_GPU = enum.auto()
    LAYOUT_NOVA_DIFFERS = enum.auto()
    NOVA_RESTART_NEEDED = enum.auto()
    NOVA_RESTART_UNDER_WAY = enum.auto()
    NOVA_RESTART_FAILED = enum.auto()
    NOVA_NOT_MANAGEABLE = enum.auto()

    CLEANING_FAILED = enum.auto()
    CLEANING_UNATTENDED = enum.auto()
    GPU_REUSED_UNCLEANED = enum.auto()
    GPU_NOT_CLEANED = enum.auto()
    CLEANING_CHECKS_SKIPPED = enum.auto()

    SERVICE_NOT_PERMITTED = enum.auto()
    CLEANING_COMMAND_MISSING = enum.auto()

    VENDOR_FILE_INVALID = enum.auto()
    VENDOR_DEVICE_REPEATED = enum.auto()
    VENDOR_DEVICE_ABSENT = enum.auto()
    NVLINK_FILE_INVALID = enum.auto()

    NOVA_NOT_CHECKED = enum.auto()
    LIBVIRT_NOT_CHECKED = enum.auto()
    PLACEMENT_NOT_CHECKED = enum.auto()
    HEALTH_NOT_CHECKED = enum.auto()

    @property
    def severity(self) -> Severity:
        if self in _INFO:
            return Severity.INFO
        return Severity.WARNING if self in _WARNINGS else Severity.ERROR


_WARNINGS = {
    Code.CLEANING_UNATTENDED,
    Code.GPU_REUSED_UNCLEANED,
    Code.GPU_NOT_CLEANED,
    Code.LAYOUT_PICKS_NO_GPU,
    Code.LAYOUT_NOVA_DIFFERS,
    Code.NOVA_RESTART_NEEDED,
    Code.VENDOR_FILE_INVALID,
    Code.VENDOR_DEVICE_REPEATED,
    Code.VENDOR_DEVICE_ABSENT,
    Code.NVLINK_FILE_INVALID,
    Code.GPU_DEGRADED,
    Code.DEVICE_UNREADABLE,
    Code.IOMMU_GROUP_SHARED,
    Code.MDEV_TYPE_UNCONFIGURED,
    Code.DEVICE_SPEC_UNMATCHED,
    Code.ALIAS_NOT_LIVE_MIGRATABLE,
    Code.POST_COPY_PERMITTED,
    Code.NOVA_OPTION_IGNORED,
    Code.ALIAS_REPEATED,
    Code.NOVA_RELEASE_MATTERS,
    Code.VF_WITHOUT_VGPU_TYPE,
    Code.NOVA_ORDER_UNKNOWN,
    Code.PASSTHROUGH_NOT_IN_PLACEMENT,
}
_INFO = {
    Code.NOVA_RESTART_UNDER_WAY,
    Code.CLEANING_CHECKS_SKIPPED,
    Code.GPU_FENCED,
    Code.GPU_STILL_SCHEDULABLE,
    Code.HEALTH_NOT_CHECKED,
    Code.GPU_NOT_OFFERED,
    Code.ALIAS_FOR_OTHER_HOSTS,
    Code.NOVA_NOT_CHECKED,
    Code.LIBVIRT_NOT_CHECKED,
    Code.PLACEMENT_NOT_CHECKED,
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One problem or remark from `doctor`, with its remedy."""

    code: Code
    device: PciAddress | None
    """The card's address, even when the evidence is about one of its VFs."""
    message: str
    remedy: str
    stops_guests: bool = False
    """Whether it is certain that a guest could not start on the card."""
    explains: frozenset[Code] = frozenset()
    """The findings that only follow from it: its card's, or without a card all of the host's."""

    @property
    def severity(self) -> Severity:
        return self.code.severity

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message} {self.remedy}"


def ordered(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings without duplicates, the worst first."""
    severities = list(Severity)
    return tuple(
        sorted(
            dict.fromkeys(findings),
            key=lambda each: (severities.index(each.severity), each.code.value, each.message),
        )
    )
