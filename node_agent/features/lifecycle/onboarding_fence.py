"""Keeps a card out of scheduling from the start of the operator's onboarding until it has passed.

The operator enables the host before its own tests end, so tenants could land on an untested card.
"""

import time
from collections.abc import Sequence

from node_agent.agent import work
from node_agent.agent.agent import Agent
from node_agent.features.lifecycle import conditions
from node_agent.features.lifecycle.model import Check, Result
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import manual

SOURCE = "onboarding"

_NOT_YET = "It has not passed its onboarding checks yet"


def fenced(snapshot: Snapshot) -> list[PciAddress]:
    return [address for address, card in snapshot.usage.cards.items() if SOURCE in card.fences]


def follow(agent: Agent, onboarding: str | None, again: bool = False) -> None:
    """Fence the cards that are new to this onboarding, or all `again`. Without one, lift all."""
    snapshot, lifecycle = agent.snapshot(), agent.store.read().lifecycle
    if onboarding is None:
        if lifted := dict.fromkeys(fenced(snapshot)):
            agent.scan(
                lambda s, _: manual.set_work(s.history, SOURCE, lifted, 0), anew=False, save=True
            )
        return
    known = lifecycle.fenced_cards if lifecycle.fenced_for == onboarding else None
    if known is None and lifecycle.onboarding == onboarding and not again:
        return  # It has passed under a release that had no such fence.
    cards = frozenset(snapshot.health.gpus)
    if not (new := cards if again else cards - (known or frozenset())) and known is not None:
        return
    with agent.store.update(urgent=True) as state:
        state.history = manual.set_work(
            state.history, SOURCE, dict.fromkeys(new, _NOT_YET), time.time()
        )
        state.lifecycle.fenced_for, state.lifecycle.fenced_cards = onboarding, cards
        # An earlier pass must not open the operator's gate.
        state.lifecycle.onboarding = None
        state.lifecycle.verdicts[conditions.ONBOARDED] = Verdict(
            False, "Checking", "The checks are running."
        )
    agent.scan(anew=False, save=True)


def settle(agent: Agent, checks: Sequence[Check]) -> list[str]:
    """Lift the fence of each card that has passed, and give the others their reason.

    A failure of the host as a whole holds all its cards. Return the pass's errors.
    """
    snapshot, reasons = agent.snapshot(), dict[PciAddress, str | None]()
    for address, gpu in snapshot.health.gpus.items():
        failed = (c for c in checks if c.result is Result.FAIL and c.device in (address, None))
        first, is_fenced = next(failed, None), address in fenced(snapshot)
        reason = f"It has failed the onboarding check {first.name}" if first else None
        is_told = bool(reason and gpu.fence and reason in gpu.fence.reason)
        if is_fenced and not is_told:
            reasons[address] = reason
    errors = work.set_fences(agent, SOURCE, reasons).errors if reasons else []
    return [each.message for each in errors]
