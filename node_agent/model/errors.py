"""Failures that an operator can act on. Each carries its exit status."""

from collections.abc import Sequence

from node_agent.model.text import without_credentials


class AgentError(Exception):
    """A failure with its cause and remedy. `reason` is a stable code that suits a condition."""

    exit_status = 1

    def __init__(self, reason: str, cause: str, remedy: str) -> None:
        stop = "" if cause.endswith((".", "?")) else "."
        super().__init__(without_credentials(f"{cause}{stop} {remedy}".rstrip()))
        self.reason = reason
        self.cause = without_credentials(cause)


class Refused(AgentError):
    """The agent or a server will not do this."""


class Stale(Refused):
    """A server has changed since it was read. Reading it again may help."""


class BadInput(AgentError):
    """An argument, an option or a file that the user gave is invalid."""

    exit_status = 2


class Unreachable(AgentError):
    """A server or daemon does not answer, or cannot serve the request at present."""

    exit_status = 3
    retry_after = 0.0
    """How many seconds the server has asked its clients to wait."""


class ConnectionClosed(Unreachable):
    """A server has closed the connection without an answer, as it does with one that is idle."""


def joined(errors: Sequence[AgentError]) -> AgentError:
    """Return one error with all their messages, and the code and the status of the worst."""
    worst = max(errors, key=lambda error: error.exit_status)
    return type(worst)(worst.reason, " ".join(map(str, errors)), "")
