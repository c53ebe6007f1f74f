"""How the GPUs are linked, which are free, and which of those go best together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.features.kubelet.policy import pods
from node_agent.features.lifecycle.policy import access
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted, listed
from node_agent.model.topology import Topology
from node_agent.model.virt import LibvirtStatus
from node_agent.policy.health import manual
from node_agent.policy.holdings import held_cards
from node_agent.policy.topology import links, picker

FREE, BUSY, FENCED, PICKED = "free", "busy", "fenced", "picked"


@dataclass(slots=True)
class View:
    snapshot: Snapshot
    topology: Topology
    states: dict[PciAddress, str]
    warnings: list[str]
    picked: list[PciAddress] = field(default_factory=list)
    score: int | None = None
    refusal: AgentError | None = None


def topology(
    conf: cfg.ConfigOpts,
    count: int | None,
    busy: Sequence[str],
    included: Sequence[str],
    strict: bool,
) -> View:
    """With `strict`, NVLinks that cannot be used are an error and not a warning."""
    snapshot = survey.look_only(conf)[0]
    found = links.of(snapshot.host)
    if found.problem and strict:
        remedy = "Save `nvidia-smi topo -m` on this host while the driver has all its cards."
        raise BadInput("BadNvlinkFile", found.problem, remedy)
    taken = {each.gpu for held in held_cards(snapshot).values() for each in held}
    taken |= pods.holders(snapshot).keys()
    taken |= {_card(snapshot, text) for text in busy}
    states = {}
    for address in found.gpus:
        verdict = snapshot.health.gpus[address]
        unfit = verdict.is_fenced or verdict.health is Health.UNHEALTHY
        states[address] = FENCED if unfit else BUSY if address in taken else FREE
    view = View(snapshot, found, states, [*snapshot.host.warnings, *filter(None, [found.problem])])
    if count is not None:
        try:
            _pick(view, count, {_card(snapshot, text) for text in included})
        except BadInput:
            raise
        except AgentError as error:
            view.refusal = error
    elif included:
        raise BadInput("BadChoice", "--include goes with --pick", "Say how many GPUs to pick.")
    return view


def _card(snapshot: Snapshot, text: str) -> PciAddress:
    address = manual.parse_address(text)
    card = snapshot.card_of(address)
    if card is None:
        raise manual.no_such_gpu(address, snapshot.health.gpus)
    return card.address


def _pick(view: View, count: int, included: set[PciAddress]) -> None:
    libvirt, gpus = view.snapshot.host.libvirt, view.topology.gpus
    if not max(1, len(included)) <= count:
        cause = f"--pick {count} is less than {max(1, len(included))}"
        raise BadInput("BadChoice", cause, "Pick at least one GPU, and all that are included.")
    if libvirt.status is LibvirtStatus.UNREACHABLE and (unknown := access.unknown_guests(libvirt)):
        raise unknown
    free = [index for index, address in enumerate(gpus) if view.states[address] == FREE]
    if unfree := sorted(each for each in included if view.states.get(each) != FREE):
        raise Refused("GpuNotFree", f"{listed(unfree)} is not free", "Include other GPUs.")
    if len(free) < count:
        cause = f"Too few GPUs: {count} wanted, and {len(free)} of {counted(len(gpus), 'GPU')} free"
        raise Refused("TooFewGpus", cause, "Pick fewer, or use another host.")
    scores = [[link.score for link in row] for row in view.topology.links]
    chosen = picker.pick(scores, free, count, {gpus.index(each) for each in included})
    view.picked, view.score = [gpus[index] for index in chosen.gpus], chosen.score
    view.states |= dict.fromkeys(view.picked, PICKED)
    if not chosen.proven:
        view.warnings.append(f"A mesh of over {picker.LARGEST_MESH} GPUs may have a better set.")
