"""Removes the host's vGPUs and the agent's traits and providers, if no GPU is in use."""

import functools

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import ChangeArguments, route
from node_agent.control.mdevs import Mdevs
from node_agent.features.lifecycle import conditions
from node_agent.features.lifecycle.policy import leaving
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.lifecycle import Decommission
from node_agent.model.outcome import Change, Verdict
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import providers
from node_agent.state.locks import OPERATION

_HOST = "host"


@route("POST", "/v1/decommission", slot_seconds=0)
def decommission(agent: Agent, arguments: ChangeArguments) -> Changes:
    """Decommission the host.

    A refusal changes nothing. After a failure or a crash, the next call goes on from there.
    """
    result = Changes.none(agent.dry_run)
    with agent.store.exclusively(OPERATION):
        try:
            agent.scan()
            current = agent.publishing.read_hypervisor(missing_ok=True)
            result.fail(*_obstacles(agent, current))
        except AgentError as error:
            result.fail(error)
        if result.errors:
            return result
        with agent.store.update() as state:
            state.lifecycle.decommission = state.lifecycle.decommission or Decommission.STARTED
            state.lifecycle.verdicts.pop(conditions.ONBOARDED, None)
            state.lifecycle.onboarding = current.onboarding if current else None
        # Withdraw first, so that no allocation can land on a card that is being cleared.
        steps = (_withdraw, _clear_cards, _verify)
        with agent.collecting() as result:
            for step in steps[:2] if agent.dry_run else steps:
                if not result.errors:
                    result.attempt(functools.partial(step, agent, result))
        if not agent.dry_run:
            _record_outcome(agent, result, has_object=current is not None)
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
    snapshot = agent.reread(allocations=True, cards=cards)
    if snapshot.placement and snapshot.placement.error:
        raise snapshot.placement.error
    return snapshot


def _obstacles(agent: Agent, current: Hypervisor | None) -> list[AgentError]:
    snapshot, state = _read_back(agent), agent.store.read()
    was_known = state.trees or state.lifecycle.decommission or (current and current.provider_uuid)
    builds = agent.settings.placement.builds_tree
    found = [
        *leaving.in_use(snapshot),
        *leaving.in_placement(snapshot, builds, state.trees, bool(was_known)),
    ]
    checks = Changes.none(agent.dry_run)
    checks.attempt(lambda: _remove_spec_traits(agent, only_check=True))
    if not agent.dry_run:
        checks.attempt(lambda: Mdevs(agent.machine).check_permitted(*leaving.leftovers(snapshot)))
    return found + [failure.error() for failure in checks.errors]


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


def _clear_cards(agent: Agent, result: Changes) -> None:
    # Withdrawing takes time, and a guest may have been defined meanwhile.
    snapshot = agent.reread(holders=True, cards=True)
    if obstacles := leaving.in_use(snapshot, leaving.HOST_ALONE):
        raise obstacles[0]
    mdevs, left = Mdevs(agent.machine), leaving.leftovers(snapshot)
    # An mdev is undefined first, or a crash would leave it to start again at the next boot.
    for action, act, found in (
        ("undefine", mdevs.undefine, left.defined),
        ("stop", mdevs.stop, left.running),
    ):
        for mdev in found:
            if not agent.dry_run:
                act(mdev)
            agent.report(Change(_HOST, f"{action} mdev", mdev.uuid, f"on {mdev.parent}"))
    for function in left.typed:
        if not agent.dry_run:
            mdevs.clear_vgpu_type(function)
        agent.report(Change(_HOST, "clear the vGPU type of", str(function)))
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
    defined, running, typed = leaving.leftovers(snapshot)
    if vgpus := [*(mdev.uuid for mdev in (*defined, *running)), *typed]:
        cause = f"These vGPUs are still there: {listed(vgpus)}"
        raise Refused("MdevRemains", cause, "Find what creates them, and decommission again.")


def _record_outcome(agent: Agent, result: Changes, has_object: bool) -> None:
    with agent.store.update() as state:
        state.lifecycle.verdicts[conditions.DECOMMISSIONED] = verdict(result)
        state.lifecycle.decommission = Decommission.STARTED if result.errors else Decommission.DONE
    if has_object:
        result.warnings += agent.publish_lifecycle()
