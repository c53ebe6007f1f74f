"""The [vfio] group."""

from oslo_config import cfg, types

from node_agent.model.pci import PciAddress

GROUP = "vfio"


class _Address(types.String):
    def __call__(self, value: object) -> str:
        return str(PciAddress.parse_typed(str(value)))


OPTIONS = [
    cfg.ListOpt(
        "bind",
        item_type=_Address(),
        default=[],
        help="GPUs, by PCI address, whose IOMMU groups the service binds to VFIO when it starts.",
    ),
]
