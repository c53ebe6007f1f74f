"""The result of an operation that changes something."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from node_agent.documents import Document
from node_agent.model.errors import AgentError, BadInput, Refused, Unreachable
from node_agent.model.outcome import Change, Report
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot

_OF_THE_MACHINE = ("host", "fabric")


class Failure(Document):
    """An error, with its stable code and the exit status of a command that meets it."""

    reason: str
    message: str
    exit_status: int = BadInput.exit_status
    """The server leaves it out when it refuses a request before any operation has seen it."""

    @classmethod
    def of(cls, error: AgentError) -> Self:
        return cls(error.reason, str(error), error.exit_status)

    def error(self) -> AgentError:
        kinds = {kind.exit_status: kind for kind in (BadInput, Unreachable)}
        return kinds.get(self.exit_status, Refused)(self.reason, self.message, "")


class Changes(Document):
    """What an operation has changed, or in a dry run would change, and what went wrong."""

    changes: list[Change]
    dry_run: bool
    warnings: list[str]
    errors: list[Failure]

    @classmethod
    def none(cls, dry_run: bool) -> "Changes":
        return Changes([], dry_run, [], [])

    def fields(self) -> tuple[list[Change], bool, list[str], list[Failure]]:
        """Return the first arguments for a subclass, which adds fields of its own."""
        return self.changes, self.dry_run, self.warnings, self.errors

    def fail(self, *errors: AgentError) -> None:
        self.errors += map(Failure.of, errors)

    def drop_other_cards(self, card: PciAddress, snapshot: Snapshot) -> None:
        """Drop the changes that are only about other cards. A pass writes whatever is due."""

        def is_about_others(change: Change) -> bool:
            named = map(snapshot.card_of, PciAddress.find_all(str(change)))
            cards = {gpu.address for gpu in named if gpu}
            return bool(cards) and card not in cards

        self.changes = [change for change in self.changes if not is_about_others(change)]

    def attempt(self, step: Callable[[], object]) -> bool:
        """Run a step, and note its error, so that one system's failure stops no other's pass."""
        try:
            step()
        except AgentError as error:
            self.fail(error)
            return False
        return True


class Reconciled(NamedTuple):
    """The outcome of one pass over all the servers."""

    snapshot: Snapshot
    changes: Changes
    placement_failure: Failure | None
    """The one of the errors that has kept Placement out of sync, if any."""


class ChangeFeed:
    """Tells the log and the running operations of each change as soon as it has been made."""

    def __init__(self, dry_run: bool) -> None:
        self.count = 0
        self.listeners: list[Report] = []
        self._dry_run = dry_run

    def report(self, change: Change) -> None:
        self.count += 1
        for listener in list(self.listeners):
            listener(change)

    @contextlib.contextmanager
    def listening(self, listener: Report) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Changes]:
        """Yield a result that gets the changes of an operation which runs on this thread.

        A publisher's changes count on any thread, since its own may be the first to make them.
        """
        result = Changes.none(self._dry_run)
        own_thread = threading.get_ident()

        def collect(change: Change) -> None:
            if change.system not in _OF_THE_MACHINE or threading.get_ident() == own_thread:
                result.changes.append(change)

        with self.listening(collect):
            yield result
