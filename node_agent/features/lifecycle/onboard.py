"""Checks that this host is fit to join. It publishes, and then checks each GPU and the result."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.recovery import Recovery
from node_agent.agent.routes import ChangeArguments, route
from node_agent.documents import Document
from node_agent.features.lifecycle import onboarding_fence, smoke_tests, verdicts
from node_agent.features.lifecycle.policy import published
from node_agent.features.lifecycle.policy.checks import Expected, Outcome, PassiveChecks
from node_agent.features.lifecycle.settings import LifecycleOptions
from node_agent.model.check import Check, Result
from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.gpu import Gpu
from node_agent.model.hypervisor import DECOMMISSIONED, ONBOARDED, Hypervisor
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.policy.doctor.context import offering_context
from node_agent.state.locks import OPERATION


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


def run_checks(agent: Agent, all_again: bool, earlier: Sequence[Check] = ()) -> Onboarding:
    """Run the checks. While the operator onboards the host, `all_again` fences every card anew.

    A card that has passed among the `earlier` checks is not taken for its smoke tests again.
    """
    with agent.store.exclusively(OPERATION):
        _end_decommission(agent)
        if agent.dry_run:
            snapshot = agent.scanner.scan()
            synced = Changes.none(dry_run=True)
        else:
            snapshot, synced = _sync_and_fence(agent, all_again)
        checker = _Checker(agent, snapshot, {each.reason: each.error() for each in synced.errors})
        checks = list(checker.checks(synced, earlier))
        if not agent.dry_run:
            onboarding_fence.settle(agent, checks, synced)
        result = Onboarding(
            all(check.result is not Result.FAIL for check in checks),
            checks,
            agent.dry_run,
            list(dict.fromkeys((*synced.warnings, *(each.message for each in synced.errors)))),
            checker.met_an_outage and bool(snapshot.host.gpus),
        )
        with agent.store.update() as state:
            state.lifecycle.verdicts[ONBOARDED] = result.verdict()
            if result.passed and checker.hypervisor:
                state.lifecycle.onboarding = checker.hypervisor.onboarding
        if checker.hypervisor and not agent.dry_run:
            result.warnings += verdicts.publish(agent)
    return result


def _sync_and_fence(agent: Agent, all_again: bool) -> tuple[Snapshot, Changes]:
    """Publish the host, recover what a crash has left, and fence it for the operator's sake."""
    reconciled = agent.reconcile()
    recovered = Changes.none(dry_run=False)
    agent.part(Recovery).sync(recovered)
    facts = agent.observed.hypervisor.value
    if facts and facts.onboarding:
        fenced_before = onboarding_fence.fenced(agent)
        onboarding_fence.follow(agent, facts.onboarding, all_again)
        if onboarding_fence.fenced(agent) != fenced_before:
            reconciled = agent.reconcile()
    reconciled.changes.warnings += (failure.message for failure in recovered.errors)
    return agent.snapshot(), reconciled.changes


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
        state.lifecycle.verdicts.pop(DECOMMISSIONED, None)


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
        latest = agent.scanner.reread(allocations=not self._tree_error)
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

    def checks(self, result: Changes, earlier: Sequence[Check]) -> Iterator[Check]:
        """`result` gets the failures of the passes that fence and release the tested cards."""
        settings = self._agent.settings
        options = settings.of(LifecycleOptions)
        expected = Expected(
            options.expected_gpu_count, options.expected_models, dict(options.expected_numa_nodes)
        )
        passive = PassiveChecks(self._context, settings.health.rules, expected)
        yield from passive.of_host()
        tested = smoke_tests.run(self._agent, self._context, passive, result, earlier)
        for gpu in self._snapshot.host.gpus:
            yield from passive.of_gpu(gpu)
            for name, outcome in (*self._published(gpu), *tested[gpu.address].items()):
                yield Check(name, gpu.address, *outcome)

    def _published(self, gpu: Gpu) -> Iterator[tuple[str, Outcome]]:
        for name, error, outcome in (
            ("crd", self._hypervisor_error, published.in_hypervisor(gpu, self.hypervisor)),
            ("traits", self._tree_error, published.in_placement(self._snapshot, gpu, self._tree)),
        ):
            yield name, (Result.FAIL, str(error)) if error else outcome
