"""The fence under which a feature changes a card, and the wait until nobody can take the card."""

import time
from collections.abc import Mapping

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.model.errors import BadInput
from node_agent.model.history import History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import manual
from node_agent.state.record import State


def set_fences(agent: Agent, source: str, reasons: Mapping[PciAddress, str | None]) -> Changes:
    """Set or lift a feature's fences, and publish them. Return the pass's errors and warnings."""

    def change(state: State, _: Host) -> History:
        return manual.set_work(state.history, source, reasons, time.time())

    if agent.is_booting:
        agent.scan(change, save=True)
        result = Changes.none(agent.dry_run)
    else:
        _, result = agent.reconcile(change, anew=False)
    if any(reasons.values()) and (cause := agent.store.not_saved()):
        raise BadInput("StateUnusable", cause, "No card is changed until its fence is on disk.")
    return result


def take_out(agent: Agent, source: str, reasons: Mapping[PciAddress, str]) -> Snapshot:
    """Fence the cards, and return a snapshot whose holders were read after that.

    A build may have been under way. Ask `usage.why_not_reconfigure` and
    `usage.why_not_out_of_reach` about this snapshot before touching a card.
    """
    set_fences(agent, source, reasons)
    return agent.reread(holders=True, allocations=not agent.is_booting)
