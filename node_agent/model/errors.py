"""Failures that an operator can act on. Each carries its exit status."""


class AgentError(Exception):
    """A cause and its remedy. `reason` is a stable code, fit for a Kubernetes condition."""

    exit_status = 1

    def __init__(self, reason: str, cause: str, remedy: str) -> None:
        stop = "" if cause.endswith((".", "?")) else "."
        super().__init__(f"{cause}{stop} {remedy}".rstrip())
        self.reason = reason


class Refused(AgentError):
    """The agent or a server will not do this."""


class Stale(Refused):
    """A server has changed since it was read. Reading it again may help."""


class BadInput(AgentError):
    exit_status = 2


class Unreachable(AgentError):
    exit_status = 3
    retry_after = 0.0
    """Seconds for which the server has asked to be left alone."""
