"""The result of an operation that changes something."""

from collections.abc import Callable
from typing import Self

from node_agent.documents import Document
from node_agent.model.errors import AgentError, BadInput, Refused, Unreachable
from node_agent.model.outcome import Change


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

    def attempt(self, step: Callable[[], object]) -> bool:
        """Run a step, and note its error, so that one system's failure stops no other's pass."""
        try:
            step()
        except AgentError as error:
            self.fail(error)
            return False
        return True
