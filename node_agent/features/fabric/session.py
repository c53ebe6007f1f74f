"""One locked session with Fabric Manager. Each change is recorded before it is requested."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from node_agent.features.fabric import board_files, fmpm
from node_agent.features.fabric.model import (
    GUEST,
    Board,
    Claim,
    FabricReason,
    FabricView,
    Ledger,
    Listing,
    PartitionHolder,
)
from node_agent.features.fabric.model import PartitionState as State
from node_agent.features.fabric.policy import modules, offer, restart
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.policy.reconcile import ClaimReconciler
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.fabric.state import FabricFiles
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.outcome import Change, Report
from node_agent.model.text import listed

LOG = logging.getLogger(__name__)

_SYSTEM = "fabric"
_NO_RESTART = (
    FabricReason.UNREACHABLE,
    FabricReason.TIMEOUT,
    FabricReason.LIBRARY_MISSING,
    FabricReason.FMPM_MISSING,
    FabricReason.GARBLED,
)
"""The errors that rule out a wait for the active list, whose own status is not documented."""


@dataclass(frozen=True, slots=True)
class Dependencies:
    """What a session needs from outside: options, Fabric Manager, the state files and a clock."""

    options: FabricOptions
    fabric_manager: fmpm.FabricManager
    files: FabricFiles
    report: Report
    clock: Callable[[], float]


class Session:
    """The board and the ledger while the fabric's lock is held, and the changes to them."""

    def __init__(self, dependencies: Dependencies, facts: Facts, known: Board | None) -> None:
        """`known` is the board as this process last saw it, which is used if its file is lost."""
        self.facts = facts
        self._dependencies = dependencies
        self._began = time.monotonic()
        self._saved = dependencies.files.ledger()
        self._saved_board = dependencies.files.board()
        self.board = self._saved_board or known or Board()
        self.ledger = copy.deepcopy(self._saved)
        self._rebooted = False
        if facts.boot and self.ledger.boot not in (None, facts.boot):
            self._rebooted, self.ledger = self.ledger.listed, Ledger()
        self.ledger.boot = facts.boot or self.ledger.boot
        self.listing: Listing | None = None
        self.notes: list[str] = []
        self._problem: AgentError | None = None

    @property
    def claims(self) -> dict[int, Claim]:
        return self.ledger.claims

    @property
    def reconciler(self) -> ClaimReconciler:
        assert self.listing
        timeout = self._dependencies.options.idle_timeout
        return ClaimReconciler(
            self.board, self.listing, self.facts, self._dependencies.clock(), timeout
        )

    @property
    def view(self) -> FabricView:
        problem = (self._problem.reason, str(self._problem)) if self._problem else None
        notes = (*self.notes, *self._dependencies.files.warnings())
        return FabricView(
            self.board, dict(self.claims), self.listing, problem, notes, self.facts.opened
        )

    def connect(self, may_resume: bool = True) -> None:
        """List the partitions, and bring the board and the claims up to date.

        With `may_resume`, it sends the active list if Fabric Manager rejects the listing.
        """
        try:
            self.listing = self._list(may_resume)
            self._sync(self.listing)
        except AgentError as error:
            self._problem = error
            raise

    def activate(self, number: int, holder: PartitionHolder | None) -> None:
        """Activate a partition for a holder. The caller must ensure that nobody else holds it."""
        assert self.listing
        before, wanted = self.claims.get(number), self.board.table[number]
        state, now = State.ALLOCATED if holder else State.ACTIVE, self._dependencies.clock()
        if before and number in self.listing.active:
            self._record(number, Claim(state, wanted, now, holder, before.own))
            return
        if obstacle := offer.overlap(self.claims, number, wanted):
            cause = f"Partition {number} cannot be activated: {obstacle}"
            raise Refused("PartitionOverlap", cause, "See `node-agent fabric list`.")
        self._record(number, Claim(State.ACTIVATING, wanted, now, holder))
        with self._attempt("activate", number, before):
            self._dependencies.fabric_manager.activate(number)
        self.listing = replace(self.listing, active=self.listing.active | {number})
        self.ledger.time(len(wanted), time.monotonic() - self._began)
        self._record(number, Claim(state, wanted, self._dependencies.clock(), holder))
        self._changed("activate", number, wanted)

    def mark_closing(self, number: int) -> None:
        """Record that a partition is to be deactivated.

        This works while Fabric Manager is down, and keeps the partition out of its active list.
        """
        claim = self.claims[number]
        self._record(number, replace(claim, state=State.DEACTIVATING, holder=None, closing=True))

    def deactivate(self, number: int) -> None:
        assert self.listing
        self.mark_closing(number)
        before = self.claims[number]
        if number in self.listing.active:
            with self._attempt("deactivate", number, before):
                self._dependencies.fabric_manager.deactivate(number)
            self.listing = replace(self.listing, active=self.listing.active - {number})
        self._record(number, None)
        self._changed("deactivate", number, before.modules)

    def clear_holder(self, number: int) -> None:
        """Clear the holder but leave the partition active."""
        self._record(
            number, replace(self.claims[number], state=State.ACTIVE, holder=None, left_by=GUEST)
        )

    def _list(self, may_resume: bool) -> Listing:
        try:
            return self._dependencies.fabric_manager.listing()
        except AgentError as error:
            if error.reason in _NO_RESTART or not may_resume:
                raise
            self._resume(refusal=error)
        listing = self._dependencies.fabric_manager.listing()
        if lost := self.claims.keys() & listing.table.keys() - listing.active:
            LOG.warning(
                "Fabric Manager took the active list, but lacks partition %s. An fmpm from before "
                "April 2026 sends every list empty: build a newer one.",
                listed(sorted(lost), 64),
            )
        return listing

    def _resume(self, refusal: AgentError) -> None:
        """Send the active list, which a restarted Fabric Manager needs before it answers."""
        if not self.board.table and (saved := self._dependencies.options.table_file):
            self._resolve_board(board_files.read_listing(saved))
        now = self._dependencies.clock()
        try:
            claims = restart.active_claims(self.ledger, self.board, self.facts, self._rebooted, now)
        except Refused as error:
            raise Refused(error.reason, str(refusal), str(error)) from None
        # Record them first, so that after a crash none of them looks like someone else's.
        for number, claim in claims.items():
            self._record(number, claim)
        sent = self._send(claims, refusal)
        self.ledger.claims = claims
        self.ledger.count("restore", sum(len(each.modules) for each in claims.values()), "success")
        names = listed(sorted(sent), 64) or "no partition"
        self._dependencies.report(Change(_SYSTEM, "send the active list:", names))

    def _send(self, claims: dict[int, Claim], refusal: AgentError) -> set[int]:
        for numbers in restart.candidate_lists(claims, self.board, self.facts):
            try:
                self._dependencies.fabric_manager.set_active(numbers)
            except AgentError as error:
                failure = error
            else:
                return numbers
        # Most likely Fabric Manager was not waiting for a list after all.
        raise type(refusal)(
            refusal.reason, str(refusal), f"It also refused the active list: {failure}"
        )

    def _sync(self, listing: Listing) -> None:
        try:
            self._resolve_board(listing)
        except BadInput:
            # A wrong map must not keep the active list from Fabric Manager's next start.
            self.board = Board(listing.table)
            self._reconcile_claims(Facts({}, self.facts.boot))
            raise
        self._reconcile_claims(self.facts)

    def _reconcile_claims(self, facts: Facts) -> None:
        self.ledger.claims = replace(self.reconciler, facts=facts).claims(self.ledger)
        self.ledger.listed = True
        self._save()

    def _resolve_board(self, listing: Listing) -> None:
        options = self._dependencies.options
        files = [
            board_files.read_modules(p) for p in (options.module_map, options.nvidia_smi_file) if p
        ]
        held = frozenset[int]().union(*(c.modules for c in self.claims.values() if c.holder))
        self.board, self.notes = modules.resolve(listing, files, self.board, self.facts.gpus, held)
        self.notes += filter(None, [listing.note])
        if self.board != self._saved_board:
            self._dependencies.files.save_board(self.board)
            self._saved_board = self.board

    @contextlib.contextmanager
    def _attempt(self, operation: str, number: int, before: Claim | None) -> Iterator[None]:
        claim = self.claims[number]
        try:
            yield
        except AgentError as error:
            self.ledger.count(operation, len(claim.modules), "failure")
            failed = replace(
                claim,
                state=State.FAILED,
                since=self._dependencies.clock(),
                # A new holder is refused, but one that was already running on it still needs it.
                holder=before.holder if before else None,
                failures=(before.failures if before else 0) + 1,
                problem=str(error),
            )
            self._record(number, before if error.reason == FabricReason.UNREACHABLE else failed)
            raise
        self.ledger.count(operation, len(claim.modules), "success")

    def _record(self, number: int, claim: Claim | None) -> None:
        self.claims.pop(number, None)
        if claim:
            self.claims[number] = claim
        self._save()

    def _save(self) -> None:
        if self.listing and self.board.modules:
            self.ledger.unserved = self.reconciler.unserved_modules(self.ledger)
        if self.ledger != self._saved:
            self._dependencies.files.save_ledger(self.ledger)
            self._saved = copy.deepcopy(self.ledger)

    def _changed(self, action: str, number: int, wanted: frozenset[int]) -> None:
        gpus = listed(self.board.gpus(wanted), 16)
        self._dependencies.report(Change(_SYSTEM, f"{action} partition", str(number), f"({gpus})"))
