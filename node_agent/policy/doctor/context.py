"""The input of the doctor's rules."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from node_agent.model.gpu import Function, Gpu
from node_agent.model.nova import NovaConfig, Release
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Offer, Snapshot
from node_agent.model.usage import CYBORG
from node_agent.model.virt import LibvirtView
from node_agent.policy import memo
from node_agent.policy.nova import matching
from node_agent.policy.nova.matching import Match

_NO_CONFIG = NovaConfig()


class AuditContext:
    """A snapshot under audit, with the lookups that the rules share."""

    def __init__(
        self, snapshot: Snapshot, builds: bool, other_aliases: Collection[str] = ()
    ) -> None:
        self.snapshot = snapshot
        self.host = snapshot.host
        self.gpus = snapshot.host.gpus
        self.builds = builds
        """Whether the agent owns the provider tree."""
        self.other_aliases = other_aliases
        self.config: NovaConfig = snapshot.host.nova.config or _NO_CONFIG
        self.config_is_whole = bool(snapshot.host.nova.config and not snapshot.host.nova.obstacle)
        """Whether all of nova.conf was read. Only then may a rule say that an entry is missing."""

    @property
    def libvirt(self) -> LibvirtView | None:
        """libvirt's view while it is current. A stale one would cause false findings."""
        return self.host.libvirt.view if self.host.libvirt.is_current else None

    @cached_property
    def offers(self) -> tuple[Offer, ...]:
        """The providers that Placement should have."""
        return self.snapshot.offering.offers if self.builds or self.host.nova.config else ()

    @cached_property
    def matches(self) -> Mapping[PciAddress, Match]:
        return matching.by_function(self.config.specs, self.host.functions)

    @cached_property
    def cards(self) -> dict[PciAddress, Gpu]:
        """Each GPU by the address of any of its functions."""
        cards: dict[PciAddress, Gpu] = {}
        for gpu in self.gpus:
            cards.update(_by_function(gpu))
        return cards

    @cached_property
    def defined_mdevs(self) -> dict[str, PciAddress | None]:
        """The parent of each mdev that libvirt or mdevctl knows, running or not."""
        listed = {mdev.uuid: mdev.parent for mdev in (self.libvirt.mdevs if self.libvirt else ())}
        return listed | {mdev.uuid: mdev.parent for mdev in self.host.defined_mdevs}

    def passed_through(self, gpu: Gpu) -> Sequence[Function]:
        """Return the card's functions that a guest can get as PCI devices."""
        if self.host.nova.config:
            return _matched(gpu, self.matches)
        whole = any(not each.mdev_type for each in self.offers_of(gpu.address))
        return (gpu.physical,) if whole else ()

    def given_out(self, gpu: Gpu) -> Sequence[Function]:
        """Return those of `passed_through` that a flavor can ask for.

        A spec by id matches Intel's PF and VFs alike, and the alias decides. Where no alias here
        can ask for the card, the API hosts' are unknown, so all count.
        """
        return _asked_for(gpu, self.matches, self.config) or self.passed_through(gpu)

    def has_alias(self, function: PciAddress) -> bool:
        """Whether one of this host's aliases can ask for the function."""
        found = self.matches.get(function)
        return found is not None and _has_alias(found, self.config)

    def predates(self, release: Release) -> bool:
        """Whether Nova is known to be older than this release."""
        return self.host.nova.release is not None and self.host.nova.release < release

    def is_cyborgs(self, card: PciAddress | None) -> bool:
        found = self.snapshot.usage.cards.get(card) if card else None
        return bool(found and CYBORG in found.owners)

    def guests_of(self, card: PciAddress) -> list[str]:
        return [guest.name for guest in self.snapshot.usage.guests_on(card)]

    def mdev_offers(self, gpu: Gpu) -> tuple[Offer, ...]:
        return tuple(offer for offer in self.offers_of(gpu.address) if offer.mdev_type)

    def offers_of(self, card: PciAddress) -> Sequence[Offer]:
        return self._offers_by_card.get(card, ())

    @cached_property
    def _offers_by_card(self) -> dict[PciAddress, list[Offer]]:
        by_card: dict[PciAddress, list[Offer]] = {}
        for offer in self.offers:
            by_card.setdefault(offer.gpu, []).append(offer)
        return by_card

    def card_at(self, address: PciAddress) -> PciAddress | None:
        """Return the GPU that has, had or could have a function at this address."""
        if address in self.cards:
            return self.cards[address].address
        earlier = (gpu.address for gpu in self.snapshot.gpus if address in gpu.functions)
        possible = (gpu.address for gpu in self.gpus if gpu.could_have_vf(address))
        return next(earlier, None) or next(possible, None)


def offering_context(
    snapshot: Snapshot, builds_tree: bool, other_aliases: Collection[str] = ()
) -> AuditContext:
    """Return a context that assumes the default offers on a host without a nova.conf."""
    return AuditContext(snapshot, builds_tree or snapshot.host.nova.absent, other_aliases)


@memo.per_card
def _by_function(gpu: Gpu) -> Mapping[PciAddress, Gpu]:
    return {function.address: gpu for function in gpu.functions}


@memo.per_card
def _matched(gpu: Gpu, matches: Mapping[PciAddress, Match]) -> Sequence[Function]:
    return [function for function in gpu.functions if function.address in matches]


@memo.per_card
def _asked_for(
    gpu: Gpu, matches: Mapping[PciAddress, Match], config: NovaConfig
) -> Sequence[Function]:
    return [each for each in _matched(gpu, matches) if _has_alias(matches[each.address], config)]


def _has_alias(found: Match, config: NovaConfig) -> bool:
    in_placement = bool(config.pci_in_placement)
    return any(
        matching.alias_names(alias, found)
        and not matching.alias_objection(alias, found, in_placement)
        for alias in config.aliases
    )
