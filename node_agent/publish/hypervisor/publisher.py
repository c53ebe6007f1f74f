"""Publishes the snapshot to this host's Hypervisor object."""

import re
import threading
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

from node_agent.clients import hypervisors
from node_agent.clients.failures import retry_when_stale
from node_agent.clients.hypervisors import HypervisorClient
from node_agent.clients.informer import Informer
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError, Refused, Stale, Unreachable
from node_agent.model.hypervisor import DEPLOYED_GROUP, Hypervisor
from node_agent.model.outcome import Change, Report, Verdict, describe_difference
from node_agent.model.plain_json import Json
from node_agent.model.reasons import NO_HYPERVISOR
from node_agent.model.snapshot import Snapshot
from node_agent.policy import status, status_size
from node_agent.policy.health import annotation
from node_agent.publish.hypervisor import custom_traits
from node_agent.publish.hypervisor.contents import Contents
from node_agent.publish.hypervisor.events import EventRecorder
from node_agent.publish.publisher import (
    HypervisorFacts,
    ObservedState,
)
from node_agent.state.store import Store

_GPU_FIELDS = ("gpuDevices", "gpu")
_TOO_LARGE = re.compile(r"too large|larger than max|Too long|with 413", re.IGNORECASE)
"""The words of etcd, of its gRPC client and of the API server. The first two come as a 500."""


class HypervisorPublisher:
    """The Publisher of the Hypervisor's status, its spec.customTraits and its Events."""

    name = "hypervisor"

    def __init__(
        self,
        settings: Settings,
        store: Store,
        observed: ObservedState,
        report: Report,
        dry_run: bool,
        contents: Contents,
    ) -> None:
        self._api = KubernetesApi(settings.kubernetes)
        self._client = HypervisorClient(self._api, settings.host, settings.kubernetes.api_group)
        self._with_placement = settings.placement.enabled
        self._contents = contents
        self._own_conditions = contents.own_conditions
        self._store = store
        self._observed = observed
        self._report = report
        self._dry_run = dry_run
        self._name = settings.host
        self._events = EventRecorder(self._client, store, report, dry_run)
        self._known: Hypervisor | None = None
        self._watched_annotation: str | None = None
        self._announcing = threading.Lock()
        self._schema: dict[str, Any] | None = None
        self._schema_suffices = False
        self._last_apply: tuple[Mapping[str, Any], dict[str, Any]] | None = None

    def refresh(self) -> None:
        earlier, self._known = self._known, None
        announced = self._observed.announced_fences
        before_the_read = announced.value
        try:
            current = self._client.get()
            self._observed.hypervisor.set(HypervisorFacts.of(current))
            with self._announcing:
                if announced.value is before_the_read:
                    announced.set({})
        finally:
            self._observed.hypervisor.tried.set()
        if not (self._schema_suffices and earlier and earlier.group == current.group):
            self._schema = self._client.status_schema(current.group)
        self._known = current

    def publish(self, snapshot: Snapshot) -> Verdict:
        verdict = retry_when_stale(lambda: self._publish(snapshot), self.refresh)
        self._events.record_changes(self._current, snapshot)
        return verdict

    def follow(self, on_change: Callable[[], None]) -> None:
        """Watch the Hypervisor, and call `on_change` when it differs from the last read."""
        known = self._observed.hypervisor

        def reduce(document: dict[str, Any]) -> HypervisorFacts:
            group = document["apiVersion"].partition("/")[0]
            return HypervisorFacts.of(hypervisors.parse(group, document))

        def compare() -> None:
            watched = (informer.objects or {}).get(self._name)
            has_announced = self._announce(watched.fence_annotation if watched else None)
            if has_announced or watched != known.value:
                on_change()

        informer = Informer(
            self._api,
            lambda: f"/apis/{known.wait().group}/v1/hypervisors",
            (f"metadata.name={self._name}",),
            reduce,
            compare,
        )
        informer.start("hypervisor-watch")

    def withdraw(self) -> list[str]:
        if obstacle := self._if_exists(self._withdraw):
            raise Refused(obstacle.reason, obstacle.message, "Then withdraw again.")
        return []

    def read(self) -> Hypervisor:
        self.refresh()
        return self._current

    def remove_traits(self, only_check: bool = False) -> Verdict | None:
        """Remove the agent's traits from the spec. Return what prevents that, if anything."""
        return self._if_exists(lambda: self._write_traits(frozenset(), only_check))

    def close(self) -> None:
        self._api.close()

    @property
    def _current(self) -> Hypervisor:
        if self._known is None:
            self.refresh()
        assert self._known
        return self._known

    def _announce(self, text: str | None) -> bool:
        """Let new fences go ahead at once, since a read could wait for a status write.

        They stand until the next read, whatever the watch shows meanwhile. Return whether any
        fence has been announced.
        """
        earlier = self._watched_annotation
        self._watched_annotation = text
        if text in (earlier, self._observed.hypervisor.wait().fence_annotation):
            return False
        announced = self._observed.announced_fences
        if requests := annotation.parse(text).requests:
            with self._announcing:
                announced.set({**(announced.value or {}), **requests})
        return bool(requests)

    def _if_exists(self, step: Callable[[], Verdict | None]) -> Verdict | None:
        try:
            return retry_when_stale(step, self.refresh)
        except Refused as error:
            if error.reason not in NO_HYPERVISOR:
                raise
        return None

    def _publish(self, snapshot: Snapshot) -> Verdict:
        # Use the stored lifecycle, since an operation may have changed it after this snapshot.
        snapshot = replace(snapshot, lifecycle=self._store.read().lifecycle)
        if snapshot.lifecycle.decommission:
            snapshot = replace(snapshot, root_traits=frozenset())
        try:
            obstacle = self._write_traits(snapshot.root_traits)
        except (Stale, Unreachable):
            raise
        except AgentError as error:  # The status can still go out, and says what is wrong.
            self._write_status(snapshot, Verdict.from_error(error))
            raise
        return self._write_status(snapshot, obstacle)

    def _write_traits(self, wanted: Set[str], only_check: bool = False) -> Verdict | None:
        current = self._current
        traits = custom_traits.planned(current, wanted, self._usable(wanted), self._store)
        if traits != list(current.custom_traits):
            if obstacle := custom_traits.obstacle(self._client, current, traits):
                return obstacle if set(traits) != set(current.custom_traits) else None
            if only_check:
                return None
            custom_traits.record_additions(current, traits, self._store)
            if self._dry_run:
                self._known = replace(current, custom_traits=tuple(traits))
            else:
                self._known = self._client.merge(current, "spec", {"customTraits": traits})
            detail = describe_difference(current.custom_traits, traits) or "sorted"
            self._changed("set spec.customTraits of", detail)
        if not only_check:
            custom_traits.forget_removed(self._current, wanted, self._store)
        return None

    def _usable(self, wanted: Set[str]) -> Set[str]:
        """Return the traits that may go into the spec.

        The deployed operator creates no trait, and an unknown one holds up its onboarding.
        """
        if self._with_placement or self._current.group == DEPLOYED_GROUP:
            return self._observed.trait_names.value or frozenset()
        return wanted

    def _write_status(self, snapshot: Snapshot, obstacle: Verdict | None) -> Verdict:
        try:
            return self._write_within(status_size.MAX_BYTES, snapshot, obstacle)
        except (Refused, Unreachable) as error:
            if not _TOO_LARGE.search(str(error)):
                raise
        # Other writers have filled the object, or this cluster stores less than most.
        return self._write_within(0, snapshot, obstacle)

    def _write_within(self, limit: int, snapshot: Snapshot, obstacle: Verdict | None) -> Verdict:
        current = self._current
        wanted, verdict, fits_schema = self._contents.wanted(
            snapshot, current, self._schema, obstacle, limit
        )
        # If the apply fails, the cached schema may be the cause, so `refresh` must read it again.
        self._schema_suffices = False
        changed = status.differences(wanted, current, self._own_conditions)
        # Repeating an apply cannot fix what it left different, such as another writer's key.
        if changed and self._last_apply != (current.status, wanted):
            if not self._dry_run:
                self._known = self._client.apply_status(current, wanted)
                self._last_apply = self._known.status, wanted
            self._changed("set status of", ", ".join(changed))
        self._schema_suffices = fits_schema
        return verdict

    def _withdraw(self) -> Verdict | None:
        obstacle = self._write_traits(frozenset())
        current = self._current
        held = [name for name in _GPU_FIELDS if name in current.status]
        held += sorted(current.applied_fields - {"conditions", *held})
        own = self._held_conditions(current)
        held += own
        if held and not self._dry_run:
            # An apply alone would leave whatever another manager has touched.
            removal: dict[str, Any] = dict.fromkeys(_GPU_FIELDS)
            listed = current.status.get("conditions", ())
            removal["conditions"] = [each for each in listed if each["type"] not in own] or None
            self._known = current = self._client.merge(current, "status", removal)
            if current.applied_fields - {"conditions"}:
                self._known = self._client.apply_status(current, {})
        if held:
            self._changed("remove status of", ", ".join(held))
        return obstacle

    def _held_conditions(self, current: Hypervisor) -> dict[str, Json]:
        return status.conditions_named(current.status, self._own_conditions)

    def _changed(self, action: str, detail: str) -> None:
        self._report(Change(self.name, action, self._current.name, detail))
