"""The agent's publishers, each with its worker, and the values that they share."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

from node_agent.agent.changes import Changes, Failure
from node_agent.clients.pace import Pace
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import NO_HYPERVISOR, Reason
from node_agent.model.snapshot import Snapshot
from node_agent.publish.publisher import ObservedState, Publisher
from node_agent.publish.worker import Worker
from node_agent.state.store import Store

if TYPE_CHECKING:
    from node_agent.publish.hypervisor.publisher import HypervisorPublisher
    from node_agent.publish.placement.publisher import PlacementPublisher

T = TypeVar("T")

_STOP_GRACE_SECONDS = 2.0
_FENCE_SECONDS = 0.5
"""The longest time for which the other publishers let a fence go first."""
_HEAD_START_SECONDS = 0.01
"""How long the loop leaves the processor to Placement's publisher when a card has come."""
_WITHDRAWN = Verdict(
    False, "Withdrawn", "Withdrawn. Nothing is published until `node-agent sync` or a restart."
)


class Publishing:
    """Makes the passes. Each publishes the snapshot that is the latest when it begins."""

    def __init__(
        self,
        hypervisor: "HypervisorPublisher | None",
        placement: "PlacementPublisher | None",
        others: Sequence[Publisher],
        store: Store,
        snapshot: Callable[[], Snapshot],
        interval: Callable[[], float],
        changes_made: Callable[[], int],
        placement_pace: Pace,
        start_spread: float,
    ) -> None:
        self._placement_pace = placement_pace
        self._start_spread = start_spread
        self._hypervisor = hypervisor
        self._placement = placement
        self._others = others
        self._store = store
        self._snapshot = snapshot
        self._root_facts: object = None
        self._workers: dict[Publisher, Worker] = {
            publisher: Worker(publisher, self._background_pass, interval, changes_made)
            for publisher in (hypervisor, *others)
            if publisher
        }
        if placement:
            self._workers[placement] = Worker(
                placement, self._background_pass, interval, changes_made, placement.recheck_in
            )

    def read_hypervisor(self, missing_ok: bool = False) -> Hypervisor | None:
        """Read the object anew. It is None if Kubernetes is switched off."""
        if self._hypervisor is None:
            return None
        try:
            return self._call(self._hypervisor, self._hypervisor.read)
        except Refused as error:
            if missing_ok and error.reason in NO_HYPERVISOR:
                return None
            raise

    def publish(self, result: Changes, release: Collection[PciAddress] = ()) -> Failure | None:
        """Publish to all but the Hypervisor, and return Placement's failure if there is one.

        Every reservation on the GPUs in `release` ends.
        """
        failure = None
        if placement := self._placement:
            publish = functools.partial(placement.publish, release=release)
            if not self._pass(result, placement, publish, may_share=not release):
                failure = result.errors[-1]
        for other in self._others:
            self._pass(result, other, other.publish)
        return failure

    def publish_status(self, result: Changes, read_first: bool = False) -> None:
        """Publish to the Hypervisor, which also shows how the other publishers have fared."""
        if self._hypervisor and not self._store.read().withdrawn:
            self._pass(result, self._hypervisor, self._hypervisor.publish, refresh=read_first)

    def remove_spec_traits(self, only_check: bool = False) -> Verdict | None:
        """Take the agent's traits out of the spec. Return what keeps them there, if anything."""
        if (publisher := self._hypervisor) is None:
            return None
        return self._call(publisher, lambda: publisher.remove_traits(only_check))

    def remove_stale_providers(self, root_uuid: str, uuids: Collection[str], delete: bool) -> None:
        """Take away what Nova leaves behind. Delete them only just before Nova is restarted."""
        if placement := self._placement:
            self._call(placement, lambda: placement.remove_stale(root_uuid, uuids, delete))

    def withdraw(
        self, result: Changes, delete_providers: bool, lift_fences: bool, with_status: bool = True
    ) -> None:
        # The Hypervisor comes first: its operator would copy spec.customTraits to Placement again.
        steps: list[tuple[Publisher, Callable[[], list[str]]]] = []
        if self._hypervisor and with_status:
            steps.append((self._hypervisor, self._hypervisor.withdraw))
        if placement := self._placement:
            steps.append((placement, lambda: placement.withdraw(delete_providers, lift_fences)))
        for publisher, step in (*steps, *((other, other.withdraw) for other in self._others)):
            try:
                result.warnings += self._call(publisher, step)
            except AgentError as error:
                result.fail(error)

    def start(
        self, observed: ObservedState, count_pass: Callable[[str, bool, float], None]
    ) -> None:
        """Publish in the background from now on. Call it once there is a snapshot."""
        if hypervisor := self._hypervisor:
            for shared in (
                observed.trait_names,
                observed.tree_findings,
                observed.placement,
            ):
                shared.subscribe(self.status_has_changed)
            if self._placement:
                observed.hypervisor.subscribe(lambda: self._on_hypervisor(observed))
            hypervisor.follow(self._workers[hypervisor].check)
        self._placement_pace.spread_start(self._start_spread)
        for worker in self._workers.values():
            worker.start(count_pass)

    def nudge(self) -> None:
        for worker in self._workers.values():
            worker.nudge()

    def hold_for_fence(self) -> None:
        """Keep all but Placement from publishing, until `release` or for a moment at most."""
        self._hold_others(_FENCE_SECONDS)

    def prepare_for_fence(self, snapshot: Snapshot, cards: Collection[PciAddress]) -> None:
        """Have these cards' providers read while the scan is still saving their fences."""
        if self._placement:
            read = functools.partial(self._placement.read_ahead, snapshot, cards)
            self._workers[self._placement].prepare(read)

    def wait_for_fence(self) -> None:
        """Wait, for a moment at most, until Placement has been told of the latest snapshot."""
        if self._placement:
            self._workers[self._placement].wait_for_pass(_FENCE_SECONDS)

    def wait_for_new_card(self) -> None:
        """Let Placement's publisher begin, since it needs three writes and the others one."""
        if self._placement:
            self._workers[self._placement].wait_for_pass(_HEAD_START_SECONDS)

    def release(self) -> None:
        self._hold_others(0)

    def check(self) -> None:
        for worker in self._workers.values():
            worker.check()

    def check_placement(self) -> None:
        if self._placement:
            self._workers[self._placement].check()

    def status_has_changed(self) -> None:
        if self._hypervisor:
            self._workers[self._hypervisor].nudge()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop(_STOP_GRACE_SECONDS)

    def _hold_others(self, seconds: float) -> None:
        for publisher, worker in self._workers.items():
            if publisher is not self._placement:
                worker.hold(seconds)

    def _on_hypervisor(self, observed: ObservedState) -> None:
        """Have Placement follow the two fields that concern it. No other may delay a fence."""
        facts = observed.hypervisor.value
        root_facts = facts and (facts.provider_uuid, facts.terminating)
        if self._placement and root_facts != self._root_facts:
            self._root_facts = root_facts
            self._workers[self._placement].nudge()

    def _call(self, publisher: Publisher, step: Callable[[], T]) -> T:
        return self._workers[publisher].call(step)

    def _pass(
        self,
        result: Changes,
        publisher: Publisher,
        publish: Callable[[Snapshot], Verdict],
        refresh: bool = True,
        may_share: bool = True,
    ) -> bool:
        def step() -> Verdict:
            if refresh:
                publisher.refresh()
            return publish(self._snapshot())

        def make() -> None:
            worker = self._workers[publisher]
            verdict = worker.call_shared(step) if may_share else worker.call(step)
            if verdict.reason != Reason.SYNCED:
                result.warnings.append(verdict.message)

        return result.attempt(make)

    def _background_pass(self, publisher: Publisher) -> Verdict:
        if self._store.read().withdrawn:
            publisher.withdraw()
            return _WITHDRAWN
        placement = self._placement
        if placement is None or publisher is not placement:
            return publisher.publish(self._snapshot())

        def must_hurry() -> bool:
            state = self._store.read()
            # Until Placement has heard of a fenced or a used card, a guest can land on it.
            is_any_dirty = any(use.is_dirty for use in state.history.uses.values())
            return bool(state.history.fenced) or is_any_dirty or self._workers[publisher].is_awaited

        with self._placement_pace.giving_way(unless=must_hurry):
            if not self._store.read().trees:
                self._placement_pace.wait_for_room(placement.probe)
            return publisher.publish(self._snapshot())
