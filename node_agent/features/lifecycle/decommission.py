"""Removes the host's vGPUs and the agent's traits and providers, if no GPU is in use."""

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import ChangeArguments, route
from node_agent.agent.tasks import Batch
from node_agent.control.mdevs import Mdevs
from node_agent.features.lifecycle import verdicts
from node_agent.features.lifecycle.model import RETIRING
from node_agent.features.lifecycle.policy.leftovers import leftovers
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import DECOMMISSIONED, ONBOARDED, Hypervisor
from node_agent.model.lifecycle import Decommission
from node_agent.model.outcome import Change, Verdict
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import providers, usage
from node_agent.state.locks import OPERATION

_HOST = "host"


@route("POST", "/v1/decommission", slot_seconds=0)
def decommission(agent: Agent, arguments: ChangeArguments) -> Changes:
    """Decommission the host.

    A refusal changes nothing. After a failure or a crash, the next call goes on from there.
    """
    with agent.store.exclusively(OPERATION):
        refusal = Changes.none(agent.dry_run)
        try:
            agent.scanner.scan()
            current = agent.publishing.read_hypervisor(missing_ok=True)
            refusal.fail(*_obstacles(agent))
            if refusal.errors:
                return refusal
            cards = dict.fromkeys(agent.snapshot().health.gpus, RETIRING)
            with agent.tasks.acquire_all(cards) as batch:
                batch.require_all()
                result = _retire(agent, current, batch)
        except AgentError as error:
            refusal.fail(error)
            return refusal
        if not agent.dry_run:
            _record_outcome(agent, result, has_object=current is not None)
    return result


def _retire(agent: Agent, current: Hypervisor | None, batch: Batch) -> Changes:
    with agent.store.update() as state:
        state.lifecycle.decommission = state.lifecycle.decommission or Decommission.STARTED
        state.lifecycle.verdicts.pop(ONBOARDED, None)
        state.lifecycle.onboarding = current.onboarding if current else None
    with agent.changes.collecting() as result:
        try:
            # Withdraw first, so that no allocation can land on a card that is being cleared.
            _withdraw(agent, result)
            if not result.errors:
                _clear_cards(agent, batch)
            if not (result.errors or agent.dry_run):
                _verify(agent, result)
        except AgentError as error:
            result.fail(error)
    if result.errors:
        for task in batch.tasks.values():
            task.fail(f"The decommission has failed. {result.errors[0].message}")
    return result


def verdict(result: Changes) -> Verdict:
    if result.errors:
        message = " ".join(each.message for each in result.errors)
        return Verdict(False, result.errors[0].reason, message)
    message = (
        "No vGPU, and no trait or provider of the agent's, is left in Placement or on the host."
    )
    return Verdict(True, "Decommissioned", " ".join((message, *result.warnings)))


def _read_back(agent: Agent, cards: bool = False) -> Snapshot:
    snapshot = agent.scanner.reread(allocations=True, cards=cards)
    if snapshot.placement and snapshot.placement.error:
        raise snapshot.placement.error
    return snapshot


def _obstacles(agent: Agent) -> list[AgentError]:
    """Return all that the core has against it, and the steps that could not be taken."""
    snapshot = _read_back(agent)
    around = agent.tasks.surroundings.read(snapshot, {})
    errors = [obstacle.error() for obstacle in usage.why_not_retire(snapshot, around)]
    checks = Changes.none(agent.dry_run)
    checks.attempt(lambda: _remove_spec_traits(agent, only_check=True))
    if not agent.dry_run:
        checks.attempt(lambda: Mdevs(agent.machine).check_permitted(*leftovers(snapshot)))
    return errors + [failure.error() for failure in checks.errors]


def _remove_spec_traits(agent: Agent, only_check: bool = False) -> list[str]:
    """Take the agent's traits out of spec.customTraits, and return what was skipped."""
    obstacle = agent.publishing.remove_spec_traits(only_check)
    if obstacle and obstacle.reason != Reason.SPEC_IMMUTABLE:
        raise Refused(obstacle.reason, obstacle.message, "Then decommission again.")
    return [f"Skipped: {obstacle.message}"] if obstacle else []


def _withdraw(agent: Agent, result: Changes) -> None:
    # The Hypervisor comes first: its operator would copy spec.customTraits to Placement again.
    result.warnings += _remove_spec_traits(agent)
    builds = agent.settings.placement.builds_tree
    agent.publishing.withdraw(result, builds, lift_fences=True, with_status=False)


def _clear_cards(agent: Agent, batch: Batch) -> None:
    # Withdrawing takes time, and a guest may have been defined meanwhile.
    snapshot = agent.scanner.reread(holders=True, cards=True)
    if in_the_way := usage.host_in_use(snapshot, with_placement=False):
        raise in_the_way[0].error()
    mdevs = Mdevs(agent.machine)
    left = leftovers(snapshot)
    functions = {*(mdev.parent for mdev in (*left.defined, *left.running)), *left.typed}
    for card in snapshot.gpus:
        if card.address in batch.tasks and not functions.isdisjoint(card.functions):
            batch.tasks[card.address].begin()
    # An mdev is undefined first, or a crash would leave it to start again at the next boot.
    for action, act, found in (
        ("undefine", mdevs.undefine, left.defined),
        ("stop", mdevs.stop, left.running),
    ):
        for mdev in found:
            if not agent.dry_run:
                act(mdev)
            agent.changes.report(Change(_HOST, f"{action} mdev", mdev.uuid, f"on {mdev.parent}"))
    for function in left.typed:
        if not agent.dry_run:
            mdevs.clear_vgpu_type(function)
        agent.changes.report(Change(_HOST, "clear the vGPU type of", str(function)))
    for reconciler in agent.reconcilers:
        reconciler.release()


def _verify(agent: Agent, result: Changes) -> None:
    current = agent.publishing.read_hypervisor(missing_ok=True)
    snapshot = _read_back(agent, cards=True)
    if current and not current.spec_is_frozen:
        own = agent.store.read().spec_traits.get(current.key, set())
        if left := sorted(own.intersection(current.custom_traits)):
            cause = f"spec.customTraits has {listed(left)} again"
            raise Refused("TraitRemains", cause, "Find what puts it back, and decommission again.")
        if theirs := sorted(snapshot.root_traits.intersection(current.custom_traits)):
            result.warnings.append(
                f"spec.customTraits keeps {listed(theirs)}, which others put there."
            )
    if snapshot.placement and (tree := snapshot.placement.tree) and tree.root:
        deletes = agent.settings.placement.builds_tree and not providers.is_novas(tree.root)
        if left := [each.name for each in tree.children if deletes and providers.is_own(each)]:
            cause = f"{listed(left)} is reserved by someone else, or has a child, and stays"
            remedy = "Release it with `node-agent unfence --force`, and decommission again."
            raise Refused("ProviderRemains", cause, remedy)
        if theirs := sorted(tree.root.traits & snapshot.root_traits):
            result.warnings.append(
                f"{tree.root.name} keeps {listed(theirs)}, which others put there."
            )
    defined, running, typed = leftovers(snapshot)
    if vgpus := [*(mdev.uuid for mdev in (*defined, *running)), *typed]:
        cause = f"These vGPUs are still there: {listed(vgpus)}"
        raise Refused("MdevRemains", cause, "Find what creates them, and decommission again.")


def _record_outcome(agent: Agent, result: Changes, has_object: bool) -> None:
    with agent.store.update() as state:
        state.lifecycle.verdicts[DECOMMISSIONED] = verdict(result)
        state.lifecycle.decommission = Decommission.STARTED if result.errors else Decommission.DONE
    if has_object:
        result.warnings += verdicts.publish(agent)
