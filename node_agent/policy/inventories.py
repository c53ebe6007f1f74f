"""The arithmetic of inventories and of the agent's reservations on them."""

import math
from collections.abc import Mapping
from dataclasses import replace

from node_agent.model.nova import Release
from node_agent.model.provider import Inventory, Provider, TreeLedger

Inventories = Mapping[str, Inventory]
Amounts = Mapping[str, int]
"""An amount of each resource class."""


def moves_over_capacity(release: Release | None) -> bool:
    """Whether Placement is known to let an allocation leave a provider that is over capacity.

    Every migration and resize begins with such a move. The server does not tell its release.
    """
    return release is not None and release >= (2025, 2)


def inventory_of(total: int, reserved: int) -> Inventory:
    """Return an inventory that keeps others' reservation, even if that exceeds `total`."""
    return Inventory(max(total, reserved), max(total, reserved), reserved)


def free(inventories: Inventories, used: Amounts) -> dict[str, int]:
    """Return what could still be allocated, of each class that has any."""
    left = {
        name: int((each.total - each.reserved) * each.allocation_ratio) - used.get(name, 0)
        for name, each in inventories.items()
    }
    return {name: amount for name, amount in left.items() if amount > 0}


def closed(inventories: Inventories, used: Amounts) -> dict[str, Inventory]:
    """Return the inventories with everything reserved but what is `used`."""

    def close(each: Inventory, amount: int) -> Inventory:
        needed = math.ceil(amount / each.allocation_ratio) if amount else 0
        return replace(each, reserved=max(each.reserved, each.total - needed))

    return {name: close(each, used.get(name, 0)) for name, each in inventories.items()}


def own_reservations(provider: Provider, ledger: TreeLedger) -> dict[str, int]:
    """Return what was reserved before, for each class whose reservation is still the agent's."""
    levels = ledger.reserved_to.get(provider.uuid, {})
    return {
        name: before
        for name, before in ledger.reserved_before.get(provider.uuid, {}).items()
        if (each := provider.inventories.get(name))
        and each.reserved in levels.get(name, {each.total})
    }


def released(provider: Provider, ledger: TreeLedger) -> dict[str, Inventory]:
    """Return the provider's inventories without the agent's own reservation."""
    own = own_reservations(provider, ledger)
    return {
        name: replace(each, reserved=min(own[name], each.total)) if name in own else each
        for name, each in provider.inventories.items()
    }
