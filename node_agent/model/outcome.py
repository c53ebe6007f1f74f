"""What a publisher did, and where that leaves its system."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from node_agent.model.errors import AgentError


@dataclass(frozen=True, slots=True)
class Change:
    """One change that was made to an outside system, or that a dry run would make."""

    system: str
    action: str
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.system}: {self.action} {self.subject} {self.detail}".rstrip()


Report = Callable[[Change], None]


@dataclass(frozen=True, slots=True)
class Verdict:
    """The status, reason and message of a Kubernetes condition."""

    ok: bool | None
    """None stands for the status Unknown."""
    reason: str
    message: str

    @classmethod
    def from_error(cls, error: AgentError) -> Self:
        return cls(False, error.reason, str(error))


def describe_difference(before: Iterable[str], after: Iterable[str]) -> str:
    old, new = set(before), set(after)
    added = [f"+{name}" for name in sorted(new - old)]
    return " ".join(added + [f"-{name}" for name in sorted(old - new)])
