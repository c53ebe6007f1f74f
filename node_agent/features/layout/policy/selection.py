"""Which of a file's layouts the host has, and which entry picks each card."""

from collections.abc import Mapping, Sequence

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
    nvidia = [each.address for each in snapshot.gpus if each.id.vendor == NVIDIA]
    found = _last(layout.entries, gpu, nvidia)
    if any(each.dialect is Dialect.MIG_PARTED and each.indexes for each in layout.entries):
        on_vfio = {g.address for g in snapshot.host.gpus if is_passthrough_driver(g.driver)}
        if found != _last(layout.entries, gpu, [each for each in nvidia if each not in on_vfio]):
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


def _last(entries: Sequence[Entry], gpu: Gpu, counted: Sequence[PciAddress]) -> Entry | None:
    index = counted.index(gpu.address) if gpu.address in counted else None
    return next((each for each in reversed(entries) if _picks(each, gpu, index)), None)


def _picks(entry: Entry, gpu: Gpu, index: int | None) -> bool:
    if entry.dialect is not Dialect.OWN and (
        gpu.id.vendor != NVIDIA or is_passthrough_driver(gpu.driver)
    ):
        return False
    names = (slug(gpu.model), slug(gpu.vendor, gpu.model))
    by_id = (each == gpu.id and subsystem in (None, gpu.subsystem) for each, subsystem in entry.ids)
    return (
        (not entry.models or any(slug(each) in names for each in entry.models))
        and (not entry.ids or any(by_id))
        and (not entry.addresses or gpu.address in entry.addresses)
        and (not entry.indexes or index in entry.indexes)
    )
