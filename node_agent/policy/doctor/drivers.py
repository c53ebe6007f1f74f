"""Checks that each offered function would reach its guest on the right driver."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import PciAddress, PciId, is_vfio_driver
from node_agent.model.text import listed
from node_agent.policy import memo, versions
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.doctor.vgpu import vfs_disabled
from node_agent.policy.nova.matching import Match

# Only this variant driver shows a guest the memory of Grace's GPUs.
_GRACE_DRIVER = "nvgrace_gpu_vfio_pci"
_GRACE = {PciId(NVIDIA, product) for product in ("2342", "2345", "2348", "2941", "31c2")}
_UNMANAGE = 'Add "managed": "no" to its device_spec, which needs Nova 2025.1.'


_Problem = tuple[Code, str, str, bool]
"""A code, a message with a place for the addresses, a remedy, and whether it is sure."""


def check(context: AuditContext) -> Iterator[Finding]:
    ignores_tag = context.predates(versions.NOVA_VFIO_VARIANTS)
    version = context.libvirt.version if context.libvirt else None
    for gpu in context.gpus:
        problems = _problems(gpu, context.given_out(gpu), context.matches, ignores_tag, version)
        for (code, text, remedy, is_certain), affected in problems.items():
            place = context.matches[affected[0].address].spec.place
            if code is Code.UNMANAGED_DEVICE_NOT_BOUND and _means_vfs(context, gpu):
                yield replace(vfs_disabled(context, gpu, place), stops_guests=True)
            else:
                message = f"{place}: {text.format(listed(each.address for each in affected))}"
                yield Finding(code, gpu.address, message, remedy, is_certain)
        yield from _open_on_host(context, gpu)


@memo.per_card
def _problems(
    gpu: Gpu,
    given_out: Sequence[Function],
    matches: Mapping[PciAddress, Match],
    ignores_managed_tag: bool,
    libvirt_version: str | None,
) -> Mapping[_Problem, Sequence[Function]]:
    problems: dict[_Problem, list[Function]] = {}
    for function in given_out if gpu.complete else ():
        if found := matches.get(function.address):
            is_managed = found.spec.managed or ignores_managed_tag
            if problem := _problem(gpu, function, is_managed, libvirt_version):
                problems.setdefault(problem, []).append(function)
    return problems


def _problem(
    gpu: Gpu, function: Function, is_managed: bool, version: str | None
) -> _Problem | None:
    wrong = Code.DEVICE_ON_WRONG_DRIVER
    driver = (function.driver or "no driver").replace("{", "").replace("}", "")
    if function.vendor_vfio:
        text = "libvirt takes {} from nvidia for a guest, and its vGPU goes with that."
        return (wrong, text, _UNMANAGE, False) if is_managed else None
    if gpu.id.vendor == NVIDIA and function is not gpu.physical:
        text = f"{{}} is a VF of NVIDIA's on {driver}, and carries no vGPU as a PCI device."
        remedy = "Bind it to nvidia again, and keep libvirt from rebinding it."
        if function.mdev_available:
            remedy = "Offer its mdevs instead: see `node-agent generate nova-conf`."
        return wrong, text, remedy, False
    if not is_managed and not (is_vfio_driver(function.driver) or function.vfio_device):
        text = f"managed is no, so libvirt will not rebind {{}} from {driver}."
        needed = _GRACE_DRIVER if gpu.id in _GRACE else "vfio-pci"
        remedy = f"Bind it to {needed} at boot, or remove the managed tag."
        return Code.UNMANAGED_DEVICE_NOT_BOUND, text, remedy, True
    if gpu.id in _GRACE and function.driver == "vfio-pci":
        text = f"{{}} is on vfio-pci, but a guest sees its memory only through {_GRACE_DRIVER}."
        return wrong, text, f"Bind it to {_GRACE_DRIVER} at boot.", False
    is_variant = is_vfio_driver(function.driver) and function.driver != "vfio-pci"
    if (
        is_managed
        and is_variant
        and version
        and versions.is_older(version, versions.LIBVIRT_VFIO_VARIANTS)
    ):
        text = f"libvirt {version} moves {{}} from {driver} to plain vfio-pci for a guest."
        return wrong, text, f"Upgrade libvirt to 10.0. Or: {_UNMANAGE}", False
    return None


def _means_vfs(context: AuditContext, gpu: Gpu) -> bool:
    """Whether a spec that now matches only the card is meant for its vendor VFIO functions."""
    return gpu.lacks_vfs and gpu.driver == "nvidia" and not context.has_alias(gpu.address)


def _open_on_host(context: AuditContext, gpu: Gpu) -> Iterator[Finding]:
    holders, found = context.host.open_by.get(gpu.address), context.matches.get(gpu.address)
    if holders and gpu.physical in context.given_out(gpu) and (not found or found.spec.managed):
        names = listed(f"{each.name} (pid {each.id})" for each in holders)
        yield Finding(
            Code.DEVICE_OPEN_ON_HOST,
            gpu.address,
            f"{gpu.address} is offered whole and is open in {names}, so libvirt would hang when it "
            "takes the card from nvidia.",
            f"Stop that process, and run `node-agent vfio bind {gpu.address}` or name the card in "
            "[vfio] bind, so that nothing opens it again.",
        )
