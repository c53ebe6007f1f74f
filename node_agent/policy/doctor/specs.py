"""Whether Nova's device specs and aliases fit the hardware, and each other."""

from collections.abc import Iterator
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.nova import Alias, DeviceSpec
from node_agent.model.pci import PciFunction, PciId
from node_agent.model.text import listed, one_line
from node_agent.policy import catalogue, versions
from node_agent.policy.doctor.subject import Subject
from node_agent.policy.doctor.vgpu import vfs_disabled
from node_agent.policy.nova import inventory, matching
from node_agent.policy.nova.matching import Match


def check(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    yield from subject.host.nova.findings
    refusals = inventory.pci_providers(config, list(subject.matches.values())).refusals
    for each in refusals:
        yield each if each.device in subject.cards else replace(each, device=None)
    for spec in config.specs:
        yield from _unmatched(subject, spec)
        yield from _live_migration(subject, spec)
    yield from _cards(subject)
    for name in dict.fromkeys(alias.name for alias in config.aliases):
        if subject.config_is_whole:
            yield from _alias(subject, [each for each in config.aliases if each.name == name])


def _unmatched(subject: Subject, spec: DeviceSpec) -> Iterator[Finding]:
    functions = subject.host.functions
    if spec.address is None or any(matching.spec_matches(spec, each) for each in functions):
        return
    off = [
        gpu
        for gpu in subject.gpus
        if gpu.vfs_are_off and any(matching.spec_matches(spec, vf) for vf in gpu.possible_vfs())
    ]
    if off:
        yield from (vfs_disabled(gpu, spec.place) for gpu in off)
        return
    hints = {
        "Its vendor_id and product_id are swapped.": replace(
            spec, vendor=spec.product, product=spec.vendor
        ),
        "The device at its address has other ids.": replace(spec, vendor=None, product=None),
    }
    if not spec.address.single:
        hints.popitem()
    hint, near = next(
        (
            (t, f)
            for t, other in hints.items()
            for f in functions
            if matching.spec_matches(other, f)
        ),
        ("", None),
    )
    evidence = f" {hint} {near.address} is {near.id}." if near else ""
    yield Finding(
        Code.DEVICE_SPEC_UNMATCHED,
        subject.card_at(near.address) if near else None,
        f"{spec.place}: this device_spec matches no device.{evidence}",
        "Compare it with `node-agent discover`, and correct or remove it.",
    )


def _live_migration(subject: Subject, spec: DeviceSpec) -> Iterator[Finding]:
    lacking = versions.lacks_for_vfio_migration(subject.intent.backend, subject.libvirt)
    if spec.live_migratable is not None and lacking:
        yield Finding(
            Code.LIVE_MIGRATABLE_UNSUPPORTED,
            None,
            f"{spec.place}: live_migratable needs {lacking}, so nova-compute will not start.",
            "Remove the tag, even if it says no, or upgrade.",
        )


def _cards(subject: Subject) -> Iterator[Finding]:
    for gpu in subject.gpus:
        found = [subject.matches[f.address] for f in gpu.functions if f.address in subject.matches]
        if not found:
            continue
        place = found[0].spec.place
        sections = [
            section
            for parent in gpu.mdev_parents
            if (section := inventory.section_for(subject.config, parent.address))
            and section.type in parent.mdev_available
        ] or [each for each in subject.config.mdev_sections if str(gpu.address) in each.addresses]
        if sections:
            yield Finding(
                Code.GPU_OFFERED_TWICE,
                gpu.address,
                f"{gpu.address} is offered both by the device_spec at {place} and as "
                f"{sections[0].type} at {sections[0].place}, so two guests can be given it.",
                "Offer each card in one way. A type without device_addresses takes every card.",
            )
        if not subject.config.report_in_placement:
            yield Finding(
                Code.PASSTHROUGH_NOT_IN_PLACEMENT,
                gpu.address,
                f"{place}: {gpu.address} is passed through without [pci] report_in_placement. It "
                "has no provider, so it cannot be fenced when it breaks.",
                "Set report_in_placement = true. Nova does not let you turn it off again.",
            )


def _alias(subject: Subject, alternatives: list[Alias]) -> Iterator[Finding]:
    usable = [
        (alias, found)
        for alias in alternatives
        for found in subject.matches.values()
        if matching.alias_names(alias, found) and not _objection(subject, alias, found)
    ]
    if not usable:
        yield _unusable(subject, alternatives)
    for alias, found in usable:
        if found.spec.live_migratable and alias.live_migratable is None:
            yield Finding(
                Code.ALIAS_NOT_LIVE_MIGRATABLE,
                subject.card_at(found.function.address),
                f"{alias.place}: the alias {_quoted(alias)} lacks the live_migratable of the "
                f"device_spec at {found.spec.place}, so its guests can never migrate live.",
                'Add "live_migratable": "yes" to the alias, on the API hosts too.',
            )


def _objection(subject: Subject, alias: Alias, found: Match) -> str | None:
    config = subject.config
    if objection := matching.alias_objection(alias, found, config.pci_in_placement):
        return objection
    if config.pci_in_placement and not config.report_in_placement:
        return "pci_in_placement is on, but report_in_placement is off"
    # provider.yaml can add the GPU's own traits, and so can the agent to a tree that it owns.
    own = (gpu.traits for gpu in subject.intent.gpus if gpu.address == found.card)
    lacking = alias.traits - found.traits.union(*own) - {matching.MANAGED_BY_NOVA}
    if config.pci_in_placement and lacking:
        return f"the device lacks the trait {listed(sorted(lacking))}"
    return None


def _unusable(subject: Subject, alternatives: list[Alias]) -> Finding:
    alias = alternatives[0]
    start = f"{alias.place}: the alias {_quoted(alias)} can match nothing"
    for each in alternatives:
        for found in subject.matches.values():
            if matching.alias_names(each, found):
                message = (
                    f"{start}. For {found.function.address}, {_objection(subject, each, found)}."
                )
                remedy = (
                    "Correct it here and on the API hosts: see `node-agent generate nova-conf`."
                )
                return Finding(Code.ALIAS_UNMATCHED, subject.card_at(found.card), message, remedy)
    present = [f for f in subject.host.functions if f.id in map(_ids, alternatives)]
    if not present and _is_for_other_hosts(subject, alternatives):
        message = f"{start} on this host, and seems meant for others."
        return Finding(Code.ALIAS_FOR_OTHER_HOSTS, None, message, "None, if that is so.")
    return Finding(
        Code.ALIAS_UNMATCHED,
        subject.card_at(present[0].address) if present else None,
        f"{start}: {_absence(alias, present)}.",
        "Correct the alias or add a device_spec. If it is meant for other hosts, list it in "
        "[nova] other_aliases.",
    )


def _absence(alias: Alias, present: list[PciFunction]) -> str:
    if present:
        return f"no device_spec matches {listed(each.address for each in present)}"
    return f"no device_spec offers {_ids(alias) or alias.resource_class}"


def _is_for_other_hosts(subject: Subject, alternatives: list[Alias]) -> bool:
    """Every compute needs every alias. But if a GPU here has none, this one may be its."""
    if alternatives[0].name in subject.other_aliases:
        return True
    gpus = [each for each in subject.matches.values() if each.card in subject.cards]
    all_named = all(any(matching.alias_names(a, g) for a in subject.config.aliases) for g in gpus)
    known = any(_ids(each) in catalogue.MODELS for each in alternatives)
    return known and all_named and bool(gpus or subject.offers)


def _ids(alias: Alias) -> PciId | None:
    return PciId(alias.vendor, alias.product) if alias.vendor and alias.product else None


def _quoted(alias: Alias) -> str:
    return repr(one_line(alias.name, 80))
