"""Trait names, and which of them a host gets."""

import re
from collections.abc import Collection, Iterable, Mapping

from node_agent.model.gpu import Gpu
from node_agent.model.pci import GroupMember, PciAddress, PciId
from node_agent.model.snapshot import SeenGpu
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy import catalogue

PASSTHROUGH_CAPABLE = "CUSTOM_GPU_PASSTHROUGH_CAPABLE"
VGPU_CAPABLE = "CUSTOM_VGPU_CAPABLE"
UNHEALTHY = "CUSTOM_GPU_UNHEALTHY"
DISABLED = "COMPUTE_STATUS_DISABLED"

# Placement refuses a query that names a trait which does not exist, even as forbidden.
FLAVOR_TRAITS = frozenset({PASSTHROUGH_CAPABLE, VGPU_CAPABLE, UNHEALTHY})


def custom_name(*words: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", " ".join(("CUSTOM", *words)).upper())


def model_trait(gpu: Gpu, configured: Mapping[PciId, str]) -> str | None:
    if gpu.id in configured:
        return configured[gpu.id]
    model = catalogue.model_name(gpu.id, gpu.subsystem)
    return custom_name(catalogue.VENDORS[gpu.id.vendor], model) if model else gpu.vendors_trait


def gpu_traits(gpu: Gpu, configured: Mapping[PciId, str]) -> frozenset[str]:
    by_id = custom_name("GPU", gpu.id.vendor, gpu.id.product)
    return frozenset(filter(None, (by_id, model_trait(gpu, configured))))


def passthrough_blockers(gpu: Gpu, gpus: Collection[PciAddress]) -> list[GroupMember]:
    """Return the members of the GPU's IOMMU group that the host uses for something else.

    Bridges stay with the host. The card's other functions and other GPUs can go to the guest too.
    """
    return [
        member
        for member in gpu.group_members
        if member.blocks_vfio
        and not member.address.shares_slot(gpu.address)
        and member.address not in gpus
    ]


def root_traits(gpus: Iterable[SeenGpu], backend: str | None) -> frozenset[str]:
    traits: set[str] = set()
    for gpu in gpus:
        traits |= gpu.traits
        if gpu.passthrough:
            traits.add(PASSTHROUGH_CAPABLE)
        if gpu.vgpu and backend != CLOUD_HYPERVISOR:
            traits.add(VGPU_CAPABLE)
    return frozenset(traits)


def merge(current: Iterable[str], wanted: Iterable[str], own: Iterable[str]) -> frozenset[str]:
    """Return `current` with the wanted traits, and without unwanted ones that the agent added."""
    return frozenset(current).difference(own).union(wanted)


def is_partition_class(resource_class: str) -> bool:
    """Whether the class is one fixed NVSwitch partition, as CUSTOM_NVIDIA_H200_4X_P1 is."""
    return bool(re.search(r"_[0-9]+X_P[0-9]+$", resource_class))
