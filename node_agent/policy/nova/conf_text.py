"""The GPU sections of nova-compute's configuration."""

import json
from collections.abc import Iterator

from node_agent.model.nova import TYPE_PF
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import VGPU
from node_agent.policy.nova.plan import MdevCard, PciCard, Plan

_VGPU_MIGRATION = """\
[libvirt]
# A vGPU's memory is copied while its guest is paused, which takes far longer than Nova's default
# allows. These settings apply to every guest of this host.
live_migration_downtime = 500000
live_migration_downtime_steps = 3
live_migration_downtime_delay = 3
live_migration_permit_post_copy = false"""

_STILL_REPORTING = """\
[pci]
# nova-compute does not start if this is turned off together with its last device_spec.
report_in_placement = true"""

_SCHEDULER = """\
[filter_scheduler]
# Set this and the aliases on the API, conductor and scheduler hosts too, and add
# PciPassthroughFilter to the scheduler's enabled_filters.
pci_in_placement = true"""


def render(plan: Plan) -> str:
    blocks = ["\n".join(f"# {warning}" for warning in plan.warnings)]
    if plan.mdev_cards:
        types = list(dict.fromkeys(card.type for card in plan.mdev_cards))
        blocks.append(f"[devices]\nenabled_mdev_types = {', '.join(types)}")
        blocks += (_mdev_section([c for c in plan.mdev_cards if c.type == t]) for t in types)
    if plan.pci_cards:
        blocks += ("\n".join(_pci_section(plan)), _SCHEDULER)
    elif plan.reports_pci:
        blocks.append(_STILL_REPORTING)
    if plan.migrate_vgpus:
        blocks.append(_VGPU_MIGRATION)
    elif any(card.live_migratable for card in plan.pci_cards):
        blocks.append("[libvirt]\nlive_migration_permit_post_copy = false")
    return "\n\n".join(filter(None, blocks)) + "\n"


def for_controllers(plan: Plan) -> str:
    """Return the options for the API, conductor and scheduler hosts."""
    blocks = ["\n".join(f"# {warning}" for warning in plan.warnings)]
    if plan.pci_cards:
        blocks += ("\n".join(("[pci]", *_alias_lines(plan))), _SCHEDULER)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _mdev_section(cards: list[MdevCard]) -> str:
    first = cards[0]
    lines = [
        f"[mdev_{first.type}]",
        f"# {first.label} on {', '.join(str(card.gpu.address) for card in cards)}",
        f"device_addresses = {','.join(str(p) for card in cards for p in card.parents)}",
    ]
    if all(card.capacity for card in cards):
        lines.append(f"max_instances = {sum(card.capacity or 0 for card in cards)}")
    if first.resource_class != VGPU:
        lines.append(f"mdev_class = {first.resource_class}")
    return "\n".join(lines)


def _pci_section(plan: Plan) -> Iterator[str]:
    yield "[pci]"
    yield "report_in_placement = true"
    for card in plan.pci_cards:
        yield f"# {card.label} at {card.gpu.address}"
        for function in card.functions:
            yield f"device_spec = {json.dumps(_device_spec(card, function))}"
    yield from _alias_lines(plan)


def _alias_lines(plan: Plan) -> Iterator[str]:
    written = set(plan.aliases_elsewhere)
    for card in plan.pci_cards:
        if card.alias not in written:
            written.add(card.alias)
            yield f"alias = {json.dumps(_alias(card))}"


def _device_spec(card: PciCard, function: PciAddress) -> Json:
    address: object = str(function)
    if card.device_type == TYPE_PF and card.gpu.vfs:
        # A PF's plain address would match its VFs as well. A regex does not.
        domain, bus, slot, number = function.fields
        address = {"domain": domain, "bus": bus, "slot": slot, "function": f"[{number}]"}
    return known(
        vendor_id=card.id.vendor,
        product_id=card.id.product,
        address=address,
        resource_class=card.kept_class or card.resource_class,
        traits=",".join(sorted(card.traits)),
        managed=None if card.managed else "no",
        one_time_use=card.one_time_use or None,
        live_migratable="yes" if card.live_migratable else None,
    )


def _alias(card: PciCard) -> Json:
    return known(
        name=card.alias,
        vendor_id=card.id.vendor,
        product_id=card.id.product,
        device_type=card.device_type,
        resource_class=card.resource_class,
        traits=card.model_trait,
        # A partition may span NUMA nodes, and its guest must have all of it.
        numa_policy="preferred" if (card.gpus_per_guest or 0) > 1 else None,
        live_migratable="yes" if card.live_migratable else None,
    )
