"""The result of `clean` and `reset`, and the steps that both take."""

from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.features.cleaning import obstacles
from node_agent.features.cleaning.claim import Claim, card_at, wiring_of
from node_agent.features.cleaning.device import Device
from node_agent.features.cleaning.model import Method, Reading, Wiring
from node_agent.features.cleaning.policy import checks
from node_agent.features.history.model import Kind
from node_agent.features.history.recorder import Recorder
from node_agent.features.lifecycle.model import Check, Result
from node_agent.model.history import Card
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
    def start(cls, agent: Agent, address: PciAddress) -> "Outcome":
        return cls(*Changes.none(agent.dry_run).fields(), False, [], address, "", None)

    def check(self, name: str, result: Result, message: str) -> None:
        self.checks.append(Check(name, self.pci_address, result, message))

    def record(self, agent: Agent, kind: Kind, more: Sequence[str] = ()) -> None:
        lines = [f"{each.result} {each.name}: {each.message}" for each in self.checks]
        agent.part(Recorder).add(self.pci_address, kind, self.message, [*lines, *more])

    def foretell(self, steps: Sequence[tuple[str, str]]) -> None:
        """End a dry run."""
        self.changes += (Change("host", what, str(self.pci_address), how) for what, how in steps)
        self.passed = True


def look_first(agent: Agent, address: PciAddress) -> tuple[Card, Wiring]:
    """Refuse whatever can be refused before the card is fenced."""
    snapshot = agent.snapshot() if agent.is_service else agent.reread(allocations=True)
    card = card_at(agent, address)
    obstacles.refuse_if_any(agent, snapshot, card)
    wiring = wiring_of(agent, card)
    if not agent.dry_run:
        Device(agent, card, wiring).check_permitted()
    return card, wiring


def judge(
    claim: Claim, before: Reading, method: Method | None, first_rom: str | None
) -> list[Check]:
    """Read the card after a reset. Without `first_rom`, a card that passes sets the hash."""
    after = claim.probe.after()
    found = checks.after_reset(claim.card, before, after, first_rom, method)
    if not first_rom and isinstance(rom := after.rom, str) and not checks.failures(found):
        claim.remember(lambda record: replace(record, rom=rom))
    return found
