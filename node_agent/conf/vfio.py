"""The [vfio] group."""

from oslo_config import cfg

from node_agent.conf.types import Address

GROUP = "vfio"

OPTIONS = [
    cfg.ListOpt(
        "bind",
        item_type=Address(),
        default=[],
        help="GPUs, by PCI address, whose IOMMU groups the service binds to VFIO when it starts.",
    ),
]
