"""The two onboarding tests that touch a card, and the cleanup after an interrupted one."""

import logging
import uuid

from node_agent.agent.agent import Agent
from node_agent.control import vfio
from node_agent.control.mdevs import Mdevs
from node_agent.features.lifecycle.model import Result
from node_agent.features.lifecycle.policy.checks import Outcome
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.pci import is_passthrough_driver
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.usage import Topic
from node_agent.policy import usage
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.usage import Asker

LOG = logging.getLogger(__name__)


def try_mdev(agent: Agent, snapshot: Snapshot, gpu: Gpu) -> Outcome:
    """Create a test mdev on the card, and remove it again."""
    mdevs, mdev = Mdevs(agent.machine), _choose(snapshot, gpu)
    if mdev is None:
        return Result.SKIP, "It has no room for one more mdev of the type that it offers."
    if not mdevs.can_create(mdev):
        return Result.SKIP, "A replayed host cannot create an mdev."
    with agent.store.update() as state:
        state.lifecycle.test_mdevs[mdev.uuid] = mdev.parent
    try:
        try:
            created = mdevs.create(mdev)
        except Refused as error:
            if error.reason != Reason.DEVICE_BUSY:  # After DeviceBusy it may still appear.
                _remove(agent, mdev)
            raise
        _remove(agent, mdev)
    except AgentError as error:
        return Result.SKIP if error.reason == Reason.NOT_PERMITTED else Result.FAIL, str(error)
    if created:
        return Result.PASS, f"An mdev of {mdev.type} was created on {mdev.parent}, and destroyed."
    if agent.settings.discovery.sysroot:
        return Result.SKIP, "No kernel answers in this sysroot."
    return Result.FAIL, f"No mdev of {mdev.type} appeared on {mdev.parent}. See the kernel log."


def try_groups(agent: Agent, context: AuditContext, gpu: Gpu) -> Outcome | None:
    """Open the card's VFIO groups to see if they are viable. Return None if that shows nothing."""
    host = agent.machine
    bound = (f for f in context.given_out(gpu) if is_passthrough_driver(f.driver) or f.vendor_vfio)
    numbers = sorted({each.iommu_group for each in bound if each.iommu_group is not None})
    groups = [number for number in numbers if vfio.can_open(host, number)]
    try:
        blocked = [group for group in groups if not vfio.is_viable(host, group)]
    except AgentError as error:
        return None if error.reason == Reason.NOT_PERMITTED else (Result.FAIL, str(error))
    if blocked and all(each.spec.managed for each in context.matches.values()) and context.matches:
        return None  # libvirt rebinds the other members when a guest starts.
    if blocked:
        message = f"The kernel says that VFIO group {listed(blocked)} is not viable."
        return Result.FAIL, f"{message} Bind all its members to vfio-pci."
    return (Result.PASS, f"VFIO group {listed(groups)} opens, and is viable.") if groups else None


def clean_up(agent: Agent) -> list[str]:
    """Remove the test mdevs on record, under the operation lock. Return those that have gone."""
    removed = []
    for name, parent in agent.store.read().lifecycle.test_mdevs.items():
        try:
            _remove(agent, Mdev(name, None, parent))
        except AgentError as error:
            LOG.warning("The test mdev %s was not removed. %s", name, error)
        else:
            removed.append(name)
    return removed


def _choose(snapshot: Snapshot, gpu: Gpu) -> Mdev | None:
    """Pick an mdev of an offered type: another could displace that, and with it Nova's provider."""
    offered = [(o.function, o.mdev_type) for o in snapshot.offering.offers if o.gpu == gpu.address]
    options = (
        (parent.address, kind)
        for parent in gpu.mdev_parents
        for kind, available in parent.mdev_available.items()
        if available and (not offered or (parent.address, kind) in offered)
    )
    return next((Mdev(str(uuid.uuid4()), kind, parent) for parent, kind in options), None)


def _remove(agent: Agent, mdev: Mdev) -> None:
    mdevs = Mdevs(agent.machine)
    if mdevs.exists(mdev):
        # Nova may take any free mdev, so whoever has this very one keeps it.
        asker = Asker(
            does_without=frozenset({Topic.ALLOCATIONS}), ignores=lambda h: h.mdev != mdev.uuid
        )
        snapshot = agent.reread(holders=True)
        card = snapshot.card_of(mdev.parent)
        unit = usage.Unit((card.address,) if card else (), mdev.uuid, frozenset({mdev.parent}))
        obstacles = usage.why_not_reconfigure(snapshot.usage, unit, asker)
        if doubt := next(filter(usage.is_doubt, obstacles), None):
            raise doubt.error()
        if obstacles:
            LOG.warning("The test mdev %s stays, since %s", mdev.uuid, obstacles[0].cause)
        else:
            mdevs.stop(mdev)
    with agent.store.update() as state:
        state.lifecycle.test_mdevs.pop(mdev.uuid, None)
