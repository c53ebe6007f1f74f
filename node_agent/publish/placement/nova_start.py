"""Follows a nova-compute that is starting, so that the agent is neither late nor in its way."""

import math
from collections.abc import Collection, Mapping

from node_agent.model.provider import Provider
from node_agent.policy.doctor.settling import NOVA_START_SECONDS

_SHORTEST_PAUSE = 1.0
_PAUSE_SHARE = 1 / 50
"""The pause between two reads, as a share of the time waited so far."""
_BUILD_SECONDS = 30.0
"""How long Nova may take from creating a provider to filling it."""


class NovaStart:
    """Knows since when Nova's providers have been missing, and which of them are new."""

    def __init__(self) -> None:
        self._missing_since: float | None = None
        self._missing: Collection[object] = ()
        self._first_seen: dict[str, float] | None = None

    def note_missing(self, missing: Collection[object], now: float) -> None:
        """Note what Nova has yet to report. The wait begins anew when that grows."""
        if not missing:
            self._missing_since = None
        elif any(item not in self._missing for item in missing):
            self._missing_since = now
        self._missing = missing

    def is_overdue(self, now: float) -> bool:
        return self._missing_since is not None and now - self._missing_since > NOVA_START_SECONDS

    def pause(self, now: float) -> float | None:
        """Return how soon to read the tree again, or None if nothing is awaited."""
        if self._missing_since is None:
            return None
        return max(_SHORTEST_PAUSE, (now - self._missing_since) * _PAUSE_SHARE)

    def being_built(self, providers: Mapping[str, Provider], now: float) -> frozenset[str]:
        """Return the providers that Nova has just created, as long as it is still filling one.

        A write of the agent's would make Nova's own fail. Nova's last is that of the root's traits.
        """
        earlier = self._first_seen
        self._first_seen = {
            uuid: -math.inf if earlier is None else earlier.get(uuid, now) for uuid in providers
        }
        new = [
            providers[uuid] for uuid, at in self._first_seen.items() if now - at < _BUILD_SECONDS
        ]
        if all(p.inventories and (p.parent_uuid or p.traits) for p in new):
            return frozenset()
        return frozenset(provider.uuid for provider in new)
