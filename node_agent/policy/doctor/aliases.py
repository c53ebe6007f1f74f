"""Checks that Nova's PCI aliases can ask for the devices that are offered."""

import itertools
from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.nova import TYPE_PF, TYPE_VF, Alias
from node_agent.model.pci import PciFunction, PciId
from node_agent.model.text import listed, one_line
from node_agent.policy import versions
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova import matching
from node_agent.policy.nova.matching import Match

_OR_DECLARE = "If it is meant for other hosts, list it in [nova] other_aliases."


def check(context: AuditContext) -> Iterator[Finding]:
    aliases = context.config.aliases if context.config_is_whole else ()
    for name in dict.fromkeys(alias.name for alias in aliases):
        yield from _alias(context, [each for each in aliases if each.name == name])


def _alias(context: AuditContext, alternatives: list[Alias]) -> Iterator[Finding]:
    matches = context.matches.values()
    if not any(_can_ask(context, alias, found) for alias in alternatives for found in matches):
        yield _unusable(context, alternatives)
    config = context.config
    if len(alternatives) > 1 and config.report_in_placement and config.pci_in_placement is None:
        yield Finding(
            Code.ALIAS_REPEATED,
            None,
            f"{alternatives[1].place}: the alias {_quoted(alternatives[0])} is defined more than "
            "once. If the controllers have pci_in_placement, as report_in_placement suggests, "
            "they refuse it.",
            "Give the devices one resource_class and keep one alias for it, or rename the others.",
        )
    if context.predates(versions.NOVA_VFIO_VARIANTS):
        return
    untagged = [alias for alias in alternatives if alias.live_migratable is None]
    tagged = [found for found in matches if found.spec.live_migratable]
    for alias, found in itertools.product(untagged, tagged):
        if _can_ask(context, alias, found):
            yield Finding(
                Code.ALIAS_NOT_LIVE_MIGRATABLE,
                context.card_at(found.function.address),
                f"{alias.place}: the alias {_quoted(alias)} lacks the live_migratable of the "
                f"device_spec at {found.spec.place}, so its guests can never migrate live.",
                'Add "live_migratable": "yes" to the alias, on the API hosts too.',
            )


def _objection(context: AuditContext, alias: Alias, found: Match) -> str | None:
    config = context.config
    if objection := matching.alias_objection(alias, found, bool(config.pci_in_placement)):
        return objection
    if config.pci_in_placement and not config.report_in_placement:
        return "pci_in_placement is on, but report_in_placement is off"
    # provider.yaml can add the GPU's own traits, and so can the agent to a tree that it owns.
    lacking = alias.traits - found.traits - {matching.MANAGED_BY_NOVA}
    if lacking and (card := context.snapshot.card_of(found.card)):
        lacking -= card.traits
    if config.pci_in_placement and lacking:
        return f"the device lacks the trait {listed(sorted(lacking))}"
    return None


def _unusable(context: AuditContext, alternatives: list[Alias]) -> Finding:
    alias = alternatives[0]
    start = f"{alias.place}: the alias {_quoted(alias)} can match nothing"
    named = [
        (a, m) for a in alternatives for m in context.matches.values() if matching.alias_names(a, m)
    ]
    present = [
        each
        for each in context.host.functions
        if each.id in map(_ids, alternatives)
        and not context.is_cyborgs(context.card_at(each.address))
    ]
    declared = alias.name in context.other_aliases
    if declared or _is_for_other_hosts(context, alternatives, named, present):
        message = f"{start} on this host, and seems meant for others."
        return Finding(Code.ALIAS_FOR_OTHER_HOSTS, None, message, "If it is, do nothing.")
    if named:
        each, found = named[0]
        message = f"{start}. For {found.function.address}, {_objection(context, each, found)}."
        remedy = f"Correct it here and on the API hosts. {_OR_DECLARE}"
        return Finding(Code.ALIAS_UNMATCHED, context.card_at(found.card), message, remedy)
    card, cause = None, f"no device_spec offers {_ids(alias) or alias.resource_class}"
    if present:
        card = context.card_at(present[0].address)
        cause = f"no device_spec matches {listed(each.address for each in present)}"
    remedy = f"Correct the alias or add a device_spec. {_OR_DECLARE}"
    return Finding(Code.ALIAS_UNMATCHED, card, f"{start}: {cause}.", remedy)


def _is_for_other_hosts(
    context: AuditContext,
    alternatives: list[Alias],
    named: list[tuple[Alias, Match]],
    present: list[PciFunction],
) -> bool:
    """Whether an alias that matches nothing here seems meant for other hosts.

    Every compute host needs every alias. But while a GPU here has no usable alias, this one may be
    a faulty attempt at it.
    """
    # It may name a card of this host only for another way to offer it: as another vGPU type's
    # resource class, or whole where this host gives out the VFs.
    if not all(
        (a.resource_class and m.spec.resource_class not in (None, a.resource_class))
        or (a.device_type == TYPE_PF and m.device_type == TYPE_VF)
        for a, m in named
    ):
        return False
    matched = [each for each in context.matches.values() if each.card in context.cards]
    offered = {each.gpu for each in context.offers} | {each.card for each in matched}
    served = {
        m.card for m in matched if any(_can_ask(context, a, m) for a in context.config.aliases)
    }
    vendors = {each.vendor for each in alternatives}
    unserved = (
        m for m in matched if m.card not in served and vendors & {None, m.function.id.vendor}
    )
    return not any(unserved) and all(context.card_at(each.address) in offered for each in present)


def _can_ask(context: AuditContext, alias: Alias, found: Match) -> bool:
    return matching.alias_names(alias, found) and not _objection(context, alias, found)


def _ids(alias: Alias) -> PciId | None:
    return PciId(alias.vendor, alias.product) if alias.vendor and alias.product else None


def _quoted(alias: Alias) -> str:
    return repr(one_line(alias.name, 80))
