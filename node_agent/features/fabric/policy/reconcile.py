"""Brings the claims in sync with Fabric Manager and with who holds the GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from node_agent.features.fabric.model import (
    GUEST,
    POD,
    Board,
    Claim,
    Ledger,
    Listing,
    PartitionHolder,
)
from node_agent.features.fabric.model import PartitionState as State
from node_agent.features.fabric.policy import offer
from node_agent.features.fabric.policy.facts import Facts

_START_SECONDS = 30.0
"""A guest or pod that has just claimed a partition may take this long to be listed."""
_HANDOVER_SECONDS = 3.0
"""For this long after a claim, the kubelet may still list the previous pod."""
_FIRST_BACKOFF, _MAX_BACKOFF = 2.0, 300.0


@dataclass(frozen=True, slots=True)
class ClaimReconciler:
    """Compares the claims with one listing and one reading of the holders."""

    board: Board
    listing: Listing
    facts: Facts
    now: float
    idle_timeout: float

    def claims(self, ledger: Ledger) -> dict[int, Claim]:
        """Return the updated claims.

        Call this only under the fabric's lock: it takes a half-done change for a dead process's.
        """
        found = {}
        for number in sorted(ledger.claims.keys() | self.listing.active):
            claim = ledger.claims.get(number) or Claim(
                State.ACTIVE,
                self.listing.table[number],
                self.now,
                own=False if ledger.listed else None,
            )
            active = number in self.listing.active
            claim = self._with_holder(self._with_owner(claim), active)
            if settled := self._if_active(claim) if active else self._if_inactive(number, claim):
                found[number] = settled
        return found

    def due_at(self, claim: Claim) -> float | None:
        """Return when the claim's backoff, grace period or idle timeout ends, if it has one."""
        if claim.state is State.FAILED:
            backoff = _FIRST_BACKOFF * 2 ** min(claim.failures - 1, 16) if claim.failures else 0
            return claim.since + min(backoff, _MAX_BACKOFF)
        if claim.state is State.DEACTIVATING:
            return claim.since
        if claim.holder:
            missing = claim.holder.kind in self.facts.known and not self._user(claim)
            return self._grace_ends(claim, claim.holder) if missing else None
        return claim.since + self.idle_timeout if claim.own else None

    def is_due(self, claim: Claim) -> bool:
        at = self.due_at(claim)
        return at is not None and at <= self.now

    def is_unused(self, claim: Claim) -> bool:
        """Whether it is certainly unused, by a reading of all holders that is newer than it."""
        return self._is_newer(claim) and not (
            self.facts.obstacle or claim.holder or self._user(claim) or self.is_open(claim)
        )

    def is_open(self, claim: Claim) -> bool:
        return bool(self.board.modules_of(self.facts.opened) & claim.modules)

    def wants_reading(self, claims: dict[int, Claim]) -> bool:
        """Whether a new reading of the holders could resolve a claim that is due."""
        return self.facts.read_at is None and any(
            self.is_due(claim)
            and not (self.is_open(claim) or self._user(claim))
            and (claim.holder or not self.facts.obstacle)
            for claim in claims.values()
        )

    def unserved(self, claims: dict[int, Claim]) -> Iterator[tuple[PartitionHolder, int | None]]:
        """Yield (holder, partition that it needs) for each one that runs without a partition."""
        for user in self.facts.users:
            modules = self.board.modules_of(user.gpus)
            covered = any(claim.blocks and modules <= claim.modules for claim in claims.values())
            if user.running and user.whole and modules and not covered:
                yield user.holder, self.board.partition_of(user.gpus)

    def unserved_modules(self, ledger: Ledger) -> frozenset[int]:
        used = self.facts.opened.union(*(user.gpus for user in self.facts.users if user.running))
        earlier = () if self.facts.known == {GUEST, POD} else ledger.unserved
        served = (claim.modules for claim in ledger.claims.values() if claim.blocks)
        return self.board.modules_of(used).union(earlier).difference(*served)

    def _with_owner(self, claim: Claim) -> Claim:
        """Decide a lost claim's owner. It is the agent if a guest or pod has exactly its GPUs."""
        if claim.own is not None:
            return claim
        if any(self.board.modules_of(user.gpus) == claim.modules for user in self.facts.users):
            return replace(claim, own=True)
        return replace(claim, own=False) if self.facts.known == {GUEST, POD} else claim

    def _with_holder(self, claim: Claim, active: bool) -> Claim:
        holder, user = claim.holder, self._user(claim)
        if user:
            # An old reading may show the previous guest, when the hook has already named the next.
            trusted = holder is None or holder.kind == POD or self._is_newer(claim)
            return replace(claim, holder=user) if trusted and (active or holder) else claim
        if holder is None or holder.kind not in self.facts.known or self.is_open(claim):
            return claim
        if self.now < self._grace_ends(claim, holder) or not self._is_newer(claim):
            return claim
        # The kubelet has no call to release a device, so dropping a pod from its list means that.
        dropped = (
            holder.kind == POD and holder.id and holder.kubelet == self.facts.usage.kubelet_run
        )
        closing = bool(claim.own and dropped)
        return replace(claim, holder=None, since=self.now, closing=closing, left_by=holder.kind)

    def _if_active(self, claim: Claim) -> Claim:
        if claim.closing and not claim.holder:
            has_failed = claim.state is State.FAILED
            return claim if has_failed else replace(claim, state=State.DEACTIVATING)
        state = State.ALLOCATED if claim.holder else State.ACTIVE
        return Claim(
            state, claim.modules, claim.since, claim.holder, claim.own, left_by=claim.left_by
        )

    def _if_inactive(self, number: int, claim: Claim) -> Claim | None:
        if claim.closing or claim.own is False:
            return None
        if number not in self.listing.table:
            return claim if claim.holder else None
        if claim.state is State.ACTIVATING:
            # Its fmpm may outlive the process that ran it, and still succeed.
            problem = "Its activation was interrupted."
            return Claim(State.FAILED, claim.modules, self.now, failures=1, problem=problem)
        if claim.state is State.FAILED:
            return claim
        problem = "Fabric Manager has lost it while it is in use."
        return replace(claim, state=State.FAILED, problem=problem) if claim.holder else None

    def _user(self, claim: Claim) -> PartitionHolder | None:
        users = [
            u.holder for u in offer.users_of(self.board, self.facts, claim.modules) if u.running
        ]
        named = claim.holder.id if claim.holder else None
        return next((each for each in users if each.id == named), next(iter(users), None))

    def _grace_ends(self, claim: Claim, holder: PartitionHolder) -> float:
        was_listed = holder.kind == POD and holder.id
        seconds = _HANDOVER_SECONDS if was_listed else min(_START_SECONDS, self.idle_timeout)
        return claim.since + seconds

    def _is_newer(self, claim: Claim) -> bool:
        return self.facts.read_at is not None and self.facts.read_at >= claim.since
