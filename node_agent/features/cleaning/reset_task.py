"""What a cleaning and a repair share: a card that is taken down, reset, judged and restored."""

from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.task import Task
from node_agent.features.cleaning import state, wiring
from node_agent.features.cleaning.device import Device
from node_agent.features.cleaning.model import CardRecord, Method, Reading, Setup, Unread, Wiring
from node_agent.features.cleaning.policy import checks, nvidia_flags
from node_agent.features.cleaning.probe import Probe
from node_agent.model.check import Check
from node_agent.model.errors import AgentError
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.task import Purpose


def check_first(
    agent: Agent, address: PciAddress, purpose: Purpose, force: bool = False
) -> tuple[Card, Wiring]:
    """Raise for whatever can be refused before the card is fenced."""
    agent.tasks.require(address, purpose, force)
    card = agent.scanner.card(address)
    connections = _read_wiring(agent, card)
    if not agent.dry_run:
        Device(agent, card, connections).check_permitted()
    return card, connections


class ResetTask:
    """An acquired card, with the means to reset it."""

    def __init__(self, agent: Agent, task: Task) -> None:
        self.task = task
        self.card = agent.scanner.card(task.card)
        self.boot = task.snapshot.host.signals.boot
        self.device = Device(agent, self.card, _read_wiring(agent, self.card))
        self.probe = Probe(agent, task.card, self.card.id)
        self._reshaped_at = self.device.reshaped_at()
        self.baseline = state.record_of(self.card).baseline(self._reshaped_at)
        self._agent = agent
        self._setup = state.setup_in(task.notes)
        """What is still to be restored, perhaps from a task that was cut short."""

    def begin(self) -> Setup:
        """Record what the card has now, unless an unfinished task has done so."""
        if self._setup is None:
            self._setup = self.device.read_setup()
            self.task.begin(state.notes_of(self._setup) | self.device.save_shape())
        else:
            self.task.begin()
        return self._setup

    def restore(self) -> None:
        """Give the card back what it had."""
        if self._setup:
            self.task.begin()
            self.device.restore(self._setup, self.task)
            self._setup = None
        self.task.mark_intact()

    def restore_or_keep_fenced(self, error: AgentError | None = None) -> None:
        """Restore what can be after `error`. A card that stays half changed keeps the fence."""
        try:
            if error and error.reason == Reason.DEVICE_BUSY:
                raise error  # Any other step would wait for the same lock in the kernel.
            self.restore()
        except AgentError as failure:
            self.task.fail(f"It has not been restored after a reset. {failure}")

    def judge(self, before: Reading, after: Reading, method: Method | None) -> list[Check]:
        """Judge the card after a reset. One that passes fills in what its baseline lacks."""
        results = checks.after_reset(self.card, before, after, self.baseline, method)
        self.remember(after, as_baseline=not checks.failed(results))
        return results

    def remember(self, reading: Reading, as_baseline: bool) -> None:
        """Save what a reading says about lockdown and, if it may be trusted, about the card."""
        known = self.baseline
        rom = known.rom or (reading.rom if isinstance(reading.rom, str) else "")
        settings = {**nvidia_flags.settings(self.card.id, reading.registers), **known.settings}
        parts = (reading.rom, reading.registers)
        is_locked_down = any(isinstance(part, Unread) and part.is_forbidden for part in parts)

        def change(record: CardRecord) -> CardRecord:
            record = replace(record, locked_down_in=self.boot if is_locked_down else None)
            if not as_baseline:
                return record
            return replace(record, rom=rom, settings=settings, reshaped_at=self._reshaped_at)

        self._agent.scanner.amend({self.card.address: state.changing_record(change)})


def _read_wiring(agent: Agent, card: Card) -> Wiring:
    return wiring.read(agent.sources.root, card, agent.snapshot().health.gpus)
