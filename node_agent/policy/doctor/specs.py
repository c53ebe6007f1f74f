"""Checks that Nova's device specs fit the hardware."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.nova import DeviceSpec
from node_agent.model.pci import PciAddress, PciFunction
from node_agent.policy import memo, versions
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.doctor.vgpu import vfs_disabled
from node_agent.policy.nova import inventory, matching
from node_agent.policy.nova.matching import Match


def check(context: AuditContext) -> Iterator[Finding]:
    config = context.config
    yield from context.host.nova.findings
    _, refusals = inventory.pci_providers(config, context.matches)
    for each in refusals:
        yield each if each.device in context.cards else replace(each, device=None)
    for spec in _unused(config.specs, context.matches):
        yield from _unmatched(context, spec)
    yield from _live_migration(context)
    yield from _cards(context)


@memo.per_host
def _unused(
    specs: Sequence[DeviceSpec], matches: Mapping[PciAddress, Match]
) -> Sequence[DeviceSpec]:
    in_use = {id(each.spec) for each in matches.values()}
    return [spec for spec in specs if id(spec) not in in_use]


def _unmatched(context: AuditContext, spec: DeviceSpec) -> Iterator[Finding]:
    functions = context.host.functions
    if spec.address is None or any(matching.spec_matches(spec, each) for each in functions):
        return
    off = [
        gpu
        for gpu in context.gpus
        if gpu.lacks_vfs and any(matching.spec_matches(spec, vf) for vf in gpu.possible_vfs())
    ]
    if off:
        yield from (vfs_disabled(context, gpu, spec.place) for gpu in off)
        return
    gone = (g for g in context.snapshot.gpus if g.address not in context.host.hardware.addresses)
    if any(matching.spec_matches(spec, PciFunction(f, g.id)) for g in gone for f in g.functions):
        return  # The card's own finding says that it is gone.
    swapped = replace(spec, vendor=spec.product, product=spec.vendor)
    hints = {"Its vendor_id and product_id are swapped.": swapped}
    if spec.address.single:
        hints["The device at its address has other ids."] = replace(spec, vendor=None, product=None)
    card, evidence = None, ""
    for hint, variant in hints.items():
        if near := next((f for f in functions if matching.spec_matches(variant, f)), None):
            card, evidence = context.card_at(near.address), f" {hint} {near.address} is {near.id}."
            break
    yield Finding(
        Code.DEVICE_SPEC_UNMATCHED,
        card,
        f"{spec.place}: this device_spec matches no device.{evidence}",
        "Compare it with `node-agent discover`, and correct or remove it.",
    )


def _live_migration(context: AuditContext) -> Iterator[Finding]:
    lacking = versions.lacks_for_vfio_migration(context.snapshot.backend, context.libvirt)
    if not lacking:
        return
    for spec in (each for each in context.config.specs if each.live_migratable is not None):
        yield Finding(
            Code.LIVE_MIGRATABLE_UNSUPPORTED,
            None,
            f"{spec.place}: live_migratable needs {lacking}, so nova-compute will not start.",
            "Remove the tag, even if it says no, or upgrade.",
        )


def _cards(context: AuditContext) -> Iterator[Finding]:
    for gpu in context.gpus:
        found = context.passed_through(gpu) if context.host.nova.config else ()
        if not found:
            continue
        place = context.matches[found[0].address].spec.place
        sections = [section for _, section in inventory.configured_parents(context.config, gpu)]
        sections += (s for s in context.config.mdev_sections if str(gpu.address) in s.addresses)
        if sections:
            yield Finding(
                Code.GPU_OFFERED_TWICE,
                gpu.address,
                f"{gpu.address} is offered both by the device_spec at {place} and as "
                f"{sections[0].type} at {sections[0].place}, so two guests can be given it.",
                "Offer each card in one way. A type without device_addresses takes every card.",
            )
        if not context.config.report_in_placement:
            yield Finding(
                Code.PASSTHROUGH_NOT_IN_PLACEMENT,
                gpu.address,
                f"{place}: {gpu.address} is passed through without [pci] report_in_placement. It "
                "has no provider, so it cannot be fenced when it breaks.",
                _how_to_report(context),
            )


def _how_to_report(context: AuditContext) -> str:
    """Return the steps to report_in_placement, which refuses much that Nova otherwise accepts."""
    steps = inventory.steps_before_reporting(context.config, context.matches.values())
    verb = (
        f"That option needs other changes first. {' '.join(steps)} Only then set"
        if steps
        else "Set"
    )
    return f"{verb} report_in_placement = true. Nova does not let you turn it off again."
