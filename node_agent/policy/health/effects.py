"""Whether each fence keeps its GPU out of scheduling, judged by the current providers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from node_agent.model.health import (
    ALLOCATION,
    KUBELET,
    PENDING,
    RESERVED,
    Effect,
    Effects,
    Fence,
    HostHealth,
)
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Snapshot
from node_agent.policy.inventories import Amounts, free
from node_agent.policy.nova.forecast import Forecast
from node_agent.policy.nova.matching import MANAGED_BY_NOVA, match
from node_agent.policy.traits import UNHEALTHY
from node_agent.policy.tree import Reserve, Target

PLACEMENT_OFF = Effect(False, "[placement] enabled is false.")
NOT_WRITTEN = Effect(False, "The fence cannot be written to Placement; `node-agent sync` says why.")
_BY_KUBELET = Effect(True, "The kubelet gives out no device that is Unhealthy or gone.", KUBELET)
_NOT_ASKED = Effect(
    False,
    "nova.conf has [filter_scheduler] pci_in_placement = false, so the scheduler does not ask "
    "Placement for PCI devices.",
)
_NO_PROVIDER = "The GPU has no provider in Placement."
_ASKS_PLACEMENT = "The scheduler takes its candidates from Placement"
_NOT_IN_PLACEMENT = Effect(True, f"{_ASKS_PLACEMENT}, which has no provider for the GPU.")

_Found = Sequence[tuple[Target, Provider]]


def effects(
    snapshot: Snapshot,
    fenced: Collection[PciAddress],
    targets: Sequence[Target],
    providers: Mapping[str, Provider],
    used: Mapping[str, Amounts],
    allocated: Mapping[str, Amounts],
    earlier: Mapping[PciAddress, Effect],
) -> Effects:
    """Judge the fences. `used` is what guests have of each closed provider, where that was read.

    `allocated` is the agent's own allocation, and `earlier` the last judgement.
    """
    by_gpu: dict[PciAddress, list[tuple[Target, Provider]]] = {}
    for target in targets:
        provider = providers.get(target.provider.uuid)
        if target.gpu and provider and provider.inventories:
            by_gpu.setdefault(target.gpu, []).append((target, provider))

    def has_room(provider: Provider) -> bool:
        parts = used.get(provider.uuid, {}), allocated.get(provider.uuid, {})
        taken = {name: sum(each.get(name, 0) for each in parts) for name in provider.inventories}
        return bool(free(provider.inventories, taken))

    def effect(gpu: PciAddress, found: _Found) -> Effect:
        if providers and not found and _needs_provider(snapshot, gpu, providers, earlier.get(gpu)):
            return _NOT_IN_PLACEMENT
        if all(target.forecast for target, _ in found) and _is_passed_through(snapshot, gpu):
            # Its mdev providers are left over, and are not how Nova gives it out.
            is_closed = found and not any(has_room(provider) for _, provider in found)
            if is_closed and _reports_pci(snapshot):
                return _NOT_IN_PLACEMENT
            found = []
        if any(has_room(provider) for _, provider in found):
            return NOT_WRITTEN
        return _effect(snapshot, found, in_use=any(used.get(each.uuid) for _, each in found))

    return Effects(
        fences={gpu: effect(gpu, by_gpu.get(gpu, [])) for gpu in fenced},
        still_reserved=frozenset(
            gpu
            for gpu, found in by_gpu.items()
            if gpu not in fenced
            and not any(has_room(each) and UNHEALTHY not in each.traits for _, each in found)
        ),
        must_watch_host=bool(allocated),
        must_watch_tree=any(used.values())
        or any(_nova_will_open(snapshot, gpu, by_gpu.get(gpu, [])) for gpu in fenced),
    )


def attach(
    health: HostHealth, reported: Mapping[PciAddress, Effect], otherwise: Effect = PENDING
) -> HostHealth:
    """Return the verdicts with each fence's effect. `reported` is what Placement last showed."""

    def effect(fence: Fence, found: Effect | None) -> Effect:
        if fence.withheld:
            return Effect(False, fence.withheld)
        if fence.by_kubelet and not (found and found.effective):
            return _BY_KUBELET
        return found or otherwise

    gpus = {
        address: replace(
            gpu, fence=replace(gpu.fence, effect=effect(gpu.fence, reported.get(address)))
        )
        for address, gpu in health.gpus.items()
        if gpu.fence
    }
    return replace(health, gpus={**health.gpus, **gpus})


def _effect(snapshot: Snapshot, found: _Found, in_use: bool) -> Effect:
    config = snapshot.host.nova.config
    if not found:
        needs_it = not (config and config.report_in_placement)
        advice = " Passthrough needs [pci] report_in_placement in nova.conf." if needs_it else ""
        return Effect(False, _NO_PROVIDER + advice)
    needs = _ASKS_PLACEMENT
    if any(MANAGED_BY_NOVA in provider.traits for _, provider in found):
        if config and config.pci_in_placement is False:
            return _NOT_ASKED
        needs += ", with [filter_scheduler] pci_in_placement"
    if in_use:
        needs += ", and the service runs to close what each guest leaves"
    allocates = any(target.reserve is Reserve.BY_ALLOCATION for target, _ in found)
    return Effect(True, f"{needs}.", ALLOCATION if allocates else RESERVED)


def _needs_provider(
    snapshot: Snapshot, gpu: PciAddress, providers: Mapping[str, Provider], earlier: Effect | None
) -> bool:
    """Whether it is certain that only a provider could bring a guest to this card.

    Nova deletes the provider of a card that has vanished, and adds it again only when it restarts.
    """
    config = snapshot.host.nova.config
    seen = snapshot.card_of(gpu)
    offers = [offer for offer in snapshot.offering.offers if config and offer.gpu == gpu]
    is_gone = gpu not in snapshot.host.hardware.addresses
    had_provider = bool(earlier and earlier.effective)
    if not (is_gone or offers):
        # Its new shape is not in nova.conf yet, and the provider of its old one has been emptied.
        return bool(config and had_provider and not _is_passed_through(snapshot, gpu))
    if seen and seen.vgpu and not _is_passed_through(snapshot, gpu) and (offers or not seen.vfs):
        return True
    if config and config.pci_in_placement is False:
        return False
    if any(MANAGED_BY_NOVA in provider.traits for provider in providers.values()):
        return True
    return had_provider or bool(is_gone and config and config.report_in_placement)


def _reports_pci(snapshot: Snapshot) -> bool:
    config = snapshot.host.nova.config
    return bool(config and config.report_in_placement and config.pci_in_placement is not False)


def _is_passed_through(snapshot: Snapshot, gpu: PciAddress) -> bool:
    host = snapshot.host
    functions = (each for each in host.functions if gpu in (each.address, each.physfn))
    return bool(host.nova.config and match(host.nova.config.specs, functions))


def _nova_will_open(snapshot: Snapshot, gpu: PciAddress, found: _Found) -> bool:
    """Whether Nova is about to add a provider to the card, enlarge one or reset a reservation."""
    offers = [each for each in snapshot.offering.offers if each.gpu == gpu]
    if snapshot.host.nova.config and len(offers) > len(found):
        return True
    return any(
        target.forecast in (Forecast.RESIZED, Forecast.DELETED)
        or (target.may_allocate and any(each.reserved for each in provider.inventories.values()))
        for target, provider in found
    )
