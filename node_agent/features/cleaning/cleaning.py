"""Cleans one card: reset it, check it, run the site's command, and release it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from node_agent.agent.agent import Agent
from node_agent.control import programs
from node_agent.features.cleaning.model import CLEANING, Method, Setup, Wiring
from node_agent.features.cleaning.outcome import Outcome
from node_agent.features.cleaning.policy import checks, methods, nvidia_flags
from node_agent.features.cleaning.reset_task import ResetTask, check_first
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.model.check import Check, Result
from node_agent.model.errors import AgentError, Refused
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.text import one_line
from node_agent.model.use import ProviderMark, Stage, Use
from node_agent.policy import reuse, usage

_ROUNDS = 3
_OUTPUT_BYTES = 8192
_OUTPUT_LINES = 40
_READING_BASELINE = replace(CLEANING, fence_reason="Its ROM and its settings are being read")


@dataclass(frozen=True, slots=True)
class Accepted:
    """What a person takes as it is now, in place of what the card had before its first tenant."""

    rom: bool = False
    settings: bool = False


_NOTHING = Accepted()


def clean(
    agent: Agent, address: PciAddress, accepted: Accepted = _NOTHING, force: bool = False
) -> Outcome:
    """Raise if the card may not be reset now. Once that has begun, the outcome tells the rest."""
    for _ in range(_ROUNDS):
        card, wiring = check_first(agent, address, CLEANING, force)
        usable_methods = _methods_for(agent, card, wiring)
        result = Outcome.start(address, agent.dry_run)
        if agent.dry_run:
            result.predict(_steps(agent, usable_methods))
            return result
        with agent.acquire(address, CLEANING, result, force) as task:
            reset = ResetTask(agent, task)
            if agent.is_service and not is_due(reset.card.use, agent.runner.clock.time()):
                return result  # A command has got there first.
            if accepted.rom:
                reset.baseline = replace(reset.baseline, rom=None)
            if accepted.settings:
                reset.baseline = replace(reset.baseline, settings={})
            # Only now is it known whether the card has had a tenant in this boot.
            usable_methods = usable_methods or _methods_for(agent, reset.card, wiring)
            if _Round(agent, reset, result).run(usable_methods):
                return result
    cause = f"{address} or its provider has changed during each of {_ROUNDS} cleanings"
    raise Refused("KeepsChanging", cause, "Find what writes to its provider.")


def is_due(use: Use | None, now: float) -> bool:
    """Whether the service should clean the card now."""
    if use and use.stage is Stage.FAILED:
        return use.retry_at is not None and use.retry_at <= now
    return bool(use and use.stage is Stage.WAITING)


def read_baseline(agent: Agent, address: PciAddress) -> None:
    """Note the ROM and the settings of a card that a person has released without a cleaning."""
    check_first(agent, address, _READING_BASELINE)
    with agent.acquire(address, _READING_BASELINE) as task:
        reset = ResetTask(agent, task)
        reset.remember(reset.probe.after(), as_baseline=True)


def _methods_for(agent: Agent, card: Card, wiring: Wiring) -> list[Method]:
    """Return no method for a card that cannot be reset, if the host has rebooted since its use."""
    if not wiring.is_present:
        remedy = f"Try `node-agent reset {card.address}`."
        raise Refused("DeviceGone", f"{card.address} is gone from the PCI bus", remedy)
    try:
        return methods.for_cleaning(wiring)
    except Refused:
        # Until the tenant has been seen to be gone, it may have had the card in any boot.
        last_used_in = card.use.boot if card.use and card.use.awaits_cleaning else None
        this_boot = agent.snapshot().host.signals.boot
        if last_used_in and this_boot and last_used_in != this_boot:
            return []
        raise


def _steps(agent: Agent, usable_methods: Sequence[Method]) -> list[tuple[str, str]]:
    steps = []
    if usable_methods:
        steps.append(("reset", f"by {usable_methods[0]}"))
    if command := agent.settings.of(CleaningOptions).command:
        steps.append(("check", f"with {command[0]}"))
    return steps


class _Round:
    """One cleaning of a card that has been acquired."""

    def __init__(self, agent: Agent, reset: ResetTask, result: Outcome) -> None:
        self._agent = agent
        self._reset = reset
        self._task = reset.task
        self._address = reset.task.card
        self._result = result
        self._has_answered = False
        provider = reuse.pci_providers(reset.task.snapshot).get(self._address)
        self._mark = ProviderMark.of(provider) if provider else None
        self._printed: list[str] = []

    def run(self, usable_methods: Sequence[Method]) -> bool:
        """Return False if the card may have been used meanwhile, and must be cleaned again."""
        result = self._result
        dirty = self._make_dirty()
        try:
            self._reset_and_check(usable_methods)
            # The site's command may be what sets the card's settings back.
            if all(check.name == "settings" for check in checks.failed(result.checks)):
                self._reset.restore()
                self._run_command()
                self._compare_settings_again()
            self._reset.restore_or_keep_fenced()
        except AgentError as error:
            result.check("restore" if result.method else "reset", Result.FAIL, str(error))
            self._reset.restore_or_keep_fenced(error)
        how = f"reset by {result.method}" if result.method else "not reset"
        if failures := checks.failures(result.checks):
            self._report(f"was {how}, and has failed its cleaning. {failures}")
            result.fail(Refused("CleaningFailed", result.message, "It is not offered."))
            self._end_with(self._after_failure(dirty), dirty)
            return True
        if self._may_have_been_used(dirty):
            self._report(f"was {how}, but may have been used meanwhile.")
            return False
        self._report(f"was {how}, and has passed its checks.")
        result.passed = True
        self._end_with(Use(idle_as=self._mark), dirty)
        return True

    def _after_failure(self, dirty: Use) -> Use:
        now = self._agent.runner.clock.time()
        delay = checks.retry_delay(self._result.checks, self._has_answered, dirty.failures)
        return replace(
            dirty,
            stage=Stage.FAILED,
            since=now,
            note=one_line(checks.failures(self._result.checks)),
            failures=dirty.failures + 1,
            retry_at=None if delay is None else now + delay,
        )

    def _report(self, outcome: str) -> None:
        self._result.message = f"{self._address} {outcome}"
        self._task.report(self._result.message, [*self._result.lines(), *self._printed])

    def _end_with(self, use: Use, dirty: Use) -> None:
        """Save the new record of use with the end of the task, unless the old one has moved on."""

        def change(card: Card) -> Card:
            return reuse.with_use(card, use) if _is_still(card, dirty) else card

        self._task.at_end(change)

    def _make_dirty(self) -> Use:
        """Record the intent, so that a crash leaves the card to be cleaned again."""
        earlier = self._reset.card.use or Use()
        use = replace(earlier, note=None, idle_as=self._mark, retry_at=None)
        if not earlier.awaits_cleaning:
            use = Use(guests=earlier.guests, boot=self._reset.boot, idle_as=self._mark)
        if earlier.stage is not Stage.WAITING:
            use = replace(use, stage=Stage.WAITING, since=self._agent.runner.clock.time())
        if use != earlier:
            self._agent.scanner.amend({self._address: lambda card: reuse.with_use(card, use)})
        return use

    def _reset_and_check(self, usable_methods: Sequence[Method]) -> None:
        result = self._result
        setup = self._reset.begin()
        before = self._reset.probe.before()
        self._reset.device.detach()
        method = self._reset_by_first_accepted(usable_methods, setup) if usable_methods else None
        if method is None:
            result.method = "a reboot"
            result.check("reset", Result.SKIP, "It cannot be reset, but the host has rebooted.")
        after = self._reset.probe.after()
        self._has_answered = checks.answers(after)
        result.checks += self._reset.judge(before, after, method)

    def _compare_settings_again(self) -> None:
        """Take back the failure of the settings, if the site's command has mended them."""
        results = self._result.checks
        failed = checks.failed(results)
        has_command = self._agent.settings.of(CleaningOptions).command
        if not has_command or [check.name for check in failed] != ["settings"]:
            return
        now = nvidia_flags.settings(self._reset.card.id, self._reset.probe.after().registers)
        outcome = nvidia_flags.compare(now, self._reset.baseline.settings, shows_all=True)
        if outcome[0] is Result.PASS:
            message = f"The site's command has set it back. {outcome[1]}"
            results[results.index(failed[0])] = Check(
                "settings", self._address, Result.PASS, message
            )

    def _reset_by_first_accepted(self, usable_methods: Sequence[Method], setup: Setup) -> Method:
        refusals = ""
        for method in usable_methods:
            try:
                self._reset.device.reset(method, setup)
            except Refused as error:
                if error.reason != Reason.DEVICE_REFUSED or method == usable_methods[-1]:
                    raise
                refusals += f" The kernel has refused {method}."
                continue
            self._result.method = str(method)
            self._result.check("reset", Result.PASS, f"It was reset by {method}.{refusals}")
            break
        return method

    def _run_command(self) -> None:
        options = self._agent.settings.of(CleaningOptions)
        result = self._result
        if not options.command:
            result.check("command", Result.SKIP, "[cleaning] command is not set.")
            return
        provider_uuid = self._mark.uuid if self._mark else ""
        command = [*options.command, str(self._address), provider_uuid]
        try:
            output = programs.run(command, options.timeout, _OUTPUT_BYTES, [self._task.lock])
        except OSError as error:
            message = f"{command[0]} cannot be run: {error.strerror}. Check [cleaning] command."
            result.check("command", Result.FAIL, message)
            return
        self._printed = [line for line in output.text.splitlines() if line.strip()][-_OUTPUT_LINES:]
        # The message is published with the fence, so it has neither the arguments nor the output.
        end = f"ended with status {output.status}"
        if output.status is None:
            end = f"did not end within its timeout of {options.timeout:g} s"
        outcome = Result.PASS if output.status == 0 else Result.FAIL
        result.check("command", outcome, f"The site's command {end}.")

    def _may_have_been_used(self, dirty: Use) -> bool:
        """A process does not count, since the site's command may have left one on the card."""
        scanner = self._agent.scanner
        if usage.may_have_a_tenant(scanner.reread(holders=True).usage, self._address):
            return True
        if not _is_still(scanner.card(self._address), dirty):
            return True
        if self._mark is None:
            return False
        generation_and_use = scanner.allocations.client.activity(self._mark.uuid)
        return generation_and_use != (self._mark.generation, False)


def _is_still(card: Card, use: Use) -> bool:
    return bool(card.use and (card.use.stage, card.use.since) == (use.stage, use.since))
