"""How the GPUs are linked, which are free, and which of those go best together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from node_agent.agent.agent import Agent
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted, listed
from node_agent.model.topology import Topology
from node_agent.model.usage import Obstacle, Topic, Unit
from node_agent.model.virt import LibvirtStatus
from node_agent.policy import card_usage, usage
from node_agent.policy.health import manual
from node_agent.policy.topology import links, picker
from node_agent.policy.usage import Handout

FREE, BUSY, FENCED, UNFIT, UNKNOWN, PICKED = "free", "busy", "fenced", "unfit", "unknown", "picked"


@dataclass(slots=True)
class TopologyView:
    """The links, each GPU's state, and the outcome of a pick."""

    snapshot: Snapshot
    topology: Topology
    states: dict[PciAddress, str]
    warnings: list[str]
    picked: list[PciAddress] = field(default_factory=list)
    score: int | None = None
    refusal: AgentError | None = None


def topology(
    agent: Agent, count: int | None, busy: Sequence[str], included: Sequence[str], strict: bool
) -> TopologyView:
    """Pick `count` GPUs, if it is given. With `strict`, unusable NVLinks are an error."""
    snapshot = agent.scanner.reread(allocations=True)
    found = links.of(snapshot.host)
    if found.problem and strict:
        remedy = "Save `nvidia-smi topo -m` on this host while the driver has all its cards."
        raise BadInput("BadNvlinkFile", found.problem, remedy)
    taken = {_card(snapshot, text) for text in busy}
    required = {_card(snapshot, text) for text in included}
    if count is None and required:
        raise BadInput("BadChoice", "--include goes with --pick", "Say how many GPUs to pick.")
    if count is not None and count < max(1, len(required)):
        cause = f"--pick {count} is less than {max(1, len(required))}"
        raise BadInput("BadChoice", cause, "Pick at least one GPU, and all that are included.")
    obstacles = {gpu.address: _obstacle(snapshot, gpu) for gpu in snapshot.host.gpus}
    states = {card: _state(snapshot, card, obstacles[card], card in taken) for card in found.gpus}
    doubt = next((found for found in obstacles.values() if found and found.is_doubt), None)
    view = TopologyView(
        snapshot, found, states, [*snapshot.warnings, *filter(None, [found.problem])]
    )
    if count is not None:
        view.refusal = doubt.error() if doubt else _pick(view, count, required)
    elif doubt and doubt.cause not in view.warnings:
        view.warnings.append(doubt.cause)
    return view


def _obstacle(snapshot: Snapshot, gpu: Gpu) -> Obstacle | None:
    found = snapshot.usage
    if snapshot.host.libvirt.status is LibvirtStatus.NOT_INSTALLED:
        # Without libvirt's bindings, --busy is how the caller tells of the guests.
        unknown = dict(found.unknown)
        unknown.pop(Topic.GUESTS, None)
        found = replace(found, unknown=unknown)
    on_vfio = found.cards[gpu.address].on_vfio
    unit = card_usage.group_of(found, gpu) if on_vfio else Unit((gpu.address,))
    return usage.why_not_give_out(found, unit, Handout.PICK)


def _state(snapshot: Snapshot, card: PciAddress, obstacle: Obstacle | None, is_busy: bool) -> str:
    if obstacle and obstacle.reason == Reason.NOT_SCHEDULABLE:
        return FENCED if card in _fenced(snapshot) else UNFIT
    if is_busy or (obstacle and not obstacle.is_doubt):
        return BUSY
    return UNKNOWN if obstacle else FREE


def _fenced(snapshot: Snapshot) -> set[PciAddress]:
    leaving = snapshot.lifecycle.decommission
    return {address for address, gpu in snapshot.health.gpus.items() if gpu.fence_holds or leaving}


def _card(snapshot: Snapshot, text: str) -> PciAddress:
    address = manual.parse_address(text)
    if card := snapshot.card_of(address):
        return card.address
    raise manual.no_such_gpu(address, snapshot.health.gpus)


def _pick(view: TopologyView, count: int, included: set[PciAddress]) -> AgentError | None:
    """Put the best set into the view, or return why there is none."""
    gpus = view.topology.gpus
    free = [index for index, address in enumerate(gpus) if view.states[address] == FREE]
    if unfree := sorted(card for card in included if view.states.get(card) != FREE):
        return Refused("GpuNotFree", f"{listed(unfree)} is not free", "Include other GPUs.")
    if len(free) < count:
        cause = f"Too few GPUs: {count} wanted, and {len(free)} of {counted(len(gpus), 'GPU')} free"
        return Refused("TooFewGpus", cause, "Pick fewer, or use another host.")
    scores = [[link.score for link in row] for row in view.topology.links]
    chosen = picker.pick(scores, free, count, {gpus.index(card) for card in included})
    view.picked = [gpus[index] for index in chosen.gpus]
    view.score = chosen.score
    view.states |= dict.fromkeys(view.picked, PICKED)
    if not chosen.proven:
        view.warnings.append(f"A mesh of over {picker.LARGEST_MESH} GPUs may have a better set.")
    return None
