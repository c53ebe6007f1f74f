"""The result of `clean` and `reset`."""

from collections.abc import Sequence

from node_agent.agent.changes import Changes
from node_agent.model.check import Check, Result
from node_agent.model.outcome import Change
from node_agent.model.pci import PciAddress


class Outcome(Changes):
    """What was done to a card and what was seen. It passes if it was tried and no check failed."""

    passed: bool
    checks: list[Check]
    pci_address: PciAddress
    message: str
    method: str | None
    """How it was reset last."""

    @classmethod
    def start(cls, address: PciAddress, dry_run: bool) -> "Outcome":
        return cls(*Changes.none(dry_run).fields(), False, [], address, "", None)

    def check(self, name: str, result: Result, message: str) -> None:
        self.checks.append(Check(name, self.pci_address, result, message))

    def lines(self) -> list[str]:
        """Return the checks as the history keeps them."""
        return [f"{check.result} {check.name}: {check.message}" for check in self.checks]

    def predict(self, steps: Sequence[tuple[str, str]]) -> None:
        """End a dry run with these (action, detail) pairs."""
        self.changes += (Change("host", what, str(self.pci_address), how) for what, how in steps)
        self.passed = True
