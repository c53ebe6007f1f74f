"""Checks that this host is fit to join. It publishes, and then checks each GPU and the result."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import ChangeArguments, route
from node_agent.documents import Document
from node_agent.features.lifecycle import conditions, onboarding_fence, smoke_tests
from node_agent.features.lifecycle.model import Check, Result
from node_agent.features.lifecycle.policy import leaving, published
from node_agent.features.lifecycle.policy.checks import Expected, Outcome, PassiveChecks
from node_agent.features.lifecycle.settings import LifecycleOptions
from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.gpu import Gpu
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.model.usage import HolderKind, Topic
from node_agent.policy import usage
from node_agent.policy.doctor.context import offering_context
from node_agent.state.locks import OPERATION

_WHY_NOT_TOUCH = {
    usage.HELD[HolderKind.GUEST]: "a guest holds the card",
    usage.HELD[HolderKind.ALLOCATION]: "the card has an allocation",
    Topic.GUESTS.value: "the guests are unknown",
}


class Onboarding(Document):
    """The results of the onboarding checks. The host passes if none has failed."""

    passed: bool
    checks: list[Check]
    dry_run: bool
    warnings: list[str]
    unreachable: bool
    """Whether a check has failed because a server did not answer."""

    @property
    def tally(self) -> str:
        counts = Counter(check.result for check in self.checks)
        passed = counted(counts[Result.PASS], "check")
        return f"{passed} passed, {counts[Result.FAIL]} failed, {counts[Result.SKIP]} skipped."

    def verdict(self) -> Verdict:
        failed = [check for check in self.checks if check.result is Result.FAIL]
        lines = [self.tally]
        lines += (f"{each.name} of {each.device or 'the host'}: {each.message}" for each in failed)
        return Verdict(self.passed, "Passed" if self.passed else "ChecksFailed", " ".join(lines))


@route("POST", "/v1/onboard", slot_seconds=0)
def onboard(agent: Agent, arguments: ChangeArguments) -> Onboarding:
    """Run the onboarding checks."""
    return run_checks(agent, all_again=True)


def run_checks(agent: Agent, all_again: bool) -> Onboarding:
    """While the operator onboards the host, `all_again` tests the cards that have passed too."""
    with agent.store.exclusively(OPERATION):
        _end_decommission(agent)
        if agent.dry_run:
            snapshot, synced = agent.scan(), Changes.none(dry_run=True)
        else:
            smoke_tests.clean_up(agent)
            snapshot, synced = agent.reconcile()
            if (facts := agent.observed.hypervisor.value) and facts.onboarding:
                before = onboarding_fence.fenced(snapshot)
                onboarding_fence.follow(agent, facts.onboarding, all_again)
                if onboarding_fence.fenced(agent.snapshot()) != before:
                    snapshot, synced = agent.reconcile()
        checker = _Checker(agent, snapshot, {each.reason: each.error() for each in synced.errors})
        checks = list(checker.checks())
        result = Onboarding(
            all(check.result is not Result.FAIL for check in checks),
            checks,
            agent.dry_run,
            [*synced.warnings, *(each.message for each in synced.errors)],
            checker.met_an_outage and bool(snapshot.host.gpus),
        )
        if not agent.dry_run:
            result.warnings += onboarding_fence.settle(agent, checks)
        with agent.store.update() as state:
            state.lifecycle.verdicts[conditions.ONBOARDED] = result.verdict()
            if result.passed and checker.hypervisor:
                state.lifecycle.onboarding = checker.hypervisor.onboarding
        if checker.hypervisor and not agent.dry_run:
            result.warnings += agent.publish_lifecycle()
    return result


def _end_decommission(agent: Agent) -> None:
    """End a decommission, unless the host is being terminated."""
    if agent.store.read().lifecycle.decommission is None:
        return
    current = agent.publishing.read_hypervisor(missing_ok=True)
    if current and current.terminating:
        cause = "The host is decommissioned, and its spec.maintenance is termination"
        raise Refused("Terminating", cause, "Onboard it once it has a new Hypervisor object.")
    with agent.store.update() as state:
        state.lifecycle.decommission = None
        state.lifecycle.verdicts.pop(conditions.DECOMMISSIONED, None)


class _Checker:
    """Reads the Hypervisor and Placement back, and runs the checks."""

    def __init__(self, agent: Agent, snapshot: Snapshot, failed: Mapping[str, AgentError]) -> None:
        """`failed` has the sync's errors by reason. A server that was down is not asked again."""
        self._agent = agent
        self.hypervisor: Hypervisor | None = None
        self._hypervisor_error = failed.get("KubernetesUnreachable")
        try:
            self.hypervisor = None if self._hypervisor_error else agent.publishing.read_hypervisor()
        except AgentError as error:
            self._hypervisor_error = error
        self._tree_error = failed.get("PlacementUnreachable")
        latest = agent.reread(allocations=not self._tree_error)
        self._tree = latest.placement.tree if latest.placement else None
        if latest.placement and not self._tree_error:
            self._tree_error = latest.placement.error
        self._snapshot = replace(snapshot, usage=latest.usage, placement=latest.placement)
        self._context = offering_context(
            self._snapshot, agent.settings.placement.builds_tree, agent.settings.nova.other_aliases
        )

    @property
    def met_an_outage(self) -> bool:
        return any(isinstance(e, Unreachable) for e in (self._hypervisor_error, self._tree_error))

    def checks(self) -> Iterator[Check]:
        settings = self._agent.settings
        options = settings.of(LifecycleOptions)
        expected = Expected(
            options.expected_gpu_count, options.expected_models, dict(options.expected_numa_nodes)
        )
        passive = PassiveChecks(self._context, settings.health.rules, expected)
        yield from passive.of_host()
        for gpu in self._snapshot.host.gpus:
            yield from passive.of_gpu(gpu)
            for name, outcome in (*self._published(gpu), *self._smoke_tests(gpu, passive)):
                yield Check(name, gpu.address, *outcome)

    def _published(self, gpu: Gpu) -> Iterator[tuple[str, Outcome]]:
        for name, error, outcome in (
            ("crd", self._hypervisor_error, published.in_hypervisor(gpu, self.hypervisor)),
            ("traits", self._tree_error, published.in_placement(self._snapshot, gpu, self._tree)),
        ):
            yield name, (Result.FAIL, str(error)) if error else outcome

    def _smoke_tests(self, gpu: Gpu, passive: PassiveChecks) -> Iterator[tuple[str, Outcome]]:
        why_not = self._why_not_touch(gpu)
        if not gpu.mdev_types:
            yield "mdev_test", (Result.SKIP, "It has no mdev types.")
        elif why_not:
            yield "mdev_test", (Result.SKIP, f"No mdev was created: {why_not}.")
        else:
            yield "mdev_test", smoke_tests.try_mdev(self._agent, self._snapshot, gpu)
        result, message = passive.vfio_by_members(gpu)
        if result is Result.PASS and why_not:
            message += f" It was not opened: {why_not}."
        elif result is Result.PASS:
            opened = smoke_tests.try_groups(self._agent, self._context, gpu)
            result, message = opened or (result, message)
        yield "vfio_group", (result, message)

    def _why_not_touch(self, gpu: Gpu) -> str | None:
        """Say why the card must not be touched: it is in use, or could come into use meanwhile.

        Nova may take any free mdev, and a guest cannot start while its group is open here.
        """
        found = self._snapshot.usage
        unit = usage.group_of(found, gpu)
        if self._agent.dry_run:
            return "this is a dry run"
        for obstacle in usage.why_not_reconfigure(found, unit):
            return _WHY_NOT_TOUCH.get(obstacle.reason) or obstacle.cause.rstrip(".")
        if any(found.cards[card].plugin for card in unit.cards):
            return "the kubelet could give the card to a pod"
        if found.cards[gpu.address].unhealthy:
            return "the card is Unhealthy"
        is_fenced = onboarding_fence.SOURCE in found.cards[gpu.address].fences
        if is_fenced and not usage.why_not_out_of_reach(self._snapshot, gpu.address):
            return None
        return None if self._nova_cannot_schedule() else "Nova could schedule a guest here"

    def _nova_cannot_schedule(self) -> bool:
        builds = self._agent.settings.placement.builds_tree
        if self._tree_error:
            return False
        if self.hypervisor and self.hypervisor.onboarding and not builds:
            return False  # The operator may enable the host at any moment.
        if self._tree and self._tree.root:
            return not leaving.nova_could_schedule(self._tree.root, builds)
        return builds
