"""Tells whether tenants are known to be able to ask for a type."""

from collections.abc import Collection, Mapping, Sequence

from node_agent.features.fleet.model import Alias, FleetHost
from node_agent.features.fleet.policy.reslice import wishes
from node_agent.features.fleet.policy.reslice.wishes import Form, Product
from node_agent.model.nova import TYPE_VF
from node_agent.model.order import PASSTHROUGH
from node_agent.policy.traits import custom_name


def unsold(
    products: Mapping[Form, Product],
    hosts: Collection[FleetHost],
    flavors: Sequence[Mapping[str, str]] | None,
) -> list[Form]:
    """Return the forms that no guest has, and that no flavor or, failing those, no alias names."""
    cards = {id(card): card for host in hosts for card in host.cards or ()}.values()
    offers = [(wishes.form_of(card, slots), slots) for card in cards for slots in card.slots]
    aliases = {alias for alike in {host.aliases for host in hosts} for alias in alike}
    found = []
    for form, product in products.items():
        if any(alike == form and slots.used for alike, slots in offers):
            continue
        classes = {slots.offer.resource_class for alike, slots in offers if alike == form} - {None}
        classes |= {custom_name("VGPU", form.number), custom_name("VGPU", "NVIDIA", form.number)}
        names = {alias.name for alias in aliases if _asks_for(alias, form, product, classes)}
        is_sold = bool(names)
        if flavors is not None:
            is_sold = any(_names(flavor) & (names | classes) for flavor in flavors)
        if not is_sold:
            found.append(form)
    return found


def _asks_for(alias: Alias, form: Form, product: Product, classes: Collection[str | None]) -> bool:
    is_whole = form.number == PASSTHROUGH and alias.device_type != TYPE_VF
    has_ids = f"{alias.vendor}:{alias.product}" == product.card
    return alias.resource_class in classes or (is_whole and has_ids)


def _names(flavor: Mapping[str, str]) -> set[str]:
    """Return the classes and the aliases that a flavor asks for."""
    classes = {key.partition(":")[2] for key in flavor if key.startswith("resources")}
    parts = flavor.get("pci_passthrough:alias", "").split(",")
    return classes | {part.partition(":")[0].strip() for part in parts}
