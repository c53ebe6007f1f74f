"""Is this host clean to leave? If nothing stands in the way, makes it so."""

import functools
from collections.abc import Iterator

from oslo_config import cfg

from node_agent.agent import cloud, survey, sync
from node_agent.agent.builder import SnapshotBuilder, subject
from node_agent.control.mdevs import Mdevs
from node_agent.features.lifecycle import smoke_tests
from node_agent.features.lifecycle.policy import access
from node_agent.model import hypervisor as names
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Mdev
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.lifecycle import Decommission, TreeFacts
from node_agent.model.outcome import Change, Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import providers
from node_agent.state.locks import OPERATION
from node_agent.state.store import Store

_HOST = "host"


def decommission(conf: cfg.ConfigOpts, dry_run: bool) -> sync.Result:
    """A refusal changes nothing. After a failure or a crash, the next call goes on from there."""
    store, result = survey.open_store(conf, dry_run), sync.Result()
    with store.exclusively(OPERATION):
        try:
            snapshot = survey.look_only(conf)[0]
            current = cloud.read_hypervisor(conf, missing_ok=True)
            tree = cloud.read_tree(conf, snapshot, store, current)
            result.errors += _obstacles(conf, store, snapshot, current, tree, dry_run)
        except AgentError as error:
            result.errors.append(error)
        if result.errors:
            return result
        with store.update() as state:
            state.lifecycle.decommission = state.lifecycle.decommission or Decommission.STARTED
            state.lifecycle.verdicts.pop(names.ONBOARDED, None)
            state.lifecycle.onboarding = current.onboarding if current else None
        # The cloud comes first, so that no allocation can land on a card that is being cleared.
        steps = (_leave_cloud, _clear_cards, _verify)
        for step in steps[:2] if dry_run else steps:
            if not result.attempt(functools.partial(step, conf, store, result, dry_run)):
                break
        if not dry_run:
            _conclude(conf, store, result, has_object=current is not None)
    return result


def verdict(result: sync.Result) -> Verdict:
    if result.errors:
        return Verdict(False, result.errors[0].reason, " ".join(map(str, result.errors)))
    message = (
        "No vGPU, and no trait or provider of the agent's, is left in Placement or on the host."
    )
    return Verdict(True, "Decommissioned", " ".join((message, *result.warnings)))


def _obstacles(
    conf: cfg.ConfigOpts,
    store: Store,
    snapshot: Snapshot,
    current: Hypervisor | None,
    tree: TreeFacts | None,
    dry_run: bool,
) -> Iterator[AgentError]:
    builds, state = conf.placement.owner == "agent", store.read()
    yield from access.obstacles_to_leaving(snapshot, tree, builds)
    if tree is None and state.trees:
        cause = "The agent has published to Placement, which is switched off now"
        yield Refused("PlacementOff", cause, "Set [placement] enabled = true.")
    was_known = state.trees or state.lifecycle.decommission or (current and current.provider_uuid)
    if tree and not (tree.root or builds or snapshot.host.nova.absent or was_known):
        yield Refused(
            "NovaUnknown",
            f"Nova is set up here, and no root provider was ever found for {tree.name}",
            "Name it in [placement] root_provider. If there is none, set owner = agent.",
        )
    if tree and tree.root and builds:
        yield from access.reserved_by_others(tree, state.trees.get(tree.root.uuid))
    if current:  # A rehearsal shows whether the spec can be changed.
        rehearsal = survey.open_store(conf, dry_run=True)
        with sync.closing(
            sync.make_publishers(conf, rehearsal, lambda _: None, True)
        ) as publishers:
            _leave_spec(publishers)
    if not dry_run:
        Mdevs(smoke_tests.machine(conf)).check_permitted(*_leftovers(conf, snapshot))


def _leave_spec(publishers: sync.Publishers) -> list[str]:
    """Returns what was skipped."""
    obstacle = publishers.hypervisor.remove_traits() if publishers.hypervisor else None
    if obstacle and obstacle.reason != "SpecImmutable":
        raise Refused(obstacle.reason, obstacle.message, "Then decommission again.")
    return [f"Skipped: {obstacle.message}"] if obstacle else []


def _leave_cloud(conf: cfg.ConfigOpts, store: Store, result: sync.Result, dry_run: bool) -> None:
    builds = conf.placement.owner == "agent"
    publishers = sync.make_publishers(conf, store, result.changes.append, dry_run, builds)
    with sync.closing(publishers):
        # The Hypervisor first: its operator would copy spec.customTraits to Placement again.
        result.warnings += _leave_spec(publishers)
        for publisher in filter(None, (publishers.placement, *publishers.others)):
            publisher.withdraw()


def _clear_cards(conf: cfg.ConfigOpts, _: Store, result: sync.Result, dry_run: bool) -> None:
    snapshot = survey.look_only(conf)[0]
    # The servers have taken their time, and a guest may have been defined meanwhile.
    if obstacle := next(access.obstacles_to_leaving(snapshot, None, builds=True), None):
        raise obstacle
    mdevs = Mdevs(smoke_tests.machine(conf))
    defined, running, typed = _leftovers(conf, snapshot)
    # Undefined first, or a crash would leave it to start again at the next boot.
    for action, act, found in (
        ("undefine", mdevs.undefine, defined),
        ("stop", mdevs.stop, running),
    ):
        for mdev in found:
            if not dry_run:
                act(mdev)
            result.changes.append(Change(_HOST, f"{action} mdev", mdev.uuid, f"on {mdev.parent}"))
    for function in typed:
        if not dry_run:
            mdevs.clear_vgpu_type(function)
        result.changes.append(Change(_HOST, "clear the vGPU type of", str(function)))
    if conf.fabric.enabled:
        from node_agent.features.fabric import direct

        result.changes += direct.orders(conf, dry_run).release_all(dry_run).changes


def _leftovers(
    conf: cfg.ConfigOpts, snapshot: Snapshot
) -> tuple[list[Mdev], list[Mdev], list[PciAddress]]:
    """Definitions, running mdevs, and functions with a vendor VFIO type. Only those of GPUs."""
    host, card_at = snapshot.host, subject(conf, snapshot).card_at
    defined = [
        mdev
        for mdev in host.defined_mdevs
        if card_at(mdev.parent) or mdev.parent in snapshot.vacated
    ]
    functions = [function for gpu in host.gpus for function in gpu.functions]
    typed = [each.address for each in functions if each.vendor_vfio and each.vendor_vfio.current]
    return defined, [mdev for each in functions for mdev in each.mdevs], typed


def _verify(conf: cfg.ConfigOpts, store: Store, result: sync.Result, _: bool) -> None:
    snapshot = survey.look_only(conf)[0]
    _verify_cloud(conf, store, result, snapshot)
    defined, running, typed = _leftovers(conf, snapshot)
    if left := [*(mdev.uuid for mdev in (*defined, *running)), *typed]:
        cause = f"These vGPUs are still there: {listed(left)}"
        raise Refused("MdevRemains", cause, "Find what creates them, and decommission again.")


def _verify_cloud(
    conf: cfg.ConfigOpts, store: Store, result: sync.Result, snapshot: Snapshot
) -> None:
    current = cloud.read_hypervisor(conf, missing_ok=True)
    tree = cloud.read_tree(conf, snapshot, store, current)
    if current:
        _verify_spec(current, store, result, snapshot)
    if tree is None or tree.root is None:
        return
    deletes = conf.placement.owner == "agent" and not providers.is_novas(tree.root)
    if left := [each.name for each in tree.children if deletes and providers.is_own(each)]:
        cause = f"{listed(left)} is reserved by someone else, or has a child, and stays"
        remedy = "Release it with `node-agent unfence --force`, and decommission again."
        raise Refused("ProviderRemains", cause, remedy)
    if theirs := sorted(tree.root.traits & snapshot.root_traits):
        result.warnings.append(f"{tree.root.name} keeps {listed(theirs)}, which others put there.")


def _verify_spec(
    current: Hypervisor, store: Store, result: sync.Result, snapshot: Snapshot
) -> None:
    own = store.read().spec_traits.get(current.key, set())
    if current.spec_is_frozen:
        return
    if left := sorted(own.intersection(current.custom_traits)):
        cause = f"spec.customTraits has {listed(left)} again"
        raise Refused("TraitRemains", cause, "Find what puts it back, and decommission again.")
    if theirs := sorted(snapshot.root_traits.intersection(current.custom_traits)):
        result.warnings.append(f"spec.customTraits keeps {listed(theirs)}, which others put there.")


def _conclude(conf: cfg.ConfigOpts, store: Store, result: sync.Result, has_object: bool) -> None:
    with store.update() as state:
        state.lifecycle.verdicts[names.DECOMMISSIONED] = verdict(result)
        state.lifecycle.decommission = Decommission.STARTED if result.errors else Decommission.DONE
    if has_object:
        snapshot = SnapshotBuilder(conf, store).decide(survey.reader(conf))
        result.warnings += map(str, sync.publish_status(conf, store, snapshot).errors)
