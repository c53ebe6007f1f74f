"""Gives each fixed NVSwitch partition a resource class, so that Nova can pick no other set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from node_agent.features.fabric.model import Board
from node_agent.model.pci import PciAddress
from node_agent.model.text import counted, listed, slug
from node_agent.policy import traits
from node_agent.policy.nova.plan import PciCard, Plan


def fix_partitions(
    plan: Plan, board: Board, partitions: Mapping[int, Sequence[PciAddress]]
) -> None:
    numbers = {gpu: number for number, gpus in partitions.items() for gpu in gpus}
    loose = []
    for index, card in enumerate(plan.pci_cards):
        address = card.gpu.address
        if (number := numbers.get(address)) is not None:
            plan.pci_cards[index] = _in_partition(card, number, len(partitions[number]))
        elif address in board.modules and not card.vgpu_type:
            plan.pci_cards[index] = replace(card, gpus_per_guest=1)
            loose.append(address)
    if len(loose) > 1:
        plan.warnings.append(
            f"{listed(loose)} are offered one to a guest: Nova could pick two that are no "
            "NVSwitch partition. See --partitions."
        )


def _in_partition(card: PciCard, number: int, size: int) -> PciCard:
    """Return the card with its partition's alias and resource class.

    These names are cloud-wide, which works since boards of one model number their partitions alike.
    """
    words = (card.gpu.model, f"{size}x", f"p{number}")
    return replace(
        card,
        name=slug(card.name, *words[1:]),
        resource_class=traits.custom_name(card.gpu.vendor, *words),
        label=f"NVSwitch partition {number}, of {counted(size, card.label)}",
        gpus_per_guest=size,
    )
