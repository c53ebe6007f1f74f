"""Is this host fit to join? It publishes first, and then checks each GPU and what has arrived."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from oslo_config import cfg

from node_agent.agent import cloud, survey, sync
from node_agent.agent.builder import SnapshotBuilder, offering_subject
from node_agent.conf import health
from node_agent.features.lifecycle import settings, smoke_tests
from node_agent.features.lifecycle.policy import access, published
from node_agent.features.lifecycle.policy.checks import Expected, Inspection, Outcome
from node_agent.model import hypervisor as names
from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.gpu import Gpu, Health
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.lifecycle import Check, Result, TreeFacts
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.policy.describe import Json
from node_agent.policy.holdings import held_cards
from node_agent.state.locks import OPERATION
from node_agent.state.store import Store

T = TypeVar("T")


@dataclass(slots=True)
class Onboarding:
    checks: list[Check]
    dry_run: bool
    warnings: list[str] = field(default_factory=list)
    unreachable: bool = False
    """Whether a check has failed for want of a server's answer."""

    @property
    def passed(self) -> bool:
        return all(check.result is not Result.FAIL for check in self.checks)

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

    def document(self) -> Json:
        checks = [
            {
                "name": check.name,
                "device": str(check.device) if check.device else None,
                "result": check.result.value,
                "message": check.message,
            }
            for check in self.checks
        ]
        return {
            "passed": self.passed,
            "checks": checks,
            "dryRun": self.dry_run,
            "warnings": self.warnings,
        }


class _Answer(Generic[T]):
    """A server's, or why there is none."""

    def __init__(self, read: Callable[[], T | None], failure: AgentError | None = None) -> None:
        self.value: T | None = None
        self.error = failure
        try:
            self.value = None if failure else read()
        except AgentError as error:
            self.error = error

    def judge(self, check: Callable[[T | None], Outcome]) -> Outcome:
        return (Result.FAIL, str(self.error)) if self.error else check(self.value)


def onboard(conf: cfg.ConfigOpts, dry_run: bool) -> Onboarding:
    read, store = survey.reader(conf), survey.open_store(conf, dry_run)
    with store.exclusively(OPERATION):
        _come_back(conf, store)
        if not dry_run:
            smoke_tests.clear_up(conf, store)
        if dry_run:
            passed = sync.Result(snapshot=SnapshotBuilder(conf, store, only_look=True).decide(read))
        else:
            passed = sync.make_pass(conf, read, store, dry_run)
        assert passed.snapshot
        snapshot = passed.snapshot
        # A server that has just kept the pass waiting is not waited for again.
        down = {e.reason: e for e in passed.errors if isinstance(e, Unreachable)}
        current = _Answer(lambda: cloud.read_hypervisor(conf), down.get("KubernetesUnreachable"))
        tree = _Answer(
            lambda: cloud.read_tree(conf, snapshot, store, current.value),
            down.get("PlacementUnreachable"),
        )
        checks = list(_Checker(conf, store, snapshot, current, tree, dry_run).checks())
        outages = (isinstance(each.error, Unreachable) for each in (current, tree))
        warnings = [*passed.warnings, *map(str, passed.errors)]
        result = Onboarding(checks, dry_run, warnings, any(outages) and bool(snapshot.host.gpus))
        with store.update() as state:
            state.lifecycle.verdicts[names.ONBOARDED] = result.verdict()
            if result.passed and current.value:
                state.lifecycle.onboarding = current.value.onboarding
        if current.value and not dry_run:
            result.warnings += map(str, sync.publish_status(conf, store, snapshot).errors)
    return result


def _come_back(conf: cfg.ConfigOpts, store: Store) -> None:
    if store.read().lifecycle.decommission is None:
        return
    current = cloud.read_hypervisor(conf, missing_ok=True)
    if current and current.terminating:
        cause = "The host is decommissioned, and its spec.maintenance is termination"
        raise Refused("Terminating", cause, "Onboard it once it has a new Hypervisor object.")
    with store.update() as state:
        state.lifecycle.decommission = None
        state.lifecycle.verdicts.pop(names.DECOMMISSIONED, None)


@dataclass(frozen=True)
class _Checker:
    conf: cfg.ConfigOpts
    store: Store
    snapshot: Snapshot
    current: _Answer[Hypervisor]
    tree: _Answer[TreeFacts]
    dry_run: bool

    def checks(self) -> Iterator[Check]:
        conf, options = self.conf, self.conf.lifecycle
        expected = Expected(
            options.expected_gpu_count, tuple(options.expected_models), settings.numa_nodes(conf)
        )
        inspection = Inspection(offering_subject(conf, self.snapshot), health.rules(conf), expected)
        yield from inspection.of_host()
        for gpu in self.snapshot.host.gpus:
            yield from inspection.of_gpu(gpu)
            for name, outcome in self._further(gpu, inspection):
                yield Check(name, gpu.address, *outcome)

    def _further(self, gpu: Gpu, inspection: Inspection) -> Iterator[tuple[str, Outcome]]:
        conf, snapshot = self.conf, self.snapshot
        yield "crd", self.current.judge(lambda current: published.in_hypervisor(gpu, current))
        yield "traits", self.tree.judge(lambda tree: published.in_placement(snapshot, gpu, tree))
        objection = self._objection(gpu)
        if not gpu.mdev_types:
            yield "mdev_test", (Result.SKIP, "It has no mdev types.")
        elif objection:
            yield "mdev_test", (Result.SKIP, f"No mdev was created: {objection}.")
        else:
            yield "mdev_test", smoke_tests.try_mdev(conf, self.store, snapshot, gpu)
        result, message = inspection.vfio_by_members(gpu)
        if result is Result.PASS and objection:
            message += f" It was not opened: {objection}."
        elif result is Result.PASS:
            opened = smoke_tests.try_groups(conf, offering_subject(conf, snapshot), gpu)
            result, message = opened or (result, message)
        yield "vfio_group", (result, message)

    def _objection(self, gpu: Gpu) -> str | None:
        """Nova may grab any free mdev, and a guest cannot start while its group is open here."""
        snapshot, tree = self.snapshot, self.tree.value
        neighbours = (each.address for each in (gpu.iommu_group.others if gpu.iommu_group else ()))
        shared = {gpu.address, *neighbours}
        if self.dry_run:
            return "this is a dry run"
        if access.unknown_guests(snapshot.host.libvirt):
            return "the guests are unknown"
        if shared & snapshot.served.keys() or any(access.held_by_pods(snapshot, shared)):
            return "the kubelet could give the card to a pod"
        holdings = (each for held in held_cards(snapshot).values() for each in held)
        if any(each.gpu in shared or each.function is None for each in holdings):
            return "a guest holds the card"
        if tree and shared & access.allocated(snapshot, tree).keys():
            return "the card has an allocation"
        if snapshot.health.gpus[gpu.address].health is Health.UNHEALTHY:
            return "the card is Unhealthy"
        return None if self._nova_keeps_away() else "Nova could schedule a guest here"

    def _nova_keeps_away(self) -> bool:
        builds, tree = self.conf.placement.owner == "agent", self.tree.value
        if self.current.value and self.current.value.onboarding:
            return True
        if tree and tree.root:
            return not access.nova_could_schedule(tree.root, builds)
        return builds and not self.tree.error
