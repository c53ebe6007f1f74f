"""Turns the operator's choice into the PCI functions, resource classes and aliases to configure."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from node_agent.model.errors import Refused
from node_agent.model.gpu import Function, Gpu, MdevType, VgpuType
from node_agent.model.nova import HIGHEST_DOMAIN, TYPE_PCI, TYPE_PF, TYPE_VF, Release
from node_agent.model.pci import PciId
from node_agent.model.snapshot import Offer, Snapshot
from node_agent.model.text import listed, one_line
from node_agent.model.usage import CYBORG
from node_agent.model.virt import CLOUD_HYPERVISOR, QEMU
from node_agent.policy import capacity, traits, versions
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.nova import restarting
from node_agent.policy.nova.choice import Choice
from node_agent.policy.nova.inventory import steps_before_reporting
from node_agent.policy.nova.matching import default_class, match
from node_agent.policy.nova.plan import (
    MdevCard,
    PciCard,
    Plan,
    as_pci_devices,
    as_vendor_vfio,
    class_of_mdev_type,
    traits_of,
)

_SAFE_TYPE = re.compile(r"[A-Za-z0-9_.+-]+")
_PROFILE_GIGABYTES = re.compile(r"-([0-9]+)[A-Z]+$")


@dataclass(frozen=True, slots=True)
class PlanOptions:
    """The settings and command-line flags that shape a plan."""

    root_name: str
    model_traits: Mapping[PciId, str]
    release: Release | None = None
    live_migration: bool | None = None
    """Whether to configure it. None does so wherever the versions are known to allow it."""

    def predates(self, release: Release) -> bool:
        return self.release is not None and self.release < release


def make_plan(snapshot: Snapshot, choice: Choice, settings: PlanOptions) -> Plan:
    return _Planner(snapshot, settings).plan_for(choice)


class _Planner:
    def __init__(self, snapshot: Snapshot, settings: PlanOptions) -> None:
        self._snapshot = snapshot
        self._settings = settings
        view = snapshot.host.libvirt.view
        cells = view.cells if view else ()
        self._plan = Plan(settings.root_name, snapshot.root_traits, snapshot.backend, cells)

    def plan_for(self, choice: Choice) -> Plan:
        plan = self._plan
        for gpu in (each for each in self._snapshot.host.gpus if each.address in choice):
            kinds = choice[gpu.address]
            kind, count = next(iter(kinds.items()), (None, None))
            if kind and self._snapshot.backend == CLOUD_HYPERVISOR:
                cause = f"{gpu.address} cannot carry vGPUs, since this host runs Cloud Hypervisor"
                raise Refused("VgpuOnCloudHypervisor", cause, "Pass it through, or run QEMU here.")
            if CYBORG in self._snapshot.usage.cards[gpu.address].owners:
                self._warn(gpu, "is Cyborg's, and is left out, since Nova would give it out too")
            elif isinstance(kind, MdevType):
                for each, number in kinds.items():
                    assert isinstance(each, MdevType)
                    plan.mdev_cards.append(self._mdev_card(gpu, each, number, kinds))
            else:
                card = self._vendor_vfio(gpu, kind, count) if kind else self._passthrough(gpu)
                plan.pci_cards.append(self._with_driver_tags(card))
        self._keep_classes_in_use()
        self._check_present_options()
        plan.reports_pci = restarting.has_reported_pci(self._snapshot)
        plan.migrate_vgpus = (
            any(card.gpu.id.vendor == NVIDIA for card in plan.mdev_cards)
            and self._settings.live_migration is not False
            and not self._settings.predates(versions.NOVA_VGPU_MIGRATION)
        )
        return plan

    def _mdev_card(
        self, gpu: Gpu, kind: MdevType, count: int | None, beside: Iterable[MdevType | VgpuType]
    ) -> MdevCard:
        if not _SAFE_TYPE.fullmatch(kind.name):
            cause = f"The mdev type {kind.name!r} has a name that nova.conf cannot hold"
            raise Refused("BadMdevType", cause, "Choose another type.")
        parents = [each for each in gpu.mdev_parents if kind.name in each.mdev_available]
        on_vfs = gpu.physical not in parents
        chosen = {each.name for each in beside if isinstance(each, MdevType)}
        if len(chosen) > 1 and not on_vfs:
            cause = f"Nova offers only one mdev type of {gpu.address}, which is its own parent"
            raise Refused("TypesMixed", cause, "Give the card one type in the layout.")
        taken = {address for card in self._plan.mdev_cards for address in card.parents}
        parents = [each for each in parents if each.address not in taken]
        if on_vfs and (count or kind.max_instances):
            # Prefer VFs that carry an mdev. One with another type's offers nothing until that has
            # gone, and so keeps the count right both before and after.
            parents.sort(key=lambda vf: (not vf.count_mdevs(kind.name), not vf.mdevs))
            room = gpu.count_mdevs(kind.name) + (capacity.at_most_available(gpu, kind) or 0)
            parents = parents[
                : count or (room if kind.mig_profile and room else kind.max_instances)
            ]
        if not gpu.count_mdevs(kind.name) and capacity.at_most_available(gpu, kind) == 0:
            cause, step = capacity.why_none(gpu, kind)
            self._warn(gpu, f"offers nothing with this file yet: {cause}. {step.rstrip('.')}")
        elif others := [mdev.uuid for mdev in gpu.mdevs if mdev.type not in chosen]:
            self._warn(gpu, f"has mdevs of other types, which take up room: {listed(others)}")
        # Nova drops a parent that could go past max_instances, and so cannot limit this one.
        if not on_vfs and count and count < (kind.max_instances or 0):
            self._warn(gpu, f"is offered with all {kind.max_instances} vGPUs, and not only {count}")
        has_limit = on_vfs and not self._settings.predates(versions.NOVA_VGPU_MIGRATION)
        return MdevCard(
            gpu,
            *traits_of(gpu, self._settings.model_traits),
            type=kind.name,
            label=kind.description or kind.name,
            parents=tuple(sorted(each.address for each in parents)),
            capacity=len(parents) if has_limit else None,
            resource_class=class_of_mdev_type(kind.name),
        )

    def _keep_classes_in_use(self) -> None:
        """Leave a held card its class, since nova-compute does not start if that changes."""
        in_use = restarting.held_offers(self._snapshot)
        plan = self._plan
        of_types = {offer.mdev_type: offer for offer in in_use if offer.mdev_type}
        for index, mdevs in enumerate(plan.mdev_cards):
            offer = of_types.get(mdevs.type)
            if offer and offer.resource_class != mdevs.resource_class:
                plan.mdev_cards[index] = replace(mdevs, resource_class=offer.resource_class)
                self._warn_of_class(mdevs.gpu, offer)
        of_cards = {offer.gpu: offer for offer in in_use if not offer.mdev_type}
        for index, card in enumerate(plan.pci_cards):
            offer = of_cards.get(card.gpu.address)
            if offer and offer.resource_class != (card.resource_class or default_class(card.id)):
                plan.pci_cards[index] = replace(card, kept_class=offer.resource_class)
                if not traits.is_partition_class(offer.resource_class):
                    self._warn_of_class(card.gpu, offer)

    def _warn_of_class(self, gpu: Gpu, held: Offer) -> None:
        self._warn(
            gpu,
            f"keeps the class {held.resource_class} while {held.gpu} is in use, so only your "
            "earlier flavors reach it. Generate this file again when that card is free",
        )

    def _passthrough(self, gpu: Gpu) -> PciCard:
        # NVIDIA's VFs are useless without a vGPU. Intel's and AMD's are GPUs in themselves.
        if gpu.vfs and gpu.id.vendor != NVIDIA:
            return self._pci_card(gpu, gpu.vfs, TYPE_VF)
        self._warn_of_vgpus(gpu)
        if gpu.vfs:
            self._warn(
                gpu, f"has VFs on. Before a guest can have it: sriov-manage -d {gpu.address}"
            )
        for member in gpu.iommu_group.others if gpu.iommu_group else ():
            if member.blocks_vfio:
                self._warn(
                    gpu, f"shares its IOMMU group with {member.address}: bind that to vfio-pci"
                )
        if gpu.total_vfs:
            return self._pci_card(gpu, (gpu.physical,), TYPE_PF)
        return self._pci_card(gpu, (gpu.physical,), TYPE_PCI)

    def _warn_of_vgpus(self, gpu: Gpu) -> None:
        held = (each for each in self._snapshot.usage.holdings if each.card == gpu.address)
        if guests := sorted({each.holder.name for each in held if not each.whole}):
            self._warn(
                gpu,
                f"carries the vGPUs of {listed(guests, 8)}. Move those away and remove the vGPUs "
                "before you use this file, or leave the card out",
            )
        elif gpu.mdevs:
            self._warn(gpu, "has mdevs. Remove them with mdevctl before a guest can have it")

    def _check_present_options(self) -> None:
        """Warn of what Nova accepts now, and would refuse beside the options of this file."""
        config = self._snapshot.host.nova.config
        if config is None or not self._plan.pci_cards:
            return
        found = match(config.specs, self._snapshot.host.functions)
        steps = [] if config.report_in_placement else steps_before_reporting(config, found)
        names = [each.name for each in config.aliases]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            steps.append(f"Keep only one alias named {listed(map(one_line, repeated))}.")
        if steps:
            self._plan.warnings.append(
                "This file turns PCI in Placement on, with which nova-compute would not start on "
                f"the present nova.conf. First: {' '.join(steps)}"
            )

    def _vendor_vfio(self, gpu: Gpu, kind: VgpuType, count: int | None) -> PciCard:
        if self._settings.predates(versions.NOVA_VFIO_VARIANTS):
            cause = f"{gpu.address} uses vendor VFIO, which needs the managed tag of Nova 2025.1"
            raise Refused("NovaTooOld", cause, "Upgrade Nova, or correct [nova] version.")
        by_type = [(vf, vf.vendor_vfio) for vf in gpu.functions if vf.vendor_vfio]
        vfs = [vf for vf, state in by_type if state.current == kind.number]
        if not vfs:
            vfs = [vf for vf, state in by_type if kind in state.creatable][
                : count or _capacity(gpu, kind)
            ]
            self._warn(
                gpu,
                f"carries no such vGPU yet. At each boot, write {kind.number} to "
                "nvidia/current_vgpu_type of each VF that its device_spec lines name",
            )
        return as_vendor_vfio(self._pci_card(gpu, tuple(vfs), TYPE_VF), kind)

    def _pci_card(self, gpu: Gpu, functions: tuple[Function, ...], device_type: str) -> PciCard:
        if any(each.iommu_group is None for each in functions):
            self._warn(gpu, "has no IOMMU group. Turn the IOMMU on before you offer it")
        if gpu.address.domain > HIGHEST_DOMAIN:
            cause = f"Nova cannot name {gpu.address}, whose PCI domain is above ffff"
            raise Refused("DomainTooHigh", cause, "Turn VMD off for its slot.")
        return as_pci_devices(gpu, self._settings.model_traits, device_type, functions)

    def _with_driver_tags(self, card: PciCard) -> PciCard:
        """Tag a device on a VFIO variant driver, so that libvirt leaves it on that driver."""
        drivers = [f.driver or "" for f in card.gpu.functions if f.address in card.functions]
        variant = all(each.replace("_", "-").endswith("-vfio-pci") for each in drivers)
        if not (variant or card.vgpu_type) or self._settings.predates(versions.NOVA_VFIO_VARIANTS):
            return card
        # The variant driver for Grace's GPUs cannot migrate.
        migratable = not drivers[0].startswith("nvgrace") and self._may_migrate(card.gpu)
        return replace(card, managed=False, live_migratable=migratable)

    def _may_migrate(self, gpu: Gpu) -> bool:
        """Whether to tag the card live_migratable.

        With a libvirt or QEMU that is too old, the tag stops nova-compute from starting.
        """
        requested, view = self._settings.live_migration, self._snapshot.host.libvirt.view
        lacking = versions.lacks_for_vfio_migration(self._snapshot.backend, view)
        if requested and lacking:
            raise Refused("CannotMigrate", f"Live migration needs {lacking}", "Upgrade first.")
        if requested is not None:
            return requested
        if not lacking and self._settings.release and view and view.backend == QEMU:
            return True
        needed = lacking or "[nova] version and libvirt, or --live-migration"
        self._warn(gpu, f"is not tagged live_migratable, which needs {needed}")
        return False

    def _warn(self, gpu: Gpu, text: str) -> None:
        self._plan.warnings.append(f"{gpu.address} {text}.")


def _capacity(gpu: Gpu, kind: VgpuType) -> int | None:
    """Infer a card's capacity from the gigabytes in names like L40S-4Q. Vendor VFIO states none."""
    found = {each: _PROFILE_GIGABYTES.search(each.description) for each in gpu.vgpu_types}
    sizes = {each: int(size[1]) for each, size in found.items() if size and int(size[1])}
    return max(sizes.values()) // sizes[kind] if kind in sizes else None
