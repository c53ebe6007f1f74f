"""The [vfio] group."""

from node_agent.conf.group import Group, items
from node_agent.conf.types import ADDRESS
from node_agent.model.pci import PciAddress

FENCE_SOURCE = "vfio"


class VfioOptions(Group, section="vfio"):
    """Which GPUs the service binds to VFIO when it starts."""

    bind: tuple[PciAddress, ...] = items(
        "GPUs, by PCI address, whose IOMMU groups the service binds to VFIO when it starts.",
        item_type=ADDRESS,
    )
