"""Tries to bring a faulty card back: a function reset, a bus reset, then remove and rescan."""

import time
from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.features.cleaning.claim import Claim, card_at, claiming, on_card, remember
from node_agent.features.cleaning.model import Attempt, CardRecord, Method, Reading
from node_agent.features.cleaning.outcome import Outcome, judge, look_first
from node_agent.features.cleaning.policy import checks, methods, repairs
from node_agent.features.history.model import Kind
from node_agent.features.history.recorder import Recorder
from node_agent.features.lifecycle.model import Result
from node_agent.model.errors import AgentError, Refused
from node_agent.model.health import Advice
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.policy.health import advice

_NOT_THE_CARDS_FAULT = (Reason.GPUS_OPEN, Reason.NOT_PERMITTED)
_ENDS_THE_CLIMB = (Reason.DEVICE_BUSY, *_NOT_THE_CARDS_FAULT)
_LAST_WORDS = {
    Advice.WAIT: "A reset does not end that. Wait until it is no longer seen.",
    Advice.REPLACE: "A reset does not clear that fault. `node-agent show` has the next step.",
}


def reset(agent: Agent, address: PciAddress) -> Outcome:
    """Raise if the card may not be reset now. Once that has begun, the outcome tells the rest."""
    card, wiring = look_first(agent, address)
    result, ladder = Outcome.start(agent, card.address), methods.for_repair(wiring)
    if wiring.is_present and (why := methods.why_no_bus_reset(wiring)):
        result.warnings.append(f"{card.address} gets no bus reset. {why}.")
    if agent.dry_run:
        later = [("reset", f"by {each}, if that is not enough") for each in ladder[1:]]
        result.foretell([("reset", f"by {ladder[0]}"), *later])
        return result
    with claiming(agent, card.address, "It is being reset", result) as claim:
        attempt = Attempt(time.time(), claim.boot, repairs.reasons_of(claim.card))
        if agent.is_service and advice.for_card(claim.card) is not Advice.RESET:
            claim.after_failure(None)  # A command has got there first.
            return result
        _note(agent, card, attempt)
        _climb(claim, ladder, result)
        _note(agent, card, replace(attempt, passed=result.passed))
    return result


def finish(agent: Agent, address: PciAddress) -> None:
    """Restore a card whose reset was cut short. It is then cleaned or repaired as any other."""
    look_first(agent, address)
    with claiming(agent, address, "It is being restored", Outcome.start(agent, address)) as claim:
        if claim.setup:
            claim.after_failure(None)
            message = claim.stays_fenced_for or "It was restored after a reset that was cut short."
            agent.part(Recorder).add(address, Kind.RESET, message)


def give_up(agent: Agent, card: Card, step: Advice, why: str) -> None:
    """Add a fault that says what a person must do, in place of another repair."""
    now, boot = time.time(), agent.snapshot().host.signals.boot
    _note(agent, card, Attempt(now, boot, repairs.reasons_of(card), passed=False))
    change = on_card(card.address, lambda each: repairs.given_up(each, step, why, now))
    agent.scan(change, anew=False, save=True)


def _note(agent: Agent, card: Card, attempt: Attempt) -> None:
    def change(record: CardRecord) -> CardRecord:
        others = [each for each in record.attempts if each.time != attempt.time]
        return replace(record, attempts=repairs.recent([*others, attempt], attempt.time))

    if attempt.faults:
        remember(agent, card, change)


def _climb(claim: Claim, ladder: Sequence[Method], result: Outcome) -> None:
    agent, before, error, left = claim.agent, claim.probe.before(), None, None
    for method in ladder:
        result.checks, result.method, error = [], str(method), None
        try:
            left = _try(claim, method, before, result)
        except AgentError as failure:
            result.check(
                "restore" if result.checks else "reset", Result.FAIL, str(error := failure)
            )
        failed = checks.failures(result.checks)
        end = f"has failed. {failed}" if failed else "has passed its checks."
        result.message = f"The reset of {claim.address} by {method} {end}"
        result.record(agent, Kind.RESET)
        if not failed or left in _LAST_WORDS or (error and error.reason in _ENDS_THE_CLIMB):
            break
        result.warnings += [result.message] if method != ladder[-1] else []
    claim.after_failure(error)
    result.passed = not failed
    if result.passed:
        # The service leaves the hold-down to run. A person has been watching.
        if not agent.is_service:
            claim.at_the_end = lambda card: repairs.without_hold_down(card, time.time())
    elif error and error.reason in _NOT_THE_CARDS_FAULT:
        result.fail(error)
    elif left in _LAST_WORDS:
        result.fail(Refused("FaultRemains", result.message, ""))
    else:
        why = f"A reset has not brought it back ({failed.partition(':')[0]})"
        claim.at_the_end = lambda card: repairs.given_up(card, Advice.REBOOT, why, time.time())
        if not agent.settings.health.rules.enforce:
            claim.stays_fenced_for = claim.stays_fenced_for or f"{why}, so reboot the host"
        remedy = "Reboot the host. If the fault comes back, replace the card."
        result.fail(Refused("ResetFailed", result.message, remedy))


def _try(claim: Claim, method: Method, before: Reading, result: Outcome) -> Advice | None:
    """Take one step. If the card has come back, return what its remaining faults call for."""
    agent, setup = claim.agent, claim.begin()
    claim.device.detach()
    claim.device.reset(method, setup)
    result.check("reset", Result.PASS, f"It was reset by {method}.")
    found = judge(claim, before, method, claim.record.rom)
    # Only a cleaning asks for cleared memory and an unchanged ROM.
    result.checks += (each for each in found if each.name not in ("memory_cleared", "rom"))
    if checks.failures(result.checks):
        return None
    # The faults go before the driver returns, so that one that it logs anew is seen as such.
    agent.scan(on_card(claim.address, repairs.without_cured_faults), anew=False, save=True)
    claim.restore()
    verdict = agent.scan(anew=False, save=True).health.gpus[claim.address]
    if left := advice.for_card(card_at(agent, claim.address)):
        words = _LAST_WORDS.get(left, "The fault is back.")
        result.check("health", Result.FAIL, f"{verdict.message} {words}")
    else:
        result.check("health", Result.PASS, "It has no fault that makes it Unhealthy.")
    return left
