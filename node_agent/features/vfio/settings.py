"""The [vfio] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import ADDRESS
from node_agent.model.pci import PciAddress


class VfioOptions(Group, section="vfio"):
    """Which GPUs the service binds at its start."""

    bind: tuple[PciAddress, ...] = option(
        cfg.ListOpt,
        item_type=ADDRESS,
        default=[],
        help="GPUs, by PCI address, whose IOMMU groups the service binds to VFIO when it starts.",
    )
