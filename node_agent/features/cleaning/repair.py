"""Tries to bring a faulty card back: a function reset, a bus reset, then remove and rescan."""

from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.features.cleaning import state
from node_agent.features.cleaning.model import REPAIR, Attempt, CardRecord, Method, Reading
from node_agent.features.cleaning.outcome import Outcome
from node_agent.features.cleaning.policy import checks, methods, repairs
from node_agent.features.cleaning.reset_task import ResetTask, check_first
from node_agent.model.check import Result
from node_agent.model.errors import AgentError, Refused
from node_agent.model.health import Advice
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.policy.health import advice

_RESTORING = replace(REPAIR, fence_reason="It is being restored")
_NOT_THE_CARDS_FAULT = (Reason.GPUS_OPEN, Reason.NOT_PERMITTED)
_ENDS_THE_ATTEMPT = (Reason.DEVICE_BUSY, *_NOT_THE_CARDS_FAULT)
_NO_RESET_HELPS = {
    Advice.WAIT: "A reset does not end that. Wait until it is no longer seen.",
    Advice.REPLACE: "A reset does not clear that fault. `node-agent show` has the next step.",
}
_ONLY_FOR_CLEANING = ("memory_cleared", "rom", "settings")


def reset(agent: Agent, address: PciAddress, force: bool = False) -> Outcome:
    """Raise if the card may not be reset now. Once that has begun, the outcome tells the rest."""
    _, wiring = check_first(agent, address, REPAIR, force)
    mildest_first = methods.for_repair(wiring)
    result = Outcome.start(address, agent.dry_run)
    if wiring.is_present and (why := methods.why_no_bus_reset(wiring)):
        result.warnings.append(f"{address} gets no bus reset. {why}.")
    if agent.dry_run:
        later = [("reset", f"by {method}, if that is not enough") for method in mildest_first[1:]]
        result.predict([("reset", f"by {mildest_first[0]}"), *later])
        return result
    with agent.acquire(address, REPAIR, result, force) as task:
        reset_task = ResetTask(agent, task)
        if agent.is_service and advice.for_card(reset_task.card) is not Advice.RESET:
            return result  # A command has got there first.
        attempt = Attempt(
            agent.runner.clock.time(), reset_task.boot, repairs.reasons_of(reset_task.card)
        )
        _record_attempt(agent, address, attempt)
        _Repair(agent, reset_task, result).run(mildest_first)
        _record_attempt(agent, address, replace(attempt, passed=result.passed))
    return result


def restore(agent: Agent, address: PciAddress) -> None:
    """Restore a card whose reset was cut short. It is then cleaned or repaired as any other."""
    check_first(agent, address, _RESTORING)
    with agent.acquire(address, _RESTORING) as task:
        if task.is_resumed:
            reset_task = ResetTask(agent, task)
            task.begin()
            reset_task.restore_or_keep_fenced()
            if not task.has_failed:
                task.report("It was restored after a reset that was cut short.")


def give_up(agent: Agent, card: Card, step: Advice, why: str) -> None:
    """Add a fault that says what a person must do, in place of another repair."""
    now = agent.runner.clock.time()
    boot = agent.snapshot().host.signals.boot
    _record_attempt(agent, card.address, Attempt(now, boot, repairs.reasons_of(card), passed=False))
    agent.scanner.amend({card.address: lambda stored: repairs.given_up(stored, step, why, now)})
    agent.scanner.scan(anew=False, save=True)


def _record_attempt(agent: Agent, address: PciAddress, attempt: Attempt) -> None:
    def change(record: CardRecord) -> CardRecord:
        others = [earlier for earlier in record.attempts if earlier.time != attempt.time]
        return replace(record, attempts=repairs.recent([*others, attempt], attempt.time))

    if attempt.faults:
        agent.scanner.amend({address: state.changing_record(change)})


class _Repair:
    """One repair of a card that has been acquired."""

    def __init__(self, agent: Agent, reset_task: ResetTask, result: Outcome) -> None:
        self._agent = agent
        self._reset = reset_task
        self._task = reset_task.task
        self._result = result
        self._error: AgentError | None = None
        self._advice: Advice | None = None
        """What the faults call for that the card still has after it has come back."""

    def run(self, mildest_first: Sequence[Method]) -> None:
        result = self._result
        before = self._reset.probe.before()
        for method in mildest_first:
            failures = self._attempt(method, before)
            is_hopeless = bool(self._error and self._error.reason in _ENDS_THE_ATTEMPT)
            if not failures or is_hopeless or self._advice in _NO_RESET_HELPS:
                break
            if method != mildest_first[-1]:
                result.warnings.append(result.message)
        self._reset.restore_or_keep_fenced(self._error)
        if failures:
            self._fail(failures)
            return
        result.passed = True
        # The service leaves the hold-down to run. A person has been watching.
        if not self._agent.is_service:
            self._task.at_end(lambda card: repairs.without_hold_down(card, self._now()))

    def _now(self) -> float:
        return self._agent.runner.clock.time()

    def _attempt(self, method: Method, before: Reading) -> str:
        """Try one method, add it to the history, and return its failed checks."""
        result = self._result
        result.checks = []
        result.method = str(method)
        self._error = None
        try:
            self._reset_and_check(method, before)
        except AgentError as error:
            self._error = error
            result.check("restore" if result.checks else "reset", Result.FAIL, str(error))
        failures = checks.failures(result.checks)
        end = f"has failed. {failures}" if failures else "has passed its checks."
        result.message = f"The reset of {self._task.card} by {method} {end}"
        self._task.report(result.message, result.lines())
        return failures

    def _reset_and_check(self, method: Method, before: Reading) -> None:
        scanner = self._agent.scanner
        result = self._result
        address = self._task.card
        setup = self._reset.begin()
        self._reset.device.detach()
        self._reset.device.reset(method, setup)
        result.check("reset", Result.PASS, f"It was reset by {method}.")
        judged = self._reset.judge(before, self._reset.probe.after(), method)
        result.checks += (check for check in judged if check.name not in _ONLY_FOR_CLEANING)
        self._advice = None
        if checks.failures(result.checks):
            return
        # The faults go before the driver returns, so that one that it logs anew is seen as such.
        scanner.scan(anew=False, save=True)
        scanner.amend({address: repairs.without_cured_faults})
        self._reset.restore()
        verdict = scanner.scan(anew=False, save=True).health.gpus[address]
        self._advice = advice.for_card(scanner.card(address))
        if self._advice:
            words = _NO_RESET_HELPS.get(self._advice, "The fault is back.")
            result.check("health", Result.FAIL, f"{verdict.message} {words}")
        else:
            result.check("health", Result.PASS, "It has no fault that makes it Unhealthy.")

    def _fail(self, failures: str) -> None:
        result = self._result
        if self._error and self._error.reason in _NOT_THE_CARDS_FAULT:
            result.fail(self._error)
            return
        if self._advice in _NO_RESET_HELPS:
            result.fail(Refused("FaultRemains", result.message, ""))
            return
        first_check, _, _ = failures.partition(":")
        why = f"A reset has not brought it back ({first_check})"
        self._task.at_end(lambda card: repairs.given_up(card, Advice.REBOOT, why, self._now()))
        # Under `fencing = report` that fault sets no fence, so the task keeps its own.
        if not (self._agent.settings.health.rules.enforce or self._task.has_failed):
            self._task.fail(f"{why}, so reboot the host")
        remedy = "Reboot the host. If the fault comes back, replace the card."
        result.fail(Refused("ResetFailed", result.message, remedy))
