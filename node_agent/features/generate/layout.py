"""Prints the host as a layout, and turns a layout into the choice for Nova's files."""

from node_agent.agent.agent import Agent
from node_agent.features.layout.commands import host_layout
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.policy import describing, nova_choice
from node_agent.model.errors import Refused
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.choice import Choice


def document(agent: Agent) -> Json:
    """Return a layout file in which each card that is set up has the shape that it has now."""
    entries = []
    for card in Inspector(agent).cards(agent.snapshot()):
        if not card.gpu.complete:
            cause = f"{card.gpu.address} cannot be read whole"
            raise Refused("DeviceUnreadable", cause, "See `node-agent doctor`.")
        if entry := describing.actual(card, ask_driver=True).as_entry():
            entries.append({"address": str(card.gpu.address), "id": str(card.gpu.id), **entry})
    return {"version": 1, "layouts": {"default": entries}}


def choice(agent: Agent, snapshot: Snapshot) -> tuple[Choice, list[str]]:
    """Return how each of the layout's cards is to be offered, and warnings."""
    layout, warnings = host_layout(agent)
    plans = Inspector(agent).plans(layout, snapshot)
    if busy := agent.tasks.surroundings.busy_cards(snapshot):
        cause = f"{listed(sorted(busy))} is being changed"
        raise Refused(Reason.CARD_BUSY, cause, "Try again when that has ended.")
    chosen, more = nova_choice.choose(plans, AuditContext(snapshot, builds=False))
    has_offers = snapshot.host.nova.config and snapshot.offering.offers
    if not (chosen or has_offers):
        if any(plan.wanted and not plan.has_shape for plan in plans):
            cause = f"No GPU of this host has the layout {layout.name} yet"
            raise Refused("LayoutNotApplied", cause, "Run `node-agent layout apply` first.")
        cause = f"The layout {layout.name} makes no GPU of this host one for guests"
        raise Refused("NothingToOffer", cause, "Give --passthrough or --vgpu.")
    return chosen, [*warnings, *more]


def with_labels(agent: Agent, snapshot: Snapshot, chosen: Choice) -> Choice:
    """Return the choice with the names of the types that a full card no longer shows."""
    cards = {card.gpu.address: card for card in Inspector(agent).cards(snapshot)}
    return {
        address: {nova_choice.with_label(cards[address], kind): n for kind, n in kinds.items()}
        for address, kinds in chosen.items()
    }
