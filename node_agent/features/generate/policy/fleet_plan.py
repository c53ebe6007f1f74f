"""Plans every way in which the fleet's cards can be sold, from what their agents publish."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from node_agent.documents import SparseDocument, parse
from node_agent.features.fleet.model import VENDOR_VGPU, VF
from node_agent.features.fleet.status_documents import Mobility
from node_agent.model.errors import Refused
from node_agent.model.gpu import Function, Gpu, VgpuType
from node_agent.model.nova import TYPE_PCI, TYPE_PF, TYPE_VF
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.plain_json import Json
from node_agent.model.text import listed, one_line
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.nova import plan as cards
from node_agent.policy.nova.plan import MdevCard, PciCard, Plan
from node_agent.policy.published import MALFORMED
from node_agent.status import DeviceDetails, GpuDetails, GpuDevice, LayoutType


class _Details(GpuDetails):
    layout_types: list[LayoutType] | None = None
    mobility: Mobility | None = None


class _Status(SparseDocument):
    gpu_devices: list[GpuDevice] | None = None
    gpu: _Details | None = None


@dataclass
class _Model:
    """All that the fleet knows of one model. A card that is passed through shows no types."""

    cards: list[Gpu] = field(default_factory=list)
    """Its cards on the host that has the most."""
    vf_product: str | None = None
    mdev_types: dict[str, str] = field(default_factory=dict)
    vendor_types: dict[int, str] = field(default_factory=dict)
    wanted: set[str] = field(default_factory=set)
    """The types that a layout names, and whose id its host does not know."""
    migratable: set[bool] = field(default_factory=set)
    """Whether each of its cards that offers VFs has them tagged live_migratable."""


class Survey:
    """What the hosts so far have shown of each model."""

    def __init__(self) -> None:
        self._models: dict[tuple[PciId, str], _Model] = {}
        self._backend: str | None = None
        self._unreadable: list[str] = []

    def add(self, hypervisor: Json) -> None:
        try:
            status = parse(hypervisor.get("status") or {}, _Status)
            _add_host(self._models, status)
        except MALFORMED:
            self._unreadable.append(one_line(hypervisor["metadata"]["name"], 253))
        else:
            libvirt = status.gpu.libvirt if status.gpu else None
            self._backend = self._backend or (libvirt.backend if libvirt else None)

    def plan(self, model_traits: Mapping[PciId, str], live_migration: bool | None) -> Plan:
        if not self._models:
            raise Refused("NothingToOffer", "No host reports a GPU", "Check that the agents run.")
        made = Plan("", frozenset())
        made.backend = self._backend
        if self._unreadable:
            made.warnings.append(
                f"The status of {listed(sorted(self._unreadable))} cannot be read."
            )
        for _, model in sorted(self._models.items()):
            made.mdev_cards += _mdev_cards(model, model_traits)
            made.pci_cards += _pci_cards(model, model_traits, live_migration)
            made.warnings += _unknown_types(model)
        return made


def _add_host(models: dict[tuple[PciId, str], _Model], status: _Status) -> None:
    details = status.gpu or _Details()
    on_host: dict[tuple[PciId, str], list[Gpu]] = {}
    for device in status.gpu_devices or ():
        address = device.pci_address
        more = next((d for d in details.devices or () if d.pci_address == address), None)
        if more is None:  # It has vanished.
            continue
        gpu = _gpu(device, more)
        on_host.setdefault((gpu.id, gpu.model), []).append(gpu)
        model = models.setdefault((gpu.id, gpu.model), _Model())
        model.vf_product = next((vf.product_id for vf in more.vfs), None) or model.vf_product
        for mdev_type in device.mdev_types:
            model.mdev_types[mdev_type.name] = mdev_type.description or mdev_type.name
        model.vendor_types |= {int(kind.name): kind.description for kind in device.vgpu_types}
        for named in details.layout_types or ():
            if address in named.pci_addresses:
                _add_named(model, named)
        mobile = (details.mobility and details.mobility.cards) or []
        for slots in (slots for card in mobile if card.gpu == address for slots in card.slots):
            if slots.form in (VENDOR_VGPU, VF):
                model.migratable.add(slots.live_migratable)
            if slots.form == VENDOR_VGPU and slots.type and slots.label:
                model.vendor_types.setdefault(int(slots.type), slots.label)
    for key, gpus in on_host.items():
        models[key].cards = max(models[key].cards, gpus, key=len)


def _add_named(model: _Model, named: LayoutType) -> None:
    if not (named.id and named.description):
        model.wanted.add(one_line(named.name))
    elif named.id.isdecimal():
        model.vendor_types[int(named.id)] = named.description
    else:
        model.mdev_types[named.id] = named.description


def _gpu(device: GpuDevice, more: DeviceDetails) -> Gpu:
    return Gpu(
        PciId.parse(f"{device.vendor_id}:{device.product_id}"),
        one_line(device.vendor),
        one_line(device.model),
        Function(PciAddress.parse(device.pci_address)),
        subsystem=PciId.parse(more.subsystem_id) if more.subsystem_id else None,
        numa_node=device.numa_node,
        total_vfs=more.total_vfs or 0,
    )


def _mdev_cards(model: _Model, model_traits: Mapping[PciId, str]) -> Iterator[MdevCard]:
    gpu = model.cards[0]
    for name, label in sorted(model.mdev_types.items()):
        yield MdevCard(
            gpu,
            *cards.traits_of(gpu, model_traits),
            type=name,
            label=one_line(label),
            parents=(),
            capacity=None,
            resource_class=cards.class_of_mdev_type(name),
        )


def _pci_cards(
    model: _Model, model_traits: Mapping[PciId, str], live_migration: bool | None
) -> Iterator[PciCard]:
    for gpu in model.cards:
        device_type = TYPE_PF if gpu.total_vfs else TYPE_PCI
        yield cards.as_pci_devices(gpu, model_traits, device_type, [gpu.physical])
    gpu = model.cards[0]
    vf = cards.as_pci_devices(gpu, model_traits, TYPE_VF, [Function(gpu.address, model.vf_product)])
    kinds = [
        VgpuType(number, one_line(label)) for number, label in sorted(model.vendor_types.items())
    ]
    shared = [cards.as_vendor_vfio(vf, kind) for kind in kinds]
    if model.vf_product and gpu.id.vendor != NVIDIA:
        shared.append(vf)
    # The first of two cards that have one name gives the flavor. The plain alias fits any host.
    is_live = model.migratable == {True} if live_migration is None else live_migration
    tags = (True, False) if is_live else (False, True) if True in model.migratable else (False,)
    for card in shared:
        yield from (replace(card, live_migratable=tag) for tag in tags)


def _unknown_types(model: _Model) -> Iterator[str]:
    labels = [*model.mdev_types, *model.mdev_types.values(), *model.vendor_types.values()]
    known = {name.lower() for label in labels for name in (label, label.rpartition(" ")[2])}
    known |= set(map(str, model.vendor_types))
    if unknown := sorted(name for name in model.wanted if name.lower() not in known):
        yield (
            f"A layout names {listed(unknown)}, whose id no {model.cards[0].model} has shown yet. "
            "Run this again once one has been set up for vGPUs."
        )
