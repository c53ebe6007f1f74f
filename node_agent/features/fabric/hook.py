"""The steps of libvirt's hook. libvirt waits for the hook, so they must never call libvirt."""

from node_agent.features.fabric.manager import Manager
from node_agent.features.fabric.model import GUEST, Board, PartitionHolder
from node_agent.features.fabric.policy import facts as fabric_facts
from node_agent.features.fabric.policy import modules, offer
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Session
from node_agent.host.libvirt import documents
from node_agent.model.errors import BadInput, Refused
from node_agent.model.host import Host
from node_agent.model.outcome import Report
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed
from node_agent.model.virt import Guest


def parse(xml: str) -> Guest:
    try:
        return documents.parse_guest([xml], running=True)
    except ValueError as error:
        cause = f"The input is not a guest's XML: {error}"
        raise BadInput("BadGuest", cause, "libvirt runs this; see `generate hook`.") from None


def facts_if_on_board(host: Host, board: Board | None, guest: Guest) -> Facts | None:
    """Return the host's facts, or None if the guest has no whole GPU of the board."""
    facts = fabric_facts.of_hardware(host)
    return facts if guest.pci_devices & modules.possibly_on(board, facts.gpus) else None


def prepare(manager: Manager, facts: Facts, guest: Guest, report: Report) -> None:
    """Activate the guest's partition. Health is ignored: a guest may always restart on its GPUs."""
    with manager.session(facts, report) as session:
        session.connect()
        board = session.board
        if unmapped := guest.pci_devices & modules.unmapped(board, facts.gpus):
            cause = f"The module id of {listed(sorted(unmapped))} is unknown"
            raise BadInput(modules.UNKNOWN, cause, modules.REMEDY)
        if not board.modules_of(guest.pci_devices):
            return
        number = board.partition_of(guest.pci_devices)
        if number is None:
            raise offer.not_a_partition(board, guest.pci_devices)
        claim = session.claims.get(number)
        if claim and claim.holder and claim.holder.id != guest.id:
            cause = f"Partition {number} is in use by {claim.holder}"
            remedy = "If that has stopped, run `node-agent fabric recover`."
            raise Refused("PartitionInUse", cause, remedy)
        session.activate(number, PartitionHolder(GUEST, guest.id, guest.name))


def release(manager: Manager, facts: Facts, guest: Guest, report: Report) -> None:
    """Release the guest's partition, if it holds one.

    libvirt also calls this for a guest that failed to start because another has its GPUs.
    """
    with manager.session(facts, report) as session:
        if not session.ledger.listed:
            session.connect()
        number = _held_by(session, guest.id, guest.pci_devices)
        if number is None:
            return
        if session.claims[number].own is False:
            session.clear_holder(number)
            return
        session.mark_closing(number)
        session.connect()
        if number in session.claims:
            session.deactivate(number)


def _held_by(session: Session, guest: str, gpus: frozenset[PciAddress]) -> int | None:
    for number, claim in session.claims.items():
        exact = claim.modules == session.board.modules_of(gpus)
        its_own = claim.holder.id == guest if claim.holder else exact
        if its_own and not session.board.modules_of(session.facts.opened) & claim.modules:
            return number
    return None


STEPS = {"prepare": prepare, "stopped": release, "release": release}
"""The step for each of libvirt's operations. It resets the GPUs between `stopped` and `release`."""
