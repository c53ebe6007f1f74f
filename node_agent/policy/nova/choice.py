"""Parses --passthrough and --vgpu into how each card is to be offered."""

from collections.abc import Sequence

from node_agent.model.errors import BadInput, Refused
from node_agent.model.gpu import Gpu, MdevType, VgpuType
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed, one_line

ALL = "all"

Choice = dict[PciAddress, dict[MdevType | VgpuType, int | None]]
"""Each chosen card's vGPU types, with any counts. A card without a type is passed through."""


def choose(gpus: Sequence[Gpu], passthrough: Sequence[str], vgpu: Sequence[str]) -> Choice:
    """Resolve the arguments. An address overrides `all`, and `all=TYPE` overrides plain `all`."""
    choice: dict[PciAddress, MdevType | VgpuType | None] = {}
    requests = [_split(argument) for argument in vgpu] + [
        (address, None) for address in passthrough
    ]
    for address, wanted in requests:
        if address != ALL:
            gpu = _card(gpus, address)
            kind = None if wanted is None else _require_type(gpu, wanted)
            if choice.setdefault(gpu.address, kind) != kind:
                cause = f"{gpu.address} is named twice, in different ways"
                raise BadInput("BadChoice", cause, "A card is offered in one way only.")
    for address, wanted in requests:
        if address == ALL:
            for gpu, kind in _all(gpus, wanted):
                choice.setdefault(gpu.address, kind)
    if not choice:
        remedy = "Give --passthrough ADDRESS or --vgpu ADDRESS=TYPE, or set [layout] file."
        raise BadInput("BadChoice", "No GPU is chosen", f"{remedy} {_inventory(gpus)}")
    return {address: {kind: None} if kind else {} for address, kind in choice.items()}


def _split(argument: str) -> tuple[str, str | None]:
    address, _, kind = argument.partition("=")
    if not kind.strip():
        remedy = "Write --vgpu ADDRESS=TYPE, with the type's id or name."
        raise BadInput("BadChoice", f"--vgpu {one_line(argument)} names no type", remedy)
    return address.strip(), kind.strip()


def _all(gpus: Sequence[Gpu], wanted: str | None) -> list[tuple[Gpu, MdevType | VgpuType | None]]:
    if wanted is None:
        return [(gpu, None) for gpu in gpus]
    if found := [(gpu, kind) for gpu in gpus if (kind := find_type(gpu, wanted))]:
        return [*found]
    remedy = "`node-agent discover --format yaml` lists the types."
    if bare := [gpu for gpu in gpus if not gpu.has_vgpu]:
        step = "Load the vGPU manager" + (", and turn the VFs on" if bare[0].lacks_vfs else "")
        remedy += f" {listed(gpu.address for gpu in bare)} shows none. {step}."
    raise BadInput("BadChoice", f"No GPU has the type {one_line(wanted)}", remedy)


def _card(gpus: Sequence[Gpu], text: str) -> Gpu:
    try:
        address = PciAddress.parse_typed(text)
    except ValueError:
        cause = f"{one_line(text)} is neither a PCI address nor {ALL}"
        raise BadInput("BadChoice", cause, _inventory(gpus)) from None
    for gpu in gpus:
        if gpu.address == address:
            return gpu
        if any(vf.address == address for vf in gpu.vfs):
            raise BadInput("BadChoice", f"{address} is a VF", f"Name its card, {gpu.address}.")
    raise BadInput("BadChoice", f"There is no GPU at {address}", _inventory(gpus))


def _require_type(gpu: Gpu, wanted: str) -> MdevType | VgpuType:
    if kind := find_type(gpu, wanted):
        return kind
    if gpu.lacks_vfs and not gpu.has_vgpu:
        cause = f"{gpu.address} shows no vGPU types while its VFs are off"
        raise Refused("VfsDisabled", cause, f"Run sriov-manage -e {gpu.address} first.")
    names = [f"{name} ({label})" for name, label, _ in _types(gpu)]
    remedy = f"It has {listed(names, 40)}." if names else "It has none: load the vGPU manager."
    raise BadInput("BadChoice", f"{gpu.address} has no type {one_line(wanted)}", remedy)


def find_type(gpu: Gpu, wanted: str) -> MdevType | VgpuType | None:
    """Find a type by id, by name or by short name: nvidia-746, NVIDIA A2-4Q or A2-4Q."""
    found = [
        (name, kind)
        for name, label, kind in _types(gpu)
        if wanted.lower() in (name.lower(), label.lower(), label.lower().partition(" ")[2])
    ]
    if len(found) > 1:
        cause = f"{one_line(wanted)} names several types of {gpu.address}"
        raise BadInput("BadChoice", cause, f"Give one of {listed(name for name, _ in found)}.")
    return found[0][1] if found else None


def _types(gpu: Gpu) -> list[tuple[str, str, MdevType | VgpuType]]:
    # A full vendor VFIO card lists no types, but its VFs tell the number that they carry.
    carried = (each.vendor_vfio.current for each in gpu.vfs if each.vendor_vfio)
    vendor = {n: VgpuType(n, f"{gpu.vendor} {gpu.model} type {n}") for n in carried if n}
    vendor |= {kind.number: kind for kind in gpu.vgpu_types}
    return [
        *((kind.name, kind.description or kind.name, kind) for kind in gpu.mdev_types),
        *((str(kind.number), kind.description, kind) for kind in vendor.values()),
    ]


def _inventory(gpus: Sequence[Gpu]) -> str:
    cards = listed((f"{gpu.address} ({gpu.model})" for gpu in gpus), 32)
    return f"This host has {cards or 'no GPU'}."
