"""Checks that the hardware can be passed through to a guest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Function, Gpu, Health
from node_agent.model.pci import (
    ISOLATE,
    TURN_IOMMU_ON,
    GroupMember,
    PciAddress,
    host_device_kind,
    is_passthrough_driver,
    is_vfio_driver,
)
from node_agent.model.snapshot import Offer
from node_agent.model.text import counted, listed
from node_agent.policy import memo
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import Match


class _Platform(NamedTuple):
    """What the host as a whole has to do with passing a card through."""

    vfio_nodes: frozenset[str]
    framebuffers: Mapping[PciAddress, str]
    lacks_interrupt_remapping: bool


def check(context: AuditContext) -> Iterator[Finding]:
    host = context.host
    hardware = host.hardware
    platform = _Platform(hardware.vfio_nodes, hardware.framebuffers, host.lacks_interrupt_remapping)
    for warning in hardware.warnings:
        yield Finding(Code.DEVICE_UNREADABLE, None, f"{warning}.", "Look in the kernel log.")
    for gpu in context.gpus:
        if gpu.health is Health.UNHEALTHY:
            verdict = context.snapshot.health.gpus.get(gpu.address)
            step = verdict.next_step if verdict and verdict.health is Health.UNHEALTHY else None
            yield Finding(
                Code.GPU_OFF_BUS,
                gpu.address,
                f"The config space of {gpu.address} reads all ones: it has fallen off the bus.",
                step.message if step else "Drain the host, and power-cycle it.",
            )
        functions = context.given_out(gpu)
        yield from _of_card(gpu, functions, context.mdev_offers(gpu), context.matches, platform)
        if _is_whole(gpu, functions):
            yield from _whole_card(context, gpu)


def _is_whole(gpu: Gpu, functions: Sequence[Function]) -> bool:
    """Whether the card itself is passed through. Its PF would be the first of `functions`."""
    return bool(functions) and functions[0].address == gpu.address


@memo.per_card
def _of_card(
    gpu: Gpu,
    functions: Sequence[Function],
    mdev_offers: Sequence[Offer],
    matches: Mapping[PciAddress, Match],
    platform: _Platform,
) -> Sequence[Finding]:
    return (
        *_vfio_nodes(gpu, matches, platform.vfio_nodes),
        *_groups_exist(gpu, functions, mdev_offers),
        *_kept_by_platform(gpu, functions, platform),
        *_vf_groups(gpu, functions),
    )


def _vfio_nodes(
    gpu: Gpu, matches: Mapping[PciAddress, Match], nodes: frozenset[str]
) -> Iterator[Finding]:
    lacking = [
        function
        for function in gpu.functions
        if is_vfio_driver(function.driver) and function.iommu_group is not None
        if not nodes & {str(function.iommu_group), f"devices/{function.vfio_device}"}
    ]
    if lacking:
        found = (matches.get(each.address) for each in lacking)
        # An empty /dev/vfio may be only a container's view of it.
        is_certain = bool(nodes) and any(each and not each.spec.managed for each in found)
        yield Finding(
            Code.VFIO_NODE_MISSING,
            gpu.address,
            f"{listed(each.address for each in lacking)} is bound to {lacking[0].driver}, but "
            f"/dev/vfio/{lacking[0].iommu_group} does not exist.",
            "Bind the device again. If the agent runs in a container, mount /dev/vfio into it.",
            stops_guests=is_certain,
        )


def _groups_exist(
    gpu: Gpu, functions: Sequence[Function], mdev_offers: Sequence[Offer]
) -> Iterator[Finding]:
    # An mdev has a group of its own, but one on a VF relies on the IOMMU for that VF.
    parents = {offer.function for offer in mdev_offers}
    offered = [*functions, *(vf for vf in gpu.vfs if parents and vf.address in parents)]
    if gpu.complete and (lacking := [f.address for f in offered if f.iommu_group is None]):
        yield Finding(
            Code.IOMMU_GROUP_MISSING,
            gpu.address,
            f"{listed(lacking)} is offered, but has no IOMMU group.",
            TURN_IOMMU_ON,
            stops_guests=True,
        )


def _vf_groups(gpu: Gpu, functions: Sequence[Function]) -> Iterator[Finding]:
    """Report VFs in their PF's IOMMU group, as without ACS. The PF's driver blocks that group."""
    group = gpu.physical.iommu_group
    caught = [f.address for f in functions if f is not gpu.physical and f.iommu_group == group]
    if caught and group is not None and gpu.driver and not is_passthrough_driver(gpu.driver):
        yield Finding(
            Code.IOMMU_GROUP_NOT_VIABLE,
            gpu.address,
            f"The VFs {listed(caught)} share IOMMU group {group} with their card, which must "
            f"stay on {gpu.driver}.",
            ISOLATE,
            stops_guests=True,
        )


def _kept_by_platform(
    gpu: Gpu, functions: Sequence[Function], platform: _Platform
) -> Iterator[Finding]:
    """Report what the firmware or the host's kernel keeps of an offered card."""
    if mapped := [each.address for each in functions if each.is_direct_mapped]:
        yield Finding(
            Code.PLATFORM_KEEPS_DEVICE,
            gpu.address,
            f"The firmware reserves memory for the IOMMU group of {listed(mapped)} (an RMRR, or a "
            "`direct` range in reserved_regions), so the kernel gives it to no guest.",
            "Turn the firmware's shared memory features off for that slot, update the firmware, or "
            "move the card to another slot.",
            stops_guests=True,
        )
    if functions and platform.lacks_interrupt_remapping:
        yield Finding(
            Code.INTERRUPT_REMAPPING_MISSING,
            gpu.address,
            f"{gpu.address} is offered, but the kernel has logged that the host has no interrupt "
            "remapping, without which VFIO gives no device to a guest.",
            "Turn interrupt remapping and x2APIC on in the firmware, and boot without "
            "intremap=off. On Arm, the firmware must describe the GIC's ITS.",
            stops_guests=True,
        )
    framebuffer = platform.framebuffers.get(gpu.address)
    if framebuffer and _is_whole(gpu, functions):
        yield Finding(
            Code.PLATFORM_KEEPS_DEVICE,
            gpu.address,
            f"The host's console ({framebuffer} in /proc/iomem) has part of the memory of "
            f"{gpu.address}, which VFIO must reserve for a guest.",
            "Make another display the primary one in the firmware, or boot with "
            "initcall_blacklist=sysfb_init.",
        )


def _whole_card(context: AuditContext, gpu: Gpu) -> Iterator[Finding]:
    if gpu.vfs:
        yield Finding(
            Code.PASSTHROUGH_PF_HAS_VFS,
            gpu.address,
            f"{gpu.address} is offered whole with {counted(len(gpu.vfs), 'VF')} on, and vfio-pci "
            "refuses such a card.",
            f"Turn them off (on NVIDIA: sriov-manage -d {gpu.address}), or offer the VFs instead.",
        )
    for member in gpu.group_members:
        if member.is_bridge or member.address in (vf.address for vf in gpu.vfs):
            continue
        if member.blocks_vfio and (finding := _member(context, gpu, member)):
            yield finding
        elif (other := context.cards.get(member.address)) and context.passed_through(other):
            message = f"{_shares(gpu, member)}, so they cannot go to different guests."
            yield Finding(Code.IOMMU_GROUP_SHARED, gpu.address, message, ISOLATE)


def _shares(gpu: Gpu, member: GroupMember) -> str:
    return f"{gpu.address} shares IOMMU group {gpu.physical.iommu_group} with {member.address}"


def _member(context: AuditContext, gpu: Gpu, member: GroupMember) -> Finding | None:
    shares, found = _shares(gpu, member), context.matches.get(member.address)
    # A guest that gets the member too has libvirt rebind it. Without a nova.conf, whoever takes
    # the card may take all of its functions.
    is_managed = bool(found and found.spec.managed)
    # An alias for the GPU and none for the member means that no flavor asks for the member.
    may_go_along = is_managed and (
        context.has_alias(member.address) or not context.has_alias(gpu.address)
    )
    is_certain = not (
        is_managed or (context.host.nova.absent and member.address.shares_slot(gpu.address))
    )
    if kind := host_device_kind(member.pci_class):
        return Finding(
            Code.IOMMU_GROUP_HAS_HOST_DEVICE,
            gpu.address,
            f"{shares}, a {kind} that the host drives with {member.driver}.",
            ISOLATE,
            is_certain,
        )
    # libvirt rebinds only what the guest gets, and another GPU is given out on its own.
    if may_go_along and member.address not in context.cards:
        return None
    return Finding(
        Code.IOMMU_GROUP_NOT_VIABLE,
        gpu.address,
        f"{shares}, which is on {member.driver} and which libvirt will not rebind.",
        f"Bind {member.address} to vfio-pci at boot. Or pass it through with the GPU, by a "
        "device_spec and an alias that the flavors ask for too.",
        is_certain,
    )
