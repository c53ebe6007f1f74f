"""Writes the libvirt XML that gives a function to a guest."""

from node_agent.agent import binding
from node_agent.model.gpu import Function
from node_agent.model.pci import GroupMember, PciAddress, is_vfio_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.health import manual


def hostdev(snapshot: Snapshot, address: PciAddress) -> tuple[str, list[str]]:
    """Return the XML and warnings for a card, one of its VFs, or another member of its group."""
    for gpu in snapshot.host.gpus:
        others = binding.other_members(gpu)
        functions: list[Function | GroupMember] = [*gpu.functions, *others]
        if function := next((each for each in functions if each.address == address), None):
            binding.addresses_in_group(gpu)  # This refuses a card that has no group.
            blocking = [member.address for member in others if member.blocks_vfio]
            warnings = []
            if blocking and address == gpu.address:
                warnings.append(
                    f"{listed(blocking)} is in its IOMMU group, and must be on VFIO too."
                )
            # A vGPU of NVIDIA's vendor VFIO framework must stay on its driver.
            stays = any(vf.address == address and vf.vendor_vfio for vf in gpu.vfs)
            return _xml(address, managed=not (stays or is_vfio_driver(function.driver))), warnings
    raise manual.no_such_gpu(address, snapshot.health.gpus)


def _xml(address: PciAddress, managed: bool) -> str:
    """Return the XML. With `managed`, libvirt binds the device to VFIO while the guest runs."""
    names = ("domain", "bus", "slot", "function")
    place = " ".join(f"{name}='0x{part}'" for name, part in zip(names, address.fields, strict=True))
    return (
        f"<hostdev mode='subsystem' type='pci' managed='{'yes' if managed else 'no'}'>\n"
        "  <driver name='vfio'/>\n"
        f"  <source>\n    <address {place}/>\n  </source>\n"
        "</hostdev>\n"
    )
