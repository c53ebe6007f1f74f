"""What keeps a host from being decommissioned, and what is to be cleared from its cards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, TreeLedger
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import HolderKind, Topic
from node_agent.policy import providers, usage
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.inventories import released
from node_agent.policy.traits import DISABLED
from node_agent.policy.usage import Asker

HOST_ALONE = Asker(
    does_without=frozenset({Topic.ALLOCATIONS}),
    ignores=lambda holding: holding.holder.kind is HolderKind.ALLOCATION,
)
"""An asker that ignores allocations, and so needs no answer from Placement."""


class Leftovers(NamedTuple):
    """The GPUs' mdev definitions, running mdevs, and functions that have a vendor VFIO type."""

    defined: list[Mdev]
    running: list[Mdev]
    typed: list[PciAddress]


def in_use(snapshot: Snapshot, asker: Asker = usage.ANYONE) -> list[AgentError]:
    """Return all that keeps any of the host's GPUs from being reconfigured."""
    return [each.error() for each in usage.why_not_reconfigure(snapshot.usage, None, asker)]


def nova_could_schedule(root: Provider, builds: bool) -> bool:
    return (providers.is_novas(root) or not builds) and DISABLED not in root.traits


def in_placement(
    snapshot: Snapshot, builds: bool, ledgers: Mapping[str, TreeLedger], root_was_known: bool
) -> Iterator[AgentError]:
    """Yield the obstacles to decommissioning in Placement, apart from allocations."""
    tree = snapshot.placement.tree if snapshot.placement else None
    has_nova = not (builds or snapshot.host.nova.absent)
    if tree is None:
        if has_nova:
            cause = "Placement is switched off, so it is unknown whether Nova could schedule here"
            yield Refused("NovaUnknown", cause, "Set [placement] enabled = true.")
        if ledgers:
            cause = "The agent has published to Placement, which is switched off now"
            yield Refused("PlacementOff", cause, "Set [placement] enabled = true.")
    elif tree.root is None:
        if has_nova and not root_was_known:
            yield Refused(
                "NovaUnknown",
                f"Nova is set up here, and no root provider was ever found for {tree.name}",
                "Name it in [placement] root_provider. If there is none, set owner = agent.",
            )
    elif nova_could_schedule(tree.root, builds):
        yield Refused(
            "NovaCouldSchedule",
            f"Nova could still schedule here: {one_line(tree.root.name)} lacks {DISABLED}",
            "Disable it with `openstack compute service set --disable HOST nova-compute`.",
        )
    elif builds and not providers.is_novas(tree.root):
        yield from _reserved_by_others(tree.children, ledgers.get(tree.root.uuid))


def leftovers(snapshot: Snapshot) -> Leftovers:
    host, card_at = snapshot.host, AuditContext(snapshot, builds=False).card_at
    functions = [function for gpu in host.gpus for function in gpu.functions]
    return Leftovers(
        [m for m in host.defined_mdevs if card_at(m.parent) or m.parent in snapshot.vacated],
        [mdev for each in functions for mdev in each.mdevs],
        [each.address for each in functions if each.vendor_vfio and each.vendor_vfio.current],
    )


def _reserved_by_others(
    children: Iterable[Provider], ledger: TreeLedger | None
) -> Iterator[AgentError]:
    """Yield a refusal for each own provider whose deletion would drop another's reservation."""
    for child in filter(providers.is_own, children):
        inventories = released(child, ledger) if ledger else child.inventories
        if any(each.reserved for each in inventories.values()):
            cause = f"Someone else has a reservation on {one_line(child.name)}"
            yield Refused(
                "ProviderReserved", cause, "Release it with `node-agent unfence --force`."
            )
