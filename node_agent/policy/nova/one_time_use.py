"""Tags a plan's whole cards for one-time use."""

from dataclasses import replace

from node_agent.model.errors import Refused
from node_agent.model.nova import TYPE_VF
from node_agent.model.text import listed
from node_agent.policy import versions
from node_agent.policy.nova.plan import Plan
from node_agent.policy.nova.planner import PlanOptions


def tag_whole_cards(plan: Plan, options: PlanOptions, is_cleaning_on: bool) -> None:
    """On a VF, Nova refuses the tag whatever its value."""
    if options.predates(versions.NOVA_ONE_TIME_USE):
        remedy = "Leave the flag out. [cleaning] enabled cleans every whole card on this release."
        raise Refused("NovaTooOld", "one_time_use needs Nova 2025.2", remedy)
    plan.pci_cards = [replace(c, one_time_use=c.device_type != TYPE_VF) for c in plan.pci_cards]
    shared = [card.gpu.address for card in plan.mdev_cards]
    shared += (card.gpu.address for card in plan.pci_cards if not card.one_time_use)
    if shared:
        names = listed(sorted(set(shared)))
        plan.warnings.append(f"Only a whole card can be for one-time use, and so not {names}.")
    if not is_cleaning_on:
        plan.warnings.append(
            "A one-time-use card stays reserved after its first tenant until someone cleans it. "
            "Set [cleaning] enabled to have the agent do that."
        )
