"""The two onboarding tests that touch a card, and the cleanup after an interrupted one."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.task import Task
from node_agent.control import vfio
from node_agent.control.mdevs import Mdevs
from node_agent.features.lifecycle.model import TESTING
from node_agent.features.lifecycle.policy.checks import Outcome, PassiveChecks
from node_agent.model.check import Check, Result
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Impact, Reach
from node_agent.model.text import listed
from node_agent.model.usage import Obstacle, Topic
from node_agent.policy.doctor.context import AuditContext

LOG = logging.getLogger(__name__)

_NAMES = ("mdev_test", "vfio_group")
_TIDYING = replace(TESTING, impact=Impact.TIDY, reach=Reach.FREE_PARTS)
_IN_SHORT: dict[str, str] = {
    Reason.GUESTS_HOLD_GPUS: "a guest holds the card",
    Reason.GPUS_ALLOCATED: "the card has an allocation",
    Topic.GUESTS.value: "the guests are unknown",
}


@dataclass(frozen=True, slots=True)
class _Tests:
    """What there is to try on one card, and each test's outcome if it is not run."""

    gpu: Gpu
    mdev: Mdev | None
    without_mdev: Outcome
    groups: list[int]
    by_members: Outcome

    def not_run(self, why: str) -> dict[str, Outcome]:
        mdev_test = self.without_mdev
        if self.gpu.mdev_types:
            mdev_test = Result.SKIP, f"No mdev was created: {why}."
        result, message = self.by_members
        if result is Result.PASS:
            message += f" It was not opened: {why}."
        return {"mdev_test": mdev_test, "vfio_group": (result, message)}


def run(
    agent: Agent,
    context: AuditContext,
    passive: PassiveChecks,
    result: Changes,
    earlier: Sequence[Check],
) -> dict[PciAddress, dict[str, Outcome]]:
    """Return each card's outcomes by test. Only a card with something to try is acquired."""
    cards = {gpu.address: _tests_for(agent, context, passive, gpu) for gpu in context.gpus}
    refused = agent.tasks.obstacles(agent.snapshot(), dict.fromkeys(cards, TESTING))
    outcomes = {}
    for address, tests in cards.items():
        if passed := _passed_before(earlier, address):
            outcomes[address] = passed
        elif address in refused:
            outcomes[address] = tests.not_run(_in_short(refused[address]))
        elif agent.dry_run:
            outcomes[address] = tests.not_run("this is a dry run")
        elif not (tests.mdev or tests.groups):
            outcomes[address] = {"mdev_test": tests.without_mdev, "vfio_group": tests.by_members}
    wanted = dict.fromkeys(sorted(cards.keys() - outcomes.keys()), TESTING)
    with agent.tasks.acquire_all(wanted, result) as batch:
        for address, in_the_way in batch.refused.items():
            outcomes[address] = cards[address].not_run(_in_short(in_the_way))
        for address, task in batch.tasks.items():
            tests = cards[address]
            mdev_test = _try_mdev(agent, task, tests.mdev) if tests.mdev else tests.without_mdev
            vfio_group = _try_groups(agent, context, tests.groups) or tests.by_members
            outcomes[address] = {"mdev_test": mdev_test, "vfio_group": vfio_group}
    return outcomes


def _passed_before(earlier: Sequence[Check], card: PciAddress) -> dict[str, Outcome]:
    """Return the outcomes of the card's tests, if neither it nor the host has failed a check."""
    if any(check.result is Result.FAIL and check.device in (card, None) for check in earlier):
        return {}
    tests = (check for check in earlier if check.device == card and check.name in _NAMES)
    return {check.name: (check.result, check.message) for check in tests}


def clean_up(agent: Agent, card: PciAddress) -> None:
    """Remove the test mdevs that an interrupted test has left on the card."""
    with agent.acquire(card, _TIDYING) as task:
        task.begin()
        try:
            _remove_test_mdevs(agent, task)
        except AgentError as error:
            task.fail(f"Its test mdev has not been removed. {error}", to_be_recovered=True)
            raise
        task.report("What its interrupted test had left was removed.")


def _in_short(in_the_way: list[Obstacle]) -> str:
    first = in_the_way[0]
    return _IN_SHORT.get(first.reason) or first.cause.rstrip(".")


def _tests_for(agent: Agent, context: AuditContext, passive: PassiveChecks, gpu: Gpu) -> _Tests:
    mdev = _choose_mdev(context.snapshot, gpu)
    why_no_mdev = "It has no room for one more mdev of the type that it offers."
    if not gpu.mdev_types:
        why_no_mdev = "It has no mdev types."
    elif mdev and not Mdevs(agent.machine).can_create(mdev):
        why_no_mdev = "A replayed host cannot create an mdev."
        mdev = None
    by_members = passive.vfio_by_members(gpu)
    groups = _openable_groups(agent, context, gpu) if by_members[0] is Result.PASS else []
    return _Tests(gpu, mdev, (Result.SKIP, why_no_mdev), groups, by_members)


def _choose_mdev(snapshot: Snapshot, gpu: Gpu) -> Mdev | None:
    """Pick an mdev of an offered type: another could displace that, and with it Nova's provider."""
    offered = [(o.function, o.mdev_type) for o in snapshot.offering.offers if o.gpu == gpu.address]
    options = (
        (parent.address, kind)
        for parent in gpu.mdev_parents
        for kind, available in parent.mdev_available.items()
        if available and (not offered or (parent.address, kind) in offered)
    )
    return next((Mdev(str(uuid.uuid4()), kind, parent) for parent, kind in options), None)


def _openable_groups(agent: Agent, context: AuditContext, gpu: Gpu) -> list[int]:
    bound = (f for f in context.given_out(gpu) if is_passthrough_driver(f.driver) or f.vendor_vfio)
    numbers = {function.iommu_group for function in bound if function.iommu_group is not None}
    return [number for number in sorted(numbers) if vfio.can_open(agent.machine, number)]


def _try_mdev(agent: Agent, task: Task, mdev: Mdev) -> Outcome:
    """Create a test mdev on the card, and remove it again."""
    task.begin()
    with agent.store.update() as state:
        state.lifecycle.test_mdevs[mdev.uuid] = mdev.parent
    try:
        was_created = _create_and_remove(agent, task, mdev)
    except AgentError as error:
        if mdev.uuid in agent.store.read().lifecycle.test_mdevs:
            task.fail(f"Its test mdev has not been removed. {error}", to_be_recovered=True)
        outcome = Result.SKIP if error.reason == Reason.NOT_PERMITTED else Result.FAIL, str(error)
    else:
        outcome = _judge_mdev(agent, mdev, was_created)
    task.report(f"The onboarding test has the result {outcome[0]}. {outcome[1]}")
    return outcome


def _create_and_remove(agent: Agent, task: Task, mdev: Mdev) -> bool:
    try:
        was_created = Mdevs(agent.machine).create(mdev)
    except Refused as error:
        if error.reason != Reason.DEVICE_BUSY:  # After DeviceBusy it may still appear.
            _remove_test_mdevs(agent, task)
        raise
    _remove_test_mdevs(agent, task)
    return was_created


def _judge_mdev(agent: Agent, mdev: Mdev, was_created: bool) -> Outcome:
    if was_created:
        return Result.PASS, f"An mdev of {mdev.type} was created on {mdev.parent}, and destroyed."
    if agent.settings.discovery.sysroot:
        return Result.SKIP, "No kernel answers in this sysroot."
    return Result.FAIL, f"No mdev of {mdev.type} appeared on {mdev.parent}. See the kernel log."


def _try_groups(agent: Agent, context: AuditContext, groups: list[int]) -> Outcome | None:
    """Open the card's VFIO groups to see if they are viable. Return None if that shows nothing."""
    try:
        blocked = [group for group in groups if not vfio.is_viable(agent.machine, group)]
    except AgentError as error:
        return None if error.reason == Reason.NOT_PERMITTED else (Result.FAIL, str(error))
    if blocked and context.matches and all(each.spec.managed for each in context.matches.values()):
        return None  # libvirt rebinds the other members when a guest starts.
    if blocked:
        message = f"The kernel says that VFIO group {listed(blocked)} is not viable."
        return Result.FAIL, f"{message} Bind all its members to vfio-pci."
    return (Result.PASS, f"VFIO group {listed(groups)} opens, and is viable.") if groups else None


def _remove_test_mdevs(agent: Agent, task: Task) -> None:
    """Remove the card's test mdevs. Nova may take any free mdev, so whoever has one keeps it."""
    mdevs = Mdevs(agent.machine)
    for name, parent in agent.store.read().lifecycle.test_mdevs.items():
        card = task.snapshot.card_of(parent)
        if card and card.address != task.card:
            continue
        mdev = Mdev(name, None, parent)
        if mdevs.exists(mdev):
            snapshot = agent.scanner.reread(holders=True)
            agent.tasks.require_again(task, _TIDYING)
            if taker := next((h.holder for h in snapshot.usage.holdings if h.mdev == name), None):
                LOG.warning("The test mdev %s stays, since %s has it", name, taker.name)
            else:
                mdevs.stop(mdev)
        with agent.store.update() as state:
            state.lifecycle.test_mdevs.pop(name, None)
