"""Which of a file's layouts the host has, and which entry picks each card."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from node_agent.features.layout.model import (
    LAYOUT_LABEL,
    CannotFit,
    Card,
    Dialect,
    Entry,
    Layout,
    NoLayoutChosen,
    Shape,
)
from node_agent.features.layout.policy import vgpu_types
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, one_line, slug
from node_agent.policy.catalogue import NVIDIA


def choose(layouts: Mapping[str, Layout], configured: str | None, label: str | None) -> Layout:
    """Return the layout that the option names, else the label, else the file's only one."""
    remedy = f"The file has {listed(map(one_line, layouts), 12)}."
    if name := configured or label:
        if name in layouts:
            return layouts[name]
        by = "[layout] name" if configured else f"The label {LAYOUT_LABEL}"
        raise NoLayoutChosen(
            "LayoutUnknown", f"{by} is {one_line(name, 80)}, which is no layout", remedy
        )
    if len(layouts) > 1:
        remedy += f" Name one in the Hypervisor's label {LAYOUT_LABEL}, or in [layout] name."
        raise NoLayoutChosen("LayoutNotChosen", "No layout is chosen for this host", remedy)
    return next(iter(layouts.values()))


def entry_for(layout: Layout, gpu: Gpu, snapshot: Snapshot) -> Entry | None:
    """Return the last entry that picks the card."""
    # A card that has vanished keeps its index, so that no other card takes on its layout.
    nvidia = [card.address for card in snapshot.gpus if card.id.vendor == NVIDIA]
    found = _last(layout.entries, gpu, nvidia)
    if any(entry.dialect is Dialect.MIG_PARTED and entry.indexes for entry in layout.entries):
        on_vfio = {g.address for g in snapshot.host.gpus if is_passthrough_driver(g.driver)}
        if found != _last(layout.entries, gpu, [card for card in nvidia if card not in on_vfio]):
            raise CannotFit(
                f"The index of {gpu.address} is in doubt: mig-parted would not count "
                f"{listed(sorted(on_vfio))}, which is on VFIO now",
                "Pick the cards by address, in a file that `node-agent generate layout` starts.",
            )
    return found


def shape_for(layout: Layout, card: Card, snapshot: Snapshot) -> Shape | None:
    """Return what the layout asks of the card, or None if it is unmanaged."""
    entry = entry_for(layout, card.gpu, snapshot)
    if entry and entry.dialect is Dialect.MIG_PARTED and not entry.indexes:
        mig = card.driver.mig
        if mig and mig.enabled is None:
            return None
    return entry.shape if entry else None


def why_it_picks_nothing(layout: Layout, snapshot: Snapshot) -> AgentError | None:
    """Return the error for a layout that has entries, none of which is for any GPU of the host."""
    gpus = snapshot.host.gpus
    if not (layout.entries and gpus) or snapshot.host.hardware.unidentified:
        return None
    try:
        if any(entry_for(layout, gpu, snapshot) for gpu in gpus):
            return None
    except CannotFit:
        return None
    present = listed(dict.fromkeys(f"{gpu.model} ({gpu.id})" for gpu in gpus))
    cause = f"The layout {layout.name} picks none of this host's GPUs, which are {present}"
    remedy = "Correct its entries. For a host that is to be left alone, choose an empty layout."
    return Refused("NoGpuPicked", cause, remedy)


def _last(entries: Sequence[Entry], gpu: Gpu, counted: Sequence[PciAddress]) -> Entry | None:
    """Return the last entry that picks the card.

    Two models can share an id, as the A2 and the A16 do. So among entries that pick cards in the
    same way, those for another model's vGPU types are passed over.
    """
    index = counted.index(gpu.address) if gpu.address in counted else None
    picking = [entry for entry in reversed(entries) if _picks(entry, gpu, index)]
    if not picking:
        return None
    alike = (entry for entry in picking if replace(entry, shape=picking[0].shape) == picking[0])
    families = _families(gpu)
    return next((entry for entry in alike if _may_suit(entry.shape, families)), picking[0])


def _families(gpu: Gpu) -> set[str]:
    """Return what the names of the card's vGPU types start with, such as a16 for A16-8Q."""
    shown = {_family(kind.short_name) for kind in vgpu_types.shown_by(gpu)} - {""}
    return shown or set(gpu.model.lower().split()[:1])


def _may_suit(shape: Shape, families: set[str]) -> bool:
    return all(_family(name) in (*families, "") for name in shape.vgpus or ())


def _family(type_name: str) -> str:
    """Return nothing for a type that goes by its id, which tells no model."""
    family, dash, _ = type_name.lower().partition("-")
    return family if dash and family != "nvidia" else ""


def _picks(entry: Entry, gpu: Gpu, index: int | None) -> bool:
    is_nvidias_to_set_up = gpu.id.vendor == NVIDIA and not is_passthrough_driver(gpu.driver)
    if entry.dialect is not Dialect.OWN and not is_nvidias_to_set_up:
        return False
    return (
        _meets(entry.ids, (gpu.id, None), (gpu.id, gpu.subsystem))
        and _meets(entry.addresses, gpu.address)
        and _meets(entry.indexes, index)
        and _meets(entry.models, slug(gpu.model), slug(gpu.vendor, gpu.model))
    )


def _meets(criterion: Sequence[object], *own_values: object) -> bool:
    return not criterion or any(value in criterion for value in own_values)
