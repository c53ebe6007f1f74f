"""Asks whether a card may be reset now."""

from node_agent.agent.agent import Agent
from node_agent.features.cleaning.policy import methods
from node_agent.features.fabric.model import PartitionState
from node_agent.features.fabric.settings import FabricOptions
from node_agent.host import processes
from node_agent.model.errors import Refused
from node_agent.model.history import Card
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.policy import usage
from node_agent.policy.usage import Asker, Unit

_RESETS = Asker(resets=True)


def refuse_if_any(
    agent: Agent, snapshot: Snapshot, card: Card, is_fenced_anew: bool = False
) -> list[str]:
    """Raise if the card is not free, or its fence does not hold. Return warnings."""
    address = card.address
    if agent.store.read().withdrawn:
        remedy = "Run `node-agent sync` first."
        raise Refused("Withdrawn", "The agent has withdrawn from this host", remedy)
    if snapshot.lifecycle.decommission:
        remedy = "Run `node-agent onboard` to use it again."
        raise Refused("Decommissioned", "The host is decommissioned", remedy)
    gpu = next((each for each in snapshot.host.gpus if each.address == address), None)
    own = frozenset(each for each in snapshot.host.hardware.addresses if each.shares_slot(address))
    # The vGPU manager always has its cards open, and lets go by itself.
    opened = processes.with_open(agent.sources.root, () if gpu and gpu.has_vgpu else own)
    found = usage.with_processes(snapshot.usage, address, opened)
    for obstacle in usage.why_not_reconfigure(found, Unit((address,), functions=own), _RESETS):
        raise obstacle.error()
    if methods.disturbs_peers(card.id):
        peers = tuple(a for a, each in snapshot.health.gpus.items() if each.id == card.id)
        for obstacle in usage.why_not_reconfigure(found, Unit(peers), _RESETS):
            cause = f"A reset of {address} can disturb the cards linked to it, and {obstacle.cause}"
            raise Refused("PeersInUse", cause, "Wait until they are all idle.")
    _refuse_active_partition(agent, card)
    verdict = snapshot.health.gpus[address]
    # Until a command has fenced the card and published that, its fence's effect is not known.
    is_judged = verdict.is_fenced and (is_fenced_anew or agent.is_service)
    if is_judged and (reachable := usage.why_not_out_of_reach(snapshot, address)):
        if agent.is_service or not reachable.yields_to_command:
            raise reachable.error()
        return [reachable.cause]
    return []


def _refuse_active_partition(agent: Agent, card: Card) -> None:
    if not agent.settings.of(FabricOptions).enabled:
        return
    from node_agent.features.fabric.controller import FabricController

    for each in agent.part(FabricController).commands.partitions().partitions:
        if str(card.address) in each.gpus and each.state is not PartitionState.AVAILABLE:
            cause = f"{card.address} is in partition {each.partition_id}, which is {each.state}"
            remedy = f"Run `node-agent fabric deactivate {each.partition_id}` first."
            raise Refused(Reason.PARTITION_ACTIVE, cause, remedy)
