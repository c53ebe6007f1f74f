"""Whether anyone else could be using the GPUs, or could start to."""

from collections.abc import Collection, Iterator

from node_agent.features.kubelet.policy import pods
from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.host import Host
from node_agent.model.lifecycle import TreeFacts
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, TreeLedger
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, one_line
from node_agent.model.virt import LibvirtReading, LibvirtStatus
from node_agent.policy import providers
from node_agent.policy.holdings import held_cards
from node_agent.policy.tree import reopened

DISABLED = "COMPUTE_STATUS_DISABLED"


def unknown_guests(libvirt: LibvirtReading) -> AgentError | None:
    if libvirt.is_current or libvirt.absent:
        return None
    cause = libvirt.problem or "libvirt is not read under a sysroot, so the guests are unknown"
    if libvirt.status is LibvirtStatus.UNREACHABLE:
        return Unreachable("GuestsUnknown", cause, "Then try again.")
    return Refused("GuestsUnknown", cause, "Set [libvirt] uri." if not libvirt.problem else "")


def unknown_pods(host: Host) -> AgentError | None:
    if host.pods and host.pods.problem:
        return Unreachable("PodsUnknown", host.pods.problem, "")
    if not pods.are_placed(host):
        cause = "A pod has an NVSwitch partition whose GPUs are unknown"
        return Refused("PodsUnknown", cause, "Run `node-agent fabric list`.")
    return None


def held_by_pods(snapshot: Snapshot, gpus: Collection[PciAddress]) -> Iterator[AgentError]:
    if unknown := unknown_pods(snapshot.host):
        yield unknown
    elif held := [f"{pod} ({gpu})" for gpu, pod in pods.holders(snapshot).items() if gpu in gpus]:
        yield Refused("PodsHoldGpus", f"Pods hold GPUs: {listed(held, 8)}", "Delete them first.")


def nova_could_schedule(root: Provider, builds: bool) -> bool:
    return (providers.is_novas(root) or not builds) and DISABLED not in root.traits


def card_of(snapshot: Snapshot, root: Provider, child: Provider) -> PciAddress | None:
    """The GPU that a provider stands for, even one that is gone and forgotten."""
    device = providers.device_of(root.name, child.name)
    if device is None:
        return None
    if card := snapshot.card_of(device.function):
        return card.address
    gone = device.function not in snapshot.host.hardware.addresses
    return device.function if gone or providers.is_own(child) else None


def allocated(snapshot: Snapshot, tree: TreeFacts) -> dict[PciAddress, set[str]]:
    """Each GPU's consumers. A guest that is being built or is migrating in has only these."""
    consumers: dict[PciAddress, set[str]] = {}
    for child in tree.children:
        found = tree.allocations.get(child.uuid)
        if found and tree.root and (card := card_of(snapshot, tree.root, child)):
            consumers.setdefault(card, set()).update(found)
    return consumers


def reserved_by_others(tree: TreeFacts, ledger: TreeLedger | None) -> Iterator[AgentError]:
    """Deleting one of the agent's own providers would drop that reservation."""
    for child in tree.children if tree.root and not providers.is_novas(tree.root) else ():
        stock = reopened(
            child.inventories, ledger.reserved_before.get(child.uuid, {}) if ledger else {}
        )
        if providers.is_own(child) and any(each.reserved for each in stock.values()):
            cause = f"Someone else has a reservation on {one_line(child.name)}"
            yield Refused(
                "ProviderReserved", cause, "End it, as `node-agent unfence --force` does."
            )


def obstacles_to_leaving(
    snapshot: Snapshot, tree: TreeFacts | None, builds: bool
) -> Iterator[AgentError]:
    """`tree` is None where Placement is switched off."""
    host = snapshot.host
    if unknown := unknown_guests(host.libvirt):
        yield unknown
    elif holders := [
        g for g, held in held_cards(snapshot).items() if any(h.gpu or not h.function for h in held)
    ]:
        names = listed((f"{g}{'' if g.running else ', shut off'}" for g in holders), 8)
        yield Refused("GuestsHoldGpus", f"Guests hold GPUs: {names}", "Move or delete them.")
    yield from held_by_pods(snapshot, snapshot.health.gpus.keys())
    unsure = {*host.hardware.unidentified, *(g.address for g in host.gpus if not g.complete)}
    if unsure:
        cause = f"{listed(sorted(unsure))} cannot be read whole, so what is on it is unknown"
        yield Refused("DeviceUnreadable", cause, "See `node-agent doctor`.")
    if tree is None:
        if not (builds or host.nova.absent):
            cause = "Placement is switched off, so it is unknown whether Nova could schedule here"
            yield Refused("NovaUnknown", cause, "Set [placement] enabled = true.")
        return
    for card, consumers in sorted(allocated(snapshot, tree).items()):
        cause = f"{card} is allocated to {listed(one_line(each) for each in sorted(consumers))}"
        remedy = "Wait for the build or migration, or run `nova-manage placement audit`."
        yield Refused("GpusAllocated", cause, remedy)
    if tree.root and nova_could_schedule(tree.root, builds):
        yield Refused(
            "NovaCouldSchedule",
            f"Nova could still schedule here: {one_line(tree.root.name)} lacks {DISABLED}",
            "Disable it with `openstack compute service set --disable HOST nova-compute`.",
        )
