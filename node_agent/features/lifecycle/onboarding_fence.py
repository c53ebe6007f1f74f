"""Keeps a card out of scheduling from the start of the operator's onboarding until it has passed.

The operator enables the host before its own tests end, so tenants could land on an untested card.
"""

import time
from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.features.lifecycle.model import TESTING
from node_agent.features.lifecycle.settings import FENCE_SOURCE
from node_agent.model.check import Check, Result
from node_agent.model.hypervisor import ONBOARDED
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.policy.health import manual

_NOT_YET = "It has not passed its onboarding checks yet"


def fenced(agent: Agent) -> list[PciAddress]:
    cards = agent.scanner.state.history.cards
    return [card.address for card in cards if FENCE_SOURCE in card.fences]


def follow(agent: Agent, onboarding: str | None, again: bool = False) -> None:
    """Fence the cards that are new to this onboarding, or all `again`. Without one, lift all."""
    if onboarding is None:
        if cards := fenced(agent):
            agent.tasks.set_fences(TESTING, dict.fromkeys(cards), Changes.none(agent.dry_run))
        return
    lifecycle = agent.store.read().lifecycle
    is_followed = lifecycle.fenced_for == onboarding
    if lifecycle.onboarding == onboarding and not (is_followed or again):
        return  # It has passed under a release that had no such fence.
    present = frozenset(agent.snapshot().health.gpus)
    new = present - lifecycle.fenced_cards if is_followed and not again else present
    if is_followed and not new:
        return
    with agent.store.update(urgent=True) as state:
        reasons = dict.fromkeys(new, _NOT_YET)
        state.history = manual.set_fences(state.history, FENCE_SOURCE, reasons, time.time())
        state.lifecycle.fenced_for = onboarding
        state.lifecycle.fenced_cards = present
        # An earlier pass must not open the operator's gate.
        state.lifecycle.onboarding = None
        state.lifecycle.verdicts[ONBOARDED] = Verdict(False, "Checking", "The checks are running.")
    agent.scanner.scan(anew=False, save=True)


def settle(agent: Agent, checks: Sequence[Check], result: Changes) -> None:
    """Lift the fence of each card that has passed, and give the others their reason.

    A failure of the host as a whole holds all its cards.
    """
    failures = [check for check in checks if check.result is Result.FAIL]
    reasons: dict[PciAddress, str | None] = {}
    for address in fenced(agent):
        first = next((check for check in failures if check.device in (address, None)), None)
        reason = f"It has failed the onboarding check {first.name}" if first else None
        if reason != agent.scanner.card(address).fences[FENCE_SOURCE].reason:
            reasons[address] = reason
    if reasons:
        agent.tasks.set_fences(TESTING, reasons, result)
