"""Gathers what a plan needs of each card, and compares the host with its layout."""

from collections.abc import Iterable
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.control.drivers import Drivers
from node_agent.features.layout.model import Card, Layout, NotReady, Record, Shape, State
from node_agent.features.layout.nvidia_smi import NvidiaSmi
from node_agent.features.layout.policy import outlook, restoring, selection, steps
from node_agent.features.layout.policy.outlook import Outlook
from node_agent.features.layout.programs import Programs
from node_agent.features.vfio import binding
from node_agent.host import mdevctl, processes
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.usage import HolderKind
from node_agent.policy import usage
from node_agent.policy.catalogue import AMD, INTEL, NVIDIA
from node_agent.threads import side_by_side

_VENDORS_DRIVERS = {NVIDIA: ("nvidia",), AMD: ("gim", "amdgpu"), INTEL: ("xe", "i915")}


class Inspector:
    """Reads cards and judges them. It changes nothing."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.programs = Programs(agent.settings)

    def cards(self, snapshot: Snapshot, record: Record) -> list[Card]:
        return [self.card(gpu, snapshot, record) for gpu in snapshot.host.gpus]

    def card(self, gpu: Gpu, snapshot: Snapshot, record: Record) -> Card:
        return Card(
            gpu,
            NvidiaSmi(self.programs, gpu),
            record.of(gpu),
            self._agent.settings.host,
            self._host_driver(gpu),
            _on(gpu, snapshot.host.defined_mdevs),
        )

    def again(self, card: Card) -> Card:
        """Return the card as it is after a step."""
        sources = self._agent.sources
        gpu = sources.read_card(card.gpu)
        if not gpu.complete:  # A driver may still be adding or removing its files.
            self._agent.machine.wait_until(lambda: sources.read_card(gpu).complete)
            gpu = sources.read_card(gpu)
        if not gpu.complete:
            raise Refused("DeviceUnreadable", "It cannot be read whole", "See the kernel log.")
        defined = _on(gpu, mdevctl.read_definitions(sources.root))
        return replace(card, gpu=gpu, driver=NvidiaSmi(self.programs, gpu), defined=defined)

    def outlooks(self, layout: Layout, snapshot: Snapshot, record: Record) -> list[Outlook]:
        cards = self.cards(snapshot, record)
        chosen = side_by_side("layout", lambda card: _shape(layout, card, snapshot), cards)
        shapes = {
            card.gpu.address: each
            for card, each in zip(cards, chosen, strict=True)
            if isinstance(each, Shape)
        }
        placed = restoring.guests_holdings(snapshot, record, shapes)

        def judge(pair: tuple[Card, Shape | Outlook]) -> Outlook:
            card, shape = pair
            if isinstance(shape, Outlook):
                return shape
            found = outlook.of_card(card, shape, snapshot, placed, self._agent.is_booting)
            return self._checked(found, snapshot, shapes) if found.steps else found

        return side_by_side("layout", judge, zip(cards, chosen, strict=True))

    def _checked(
        self, found: Outlook, snapshot: Snapshot, shapes: dict[PciAddress, Shape]
    ) -> Outlook:
        """Hold a card back for what only the machine can tell: its group, and open devices."""
        gpu, functions = found.card.gpu, []
        if steps.BindVfio() in found.steps:
            group = usage.group_of(snapshot.usage, gpu)
            try:
                binding.check_group(self._agent, gpu)
                if others := [a for a in group.cards if shapes.get(a) != Shape(passthrough=True)]:
                    cause = f"Its IOMMU group has {listed(others)}, which would go to VFIO too"
                    raise Refused("SharedGroup", cause, "Pass all of them through, or none.")
            except AgentError as error:
                return outlook.refused(found, error)
            # The vGPU manager always has its cards open, and lets go by itself.
            functions = [] if gpu.has_vgpu or gpu.vfs else [gpu.address, *group.functions]
        if steps.DisableVfs() in found.steps and gpu.id.vendor != NVIDIA:
            functions += (vf.address for vf in gpu.vfs)
        opened = processes.with_open(self._agent.sources.root, functions)
        with_them = usage.with_processes(snapshot.usage, gpu.address, opened)
        obstacles = (
            usage.why_not_reconfigure(with_them, usage.Unit((gpu.address,))) if opened else []
        )
        by_process = [each for each in obstacles if each.reason == usage.HELD[HolderKind.PROCESS]]
        return outlook.held_back(found, by_process[0]) if by_process else found

    def _host_driver(self, gpu: Gpu) -> str | None:
        if gpu.id.vendor == NVIDIA:
            candidates: Iterable[str | None] = _VENDORS_DRIVERS[NVIDIA]
        else:
            state = self._agent.builder.stored
            former = state.bindings.get(gpu.address) if state else None
            last = state.history.card(gpu.address) if state else None
            usual = _VENDORS_DRIVERS.get(gpu.id.vendor, ())
            candidates = (*(each.driver for each in (former, last) if each), *usual)
        drivers = Drivers(self._agent.machine)
        usable = (each for each in candidates if each and not is_passthrough_driver(each))
        return next(filter(drivers.is_loaded, usable), None)


def _shape(layout: Layout, card: Card, snapshot: Snapshot) -> Shape | Outlook:
    """Return the card's shape, or else its whole outlook."""
    none = Outlook(card, None, State.UNMANAGED)
    try:
        shape = selection.shape_for(layout, card, snapshot)
    except NotReady as error:
        return replace(none, state=State.WAITING, message=str(error), driver_is_late=True)
    except AgentError as error:
        return outlook.refused(none, error)
    if shape is None and card.record.touched:
        message = "A change was left half done. If it is fit for a guest, run `unfence --force`."
        return replace(none, message=message)
    return shape or none


def _on(gpu: Gpu, defined: Iterable[Mdev]) -> tuple[Mdev, ...]:
    return tuple(m for m in defined if m.parent == gpu.address or gpu.could_have_vf(m.parent))
