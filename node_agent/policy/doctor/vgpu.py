"""Checks that the vGPUs that Nova is configured for can be created."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu
from node_agent.model.nova import MdevSection, NovaConfig
from node_agent.model.pci import MORE_ADDRESS_SPACE, PciAddress, PciId, is_passthrough_driver
from node_agent.model.snapshot import Offer
from node_agent.model.text import listed
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy import capacity, memo
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.inventory import configured_parents, section_for

_GENERATE = "`node-agent generate nova-conf` prints the right section."
_WITH_DISPLAY_MODE = {
    PciId(NVIDIA, product)
    for products in (
        "2230 2231 2233 2235",  # RTX A6000, A5000, A5500 and A40
        "26b1 26b2 26b3 26b5 26b9 26ba",  # RTX 6000, 5000 and 5880 Ada; L40, L40S and L20
        "2bb1 2bb4 2bb5",  # RTX PRO 6000
    )
    for product in products.split()
}


def check(context: AuditContext) -> Iterator[Finding]:
    for section in context.config.mdev_sections:
        if context.snapshot.backend == CLOUD_HYPERVISOR:
            message = (
                f"{section.place}: {section.type} is enabled, but Cloud Hypervisor has no mdevs."
            )
            remedy = "Pass the cards through whole, or run QEMU on this host."
            yield Finding(Code.MDEV_ON_CLOUD_HYPERVISOR, None, message, remedy)
        elif section.addresses:
            yield from _listed_parents(context, section)
        elif context.config_is_whole:
            yield from _default_type(context, section)
        yield from _limit(context, section)
    for gpu in context.gpus:
        is_novas = context.config_is_whole and not context.is_cyborgs(gpu.address)
        yield from _of_card(gpu, context.config, context.mdev_offers(gpu), is_novas)
    yield from _orphaned_definitions(context)
    yield from _not_running(context)


@memo.per_card
def _of_card(
    gpu: Gpu, config: NovaConfig, offers: Sequence[Offer], is_novas: bool
) -> Sequence[Finding]:
    return (
        *_vfs(gpu),
        *_unavailable(gpu, config),
        *_overcommitment(gpu, offers),
        *(_unconfigured_mdevs(gpu, config) if is_novas else ()),
    )


def vfs_disabled(context: AuditContext, gpu: Gpu, place: str) -> Finding:
    if gpu.address in context.host.no_room_for_vfs:
        message = (
            f"{place} needs the VFs of {gpu.address}, and the kernel has logged that it has no "
            "addresses for them."
        )
        remedy = f"{MORE_ADDRESS_SPACE} SR-IOV and ARI must be on in the firmware too."
        return Finding(Code.VFS_DISABLED, gpu.address, message, remedy)
    nvidia = gpu.id.vendor == NVIDIA
    how = f"/usr/lib/nvidia/sriov-manage -e {gpu.address}" if nvidia else "its sriov_numvfs"
    remedy = f"Turn them on with {how}, at each boot and before nova-compute starts."
    if nvidia and gpu.driver != "nvidia":
        remedy = (
            f"First load the vGPU manager: the card is on {gpu.driver or 'no driver'}. {remedy}"
        )
    return Finding(
        Code.VFS_DISABLED,
        gpu.address,
        f"{place} needs the VFs of {gpu.address}, which are off, as they are after every reboot.",
        remedy,
    )


def _listed_parents(context: AuditContext, section: MdevSection) -> Iterator[Finding]:
    unknown = []
    for text in section.addresses:
        with contextlib.suppress(ValueError):  # It is not PCI, or is reported elsewhere.
            address = PciAddress.parse(text)
            card = context.card_at(address)
            gpu = context.cards.get(card) if card else None
            if text != str(address):
                message = f"{section.place}: {text} is in upper case, and so matches no device."
                yield Finding(Code.MDEV_ADDRESS_UNKNOWN, card, message, f"Write {address}.")
            elif gpu and (address in context.cards or gpu.lacks_vfs):
                yield from _parent(context, section, gpu, address)
            elif display := _in_display_mode_on_bus(context, address):
                yield _unsupported(context, section, display)
            elif address not in context.host.hardware.mdev_parents:
                unknown.append(address)
    if unknown:
        message = f"{section.place}: there is no mdev parent at {listed(unknown)}."
        yield Finding(Code.MDEV_ADDRESS_UNKNOWN, context.card_at(unknown[0]), message, _GENERATE)


def _in_display_mode_on_bus(context: AuditContext, address: PciAddress) -> Gpu | None:
    """Return the card that would have a VF at this address, if it were not in display mode."""
    bus = address.domain, address.bus
    on_bus = (gpu for gpu in context.gpus if (gpu.address.domain, gpu.address.bus) == bus)
    return next(filter(_is_in_display_mode, on_bus), None)


def _parent(
    context: AuditContext, section: MdevSection, gpu: Gpu, address: PciAddress
) -> Iterator[Finding]:
    """Check one listed parent. Messages name only the card, so that its VFs' findings merge."""
    function = next((each for each in gpu.functions if each.address == address), None)
    if function and section.type in function.mdev_available:
        return
    if function is None or (gpu.lacks_vfs and not gpu.mdev_types):
        yield vfs_disabled(context, gpu, section.place)
    elif gpu.has_vgpu and not gpu.mdev_types:
        yield _on_vendor_vfio(section, gpu)
    elif function is gpu.physical and gpu.mdev_parents and not function.mdev_available:
        yield Finding(
            Code.MDEV_ADDRESS_IS_PF,
            gpu.address,
            f"{section.place}: {address} is the card, but the parents of its mdevs are its VFs: "
            f"{listed(each.address for each in gpu.mdev_parents)}.",
            _GENERATE,
        )
    elif gpu.complete:
        yield _unsupported(context, section, gpu)


def _default_type(context: AuditContext, section: MdevSection) -> Iterator[Finding]:
    """Check a type without addresses. It applies to any card that supports it, so one is enough."""
    supporting = [g for g in context.gpus if any(k.name == section.type for k in g.mdev_types)]
    was_vgpu = {seen.address for seen in context.snapshot.gpus if seen.vgpu}
    candidates = [
        gpu
        for gpu in context.gpus
        if section_for(context.config, gpu.address) is section
        and not context.is_cyborgs(gpu.address)
        and not (context.passed_through(gpu) or is_passthrough_driver(gpu.driver))
    ]
    off = [
        gpu
        for gpu in candidates
        if gpu.lacks_vfs
        and not gpu.mdev_types
        and (not supporting or gpu.address in was_vgpu or gpu.id in {g.id for g in supporting})
    ]
    yield from (vfs_disabled(context, gpu, section.place) for gpu in off)
    if supporting or off:
        return
    if vendor := [gpu for gpu in context.gpus if gpu.has_vgpu and not gpu.mdev_types]:
        yield from (_on_vendor_vfio(section, gpu) for gpu in vendor)
    elif cards := [gpu for gpu in context.gpus if gpu.mdev_types] or candidates:
        yield from (_unsupported(context, section, gpu) for gpu in cards)
    # Other kinds of device have mdevs too, and a card that is gone may have been the one.
    elif not context.host.hardware.mdev_parents and len(context.snapshot.gpus) == len(context.gpus):
        message = f"{section.place}: no GPU of this host has the type {section.type}."
        yield Finding(Code.MDEV_TYPE_UNSUPPORTED, None, message, "Remove it from nova.conf.")


def _limit(context: AuditContext, section: MdevSection) -> Iterator[Finding]:
    """Report parents above max_instances, which Nova leaves out rather than trims."""
    if not (section.max_instances and context.config_is_whole):
        return
    if any(offer.mdev_type == section.type for offer in context.offers):
        return
    for gpu in context.gpus:
        for parent in gpu.mdev_parents:
            available = parent.mdev_available.get(section.type) or 0
            total = available + parent.count_mdevs(section.type)
            applies = section_for(context.config, parent.address) is section
            if applies and total > section.max_instances:
                yield Finding(
                    Code.MAX_INSTANCES_TOO_LOW,
                    gpu.address,
                    f"{parent.address} can carry {total} of {section.type}, which is above that "
                    f"type's max_instances of {section.max_instances}, so Nova offers none.",
                    "Remove max_instances. It is meant for cards whose VFs are the parents.",
                )


def _on_vendor_vfio(section: MdevSection, gpu: Gpu) -> Finding:
    return Finding(
        Code.MDEV_ON_VENDOR_VFIO,
        gpu.address,
        f"{section.place}: {section.type} is an mdev type, but {gpu.address} uses NVIDIA's "
        "vendor VFIO framework, which has no mdevs.",
        "Offer its VFs by device_spec with managed = no: see `node-agent generate nova-conf`.",
    )


def _unsupported(context: AuditContext, section: MdevSection, gpu: Gpu) -> Finding:
    message = f"{section.place}: {gpu.address} lacks the type {section.type}. It has"
    if gpu.mdev_types:
        message += f" {listed(kind.name for kind in gpu.mdev_types)}."
        remedy = "Choose one of its types."
    elif _is_in_display_mode(gpu):
        message += " none, since it is in display mode, in which it has no SR-IOV."
        remedy = "Switch its displays off with NVIDIA's displaymodeselector, and reboot."
    elif gpu.driver == "nvidia" and context.host.hardware.has_vgpu_manager:
        message += " none, although the vGPU manager is loaded."
        remedy = "See `journalctl -u nvidia-vgpud`, and check that this release supports the card."
    else:
        message += f" none, on {gpu.driver or 'no driver'}, so the vGPU manager is not loaded."
        remedy = "Install and load the vendor's vGPU manager, in place of its ordinary driver."
    return Finding(Code.MDEV_TYPE_UNSUPPORTED, gpu.address, message, remedy)


def _vfs(gpu: Gpu) -> Iterator[Finding]:
    """Report NVIDIA VFs without vGPU support. Intel's and AMD's are passed through as they are."""
    bare = [
        vf.address
        for vf in gpu.vfs
        if not (vf.mdev_available or vf.vendor_vfio or is_passthrough_driver(vf.driver))
    ]
    if gpu.id.vendor == NVIDIA and gpu.complete and bare and not gpu.has_vgpu:
        yield Finding(
            Code.VFS_WITHOUT_VGPU,
            gpu.address,
            f"The VFs {listed(bare)} have neither mdev types nor vendor VFIO files.",
            "Check that the vGPU manager is loaded and nvidia-vgpu-mgr runs, then turn the VFs "
            "off and on with sriov-manage.",
        )


def _unavailable(gpu: Gpu, config: NovaConfig) -> Iterator[Finding]:
    """Report a configured type of which the card has none, and can create none."""
    sections = {section.type: section for _, section in configured_parents(config, gpu)}
    kinds = [each for each in gpu.mdev_types if each.name in sections]
    lacking = [
        k for k in kinds if not gpu.count_mdevs(k.name) and capacity.at_most_available(gpu, k) == 0
    ]
    for kind in lacking:
        # Where two types share a card, the guests of one may rightly have filled it.
        if gpu.complete and (kind.mig_profile or not any(m.type in sections for m in gpu.mdevs)):
            cause, remedy = capacity.why_none(gpu, kind)
            message = f"{gpu.address} can create no {kind.name}, so Nova offers none: {cause}."
            # Placement keeps the inventory that Nova reported before.
            code, is_useless = Code.MDEV_TYPE_UNAVAILABLE, lacking == kinds
            yield Finding(code, gpu.address, message, remedy, stops_guests=is_useless)


def _not_running(context: AuditContext) -> Iterator[Finding]:
    """Report the mdevs that should start with their parent. A guest's has its own finding."""
    running = {mdev.uuid for gpu in context.gpus for mdev in gpu.mdevs}
    held = {
        uuid
        for guest in (context.libvirt.guests if context.libvirt else ())
        for uuid in guest.mdevs
    }
    for mdev in context.host.defined_mdevs:
        if mdev.autostart and mdev.parent in context.cards and mdev.uuid not in running | held:
            yield Finding(
                Code.MDEV_NOT_RUNNING,
                context.card_at(mdev.parent),
                f"The mdev {mdev.uuid} is defined to start with {mdev.parent}, and is not running. "
                "nova-compute starts every defined mdev when it starts, and stops if that fails.",
                f"Run mdevctl start -u {mdev.uuid}, or mdevctl undefine -u {mdev.uuid}.",
            )


def _overcommitment(gpu: Gpu, offers: Sequence[Offer]) -> Iterator[Finding]:
    mdevs = Counter((mdev.parent, mdev.type) for mdev in gpu.mdevs)
    promised: Counter[str] = Counter()
    for offer in offers:
        promised[offer.mdev_type or ""] += offer.total - mdevs[offer.function, offer.mdev_type]
    if not capacity.can_create_all(gpu, promised):
        kinds = [kind for kind in gpu.mdev_types if promised[kind.name]]
        evidence = listed(
            f"{promised[kind.name]} more {kind.name} (room for "
            f"{capacity.at_most_available(gpu, kind)})"
            for kind in kinds
        )
        yield Finding(
            Code.VGPU_OVERCOMMITTED,
            gpu.address,
            f"{gpu.address} cannot create all that is advertised for it: {evidence}.",
            "List only as many of each card's VFs in device_addresses as it can carry; "
            f"max_instances caps the whole host, not a card. {_GENERATE}",
        )


def _unconfigured_mdevs(gpu: Gpu, config: NovaConfig) -> Iterator[Finding]:
    for mdev in gpu.mdevs:
        section = section_for(config, mdev.parent)
        if mdev.type and mdev.type != (section.type if section else None):
            yield Finding(
                Code.MDEV_TYPE_UNCONFIGURED,
                gpu.address,
                f"The mdev {mdev.uuid} on {mdev.parent} is of type {mdev.type}, but Nova has "
                f"{section.type if section else 'no type'} there. It takes up room on the card.",
                "If no guest holds it, remove it with mdevctl stop and mdevctl undefine.",
            )


def _orphaned_definitions(context: AuditContext) -> Iterator[Finding]:
    for uuid, parent in context.defined_mdevs.items():
        if parent and parent not in context.host.hardware.addresses:
            yield Finding(
                Code.MDEV_DEFINITION_ORPHANED,
                context.card_at(parent),
                f"The mdev {uuid} is defined on {parent}, which is gone. nova-compute starts every "
                "defined mdev when it starts, and stops if that fails.",
                f"Bring the parent back, or run mdevctl undefine -u {uuid}.",
            )


def _is_in_display_mode(gpu: Gpu) -> bool:
    """Whether the card drives displays, and has no SR-IOV and so no vGPUs for that."""
    return gpu.id in _WITH_DISPLAY_MODE and gpu.complete and not (gpu.total_vfs or gpu.has_vgpu)
