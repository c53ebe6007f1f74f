"""The child providers that Nova builds from its configuration."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Function, Gpu
from node_agent.model.nova import MdevSection, NovaConfig
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Offer
from node_agent.model.text import listed
from node_agent.policy import memo
from node_agent.policy.nova.matching import Match


def section_for(config: NovaConfig, parent: PciAddress) -> MdevSection | None:
    sections = config.mdev_sections
    named = (each for each in sections if str(parent) in each.addresses)
    return next(named, None) or next((each for each in sections if not each.addresses), None)


def configured_parents(config: NovaConfig, gpu: Gpu) -> list[tuple[Function, MdevSection]]:
    """Return (parent, section) for each mdev parent that supports its configured type."""
    return [
        (parent, section)
        for parent in gpu.mdev_parents
        if (section := section_for(config, parent.address))
        and section.type in parent.mdev_available
    ]


def mdev_offers(config: NovaConfig, gpus: Sequence[Gpu]) -> tuple[Offer, ...]:
    """Return the mdev providers that Nova builds.

    `max_instances` caps a type across the host, and Nova takes the parents in libvirt's order.
    """
    parents = [(gpu, *pair) for gpu in gpus for pair in configured_parents(config, gpu)]
    counted: Counter[str] = Counter()
    for _, parent, section in parents:
        counted[section.type] += parent.count_mdevs(section.type)
    offers = []
    for gpu, parent, section in parents:
        available = parent.mdev_available[section.type] or 0
        if section.max_instances and counted[section.type] + available > section.max_instances:
            continue  # Nova drops the whole parent, even its existing mdevs.
        counted[section.type] += available
        if total := parent.count_mdevs(section.type) + available:
            offers.append(
                Offer(gpu.address, parent.address, section.resource_class, total, section.type)
            )
    return tuple(offers)


@memo.per_host
def pci_providers(
    config: NovaConfig, matches: Mapping[PciAddress, Match]
) -> tuple[Sequence[Offer], Sequence[Finding]]:
    """Return the PCI providers that Nova builds, and findings for cards that stop nova-compute.

    A card's VFs are pooled on one provider, which is named after the card.
    """
    return _pci_providers(matches.values() if config.report_in_placement else ())


def _pci_providers(matches: Iterable[Match]) -> tuple[list[Offer], list[Finding]]:
    by_card: dict[PciAddress, list[Match]] = {}
    for each in matches:
        if not each.spec.for_network:
            by_card.setdefault(each.card, []).append(each)
    offers, refusals = [], []
    for card, found in by_card.items():
        problems = list(_refusals(card, found))
        refusals += problems
        if not problems:
            first = found[0]
            offers.append(Offer(card, card, first.resource_class, len(found), traits=first.traits))
    return offers, refusals


def steps_before_reporting(config: NovaConfig, matches: Iterable[Match]) -> list[str]:
    """Return what must change before nova-compute starts with report_in_placement."""
    steps = []
    if named := [spec.place for spec in config.specs if spec.address is None]:
        steps.append(f"Replace each devname by the device's address, at {listed(named)}.")
    if odd := [spec.place for spec in config.specs if not spec.has_valid_names]:
        steps.append(f"Use only capitals, digits and _ in the class and traits at {listed(odd)}.")
    _, refusals = _pci_providers(matches)
    return steps + [f"For {each.device}: {each.remedy}" for each in refusals]


def _refusals(card: PciAddress, found: Sequence[Match]) -> Iterator[Finding]:
    vfs = [each for each in found if each.function.physfn]
    places = listed(dict.fromkeys(each.spec.place for each in found))
    stops = "so nova-compute will not start."
    if vfs and len(vfs) < len(found):
        yield Finding(
            Code.PF_AND_VFS_MATCHED,
            card,
            f"{places}: device_spec matches both {card} and its VFs, {stops}",
            "A PF's address matches its VFs too. List the VFs' own addresses, or turn them off.",
        )
    if len({(each.resource_class, each.traits) for each in vfs}) > 1:
        yield Finding(
            Code.VFS_MIXED,
            card,
            f"{places}: the VFs of {card} differ in their resource class or traits, {stops}",
            "Give all VFs of one card the same resource_class, traits and live_migratable.",
        )
    if tagged := [each for each in vfs if each.spec.one_time_use is not None]:
        yield Finding(
            Code.ONE_TIME_USE_ON_VF,
            card,
            f"{tagged[0].spec.place}: one_time_use is set for VFs of {card}, {stops}",
            "Remove the tag, even if it says no.",
        )
