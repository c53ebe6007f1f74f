"""Prints the host as a layout, and turns a layout into the choice for Nova's files."""

from node_agent.agent.agent import Agent
from node_agent.features.generate.policy.choice import Choice, find_type
from node_agent.features.layout.commands import host_layout
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Card, Shape, vgpus_on
from node_agent.features.layout.policy import describing, selection, vgpu_types
from node_agent.model.errors import Refused
from node_agent.model.gpu import MdevType, VgpuType
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.policy.catalogue import NVIDIA

_APPLY = "Run `node-agent layout apply` first."


def document(agent: Agent) -> Json:
    """Return a layout file in which each card that is set up has the shape that it has now."""
    entries = []
    for card in _cards(agent, agent.snapshot()):
        if not card.gpu.complete:
            cause = f"{card.gpu.address} cannot be read whole"
            raise Refused("DeviceUnreadable", cause, "See `node-agent doctor`.")
        if entry := describing.actual(card, ask_driver=True).as_entry():
            entries.append({"address": str(card.gpu.address), "id": str(card.gpu.id), **entry})
    return {"version": 1, "layouts": {"default": entries}}


def choice(agent: Agent, snapshot: Snapshot) -> tuple[Choice, list[str]]:
    """Return how the layout has each card offered, and warnings."""
    layout, warnings = host_layout(agent)
    chosen: Choice = {}
    for card in _cards(agent, snapshot):
        gpu, entry = card.gpu, selection.entry_for(layout, card.gpu, snapshot)
        shape = entry.shape if entry else Shape()
        if shape.vgpus:
            chosen[gpu.address] = _vgpus(card, shape, warnings)
        elif shape.passthrough or (shape.vfs and gpu.id.vendor != NVIDIA):
            if gpu.id.vendor != NVIDIA and len(gpu.vfs) != (shape.vfs or 0):
                raise Refused("LayoutNotApplied", f"{gpu.address} does not have its VFs", _APPLY)
            chosen[gpu.address] = {}
        elif entry:
            warnings.append(
                f"{gpu.address} is left out, since the layout names no vGPU type for it."
            )
    if not chosen:
        cause = f"The layout {layout.name} makes no GPU of this host one for guests"
        raise Refused("NothingToOffer", cause, "Give --passthrough or --vgpu.")
    return chosen, warnings


def _cards(agent: Agent, snapshot: Snapshot) -> list[Card]:
    return Inspector(agent).cards(snapshot)


def _vgpus(card: Card, shape: Shape, warnings: list[str]) -> dict[MdevType | VgpuType, int | None]:
    gpu, found = card.gpu, dict[MdevType | VgpuType, int | None]()
    kinds = vgpu_types.known(card, ask_driver=False)
    wants = vgpu_types.resolve(shape.vgpus or {}, kinds)
    if not all(want.kind for want in wants):
        wants = vgpu_types.resolve(shape.vgpus or {}, vgpu_types.known(card, ask_driver=True))
    if len(wants) > 1 and not gpu.mdev_types:
        wants.sort(key=lambda want: -(want.count or 0) * want.memory_mib)
        left_out = ", ".join(want.name for want in wants[1:])
        warnings.append(
            f"{gpu.address} offers no {left_out}: Nova takes one type from such a card."
        )
        del wants[1:]
    for want in wants:
        shown = find_type(gpu, want.kind.id) if want.kind else None
        if not (want.kind and shown):
            raise Refused("LayoutNotApplied", f"{gpu.address} does not show {want.name}", _APPLY)
        if isinstance(shown, VgpuType) and want.kind.label != want.kind.id:
            shown = VgpuType(shown.number, want.kind.label)
        present = sum(want.covers(each.type) for each in vgpus_on(gpu))
        found[shown] = want.count
        if not present or present != (want.count or present):
            warnings.append(f"{gpu.address} does not have its layout yet, so this file is early.")
    return found
