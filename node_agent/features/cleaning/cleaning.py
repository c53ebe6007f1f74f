"""Cleans one card: reset it, check it, run the site's command, and release it."""

import time
from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.control import programs
from node_agent.features.cleaning.claim import Claim, card_at, claiming, on_card
from node_agent.features.cleaning.model import Method, Setup, Wiring
from node_agent.features.cleaning.outcome import Outcome, judge, look_first
from node_agent.features.cleaning.policy import checks, methods
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.features.history.model import Kind
from node_agent.features.lifecycle.model import Result
from node_agent.model.errors import AgentError, Refused
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.text import one_line
from node_agent.model.usage import HolderKind, Holding, Topic
from node_agent.model.use import ProviderMark, Stage, Use
from node_agent.policy import reuse, usage

_ROUNDS = 3
_OUTPUT_BYTES, _OUTPUT_LINES = 8192, 40


def clean(agent: Agent, address: PciAddress, accept_rom: bool = False) -> Outcome:
    """Raise if the card may not be reset now. Once that has begun, the outcome tells the rest."""
    for _ in range(_ROUNDS):
        card, wiring = look_first(agent, address)
        result, ways = Outcome.start(agent, card.address), _ways(agent, card, wiring)
        if agent.dry_run:
            command = agent.settings.of(CleaningOptions).command
            steps = [("reset", f"by {ways[0]}")] if ways else []
            result.foretell([*steps, *([("check", f"with {command[0]}")] if command else [])])
            return result
        with claiming(agent, card.address, "It is being cleaned", result) as claim:
            if agent.is_service and not (claim.card.use and claim.card.use.stage is Stage.WAITING):
                claim.after_failure(None)  # A command has got there first.
                return result
            if _Round(claim, result, accept_rom).run(ways):
                return result
    cause = f"{address} or its provider has changed during each of {_ROUNDS} cleanings"
    raise Refused("KeepsChanging", cause, "Find what writes to its provider.")


def read_first_rom(agent: Agent, address: PciAddress) -> None:
    """Note the ROM's hash before any tenant has had the card."""
    look_first(agent, address)
    with claiming(agent, address, "Its ROM is being read", Outcome.start(agent, address)) as claim:
        rom = claim.probe.rom()
        claim.remember(lambda record: replace(record, rom=rom if isinstance(rom, str) else ""))


def _ways(agent: Agent, card: Card, wiring: Wiring) -> list[Method]:
    """Return no method for a card that cannot be reset, if the host has rebooted since its use."""
    if not wiring.is_present:
        remedy = f"Try `node-agent reset {card.address}`."
        raise Refused("DeviceGone", f"{card.address} is gone from the PCI bus", remedy)
    try:
        return methods.for_cleaning(wiring)
    except Refused:
        last, now = card.use.boot if card.use else None, agent.snapshot().host.signals.boot
        if last and now and last != now:
            return []
        raise


class _Round:
    """One cleaning of a card that has been claimed."""

    def __init__(self, claim: Claim, result: Outcome, accept_rom: bool) -> None:
        self._claim, self._agent, self._result = claim, claim.agent, result
        self._first_rom = None if accept_rom else claim.record.rom
        provider = reuse.pci_providers(claim.snapshot).get(claim.address)
        self._mark = ProviderMark.of(provider) if provider else None
        self._printed: list[str] = []

    def run(self, ways: Sequence[Method]) -> bool:
        """Return False if the card may have been used meanwhile, and must be cleaned again."""
        claim, result = self._claim, self._result
        begun = self._make_dirty()
        try:
            self._reset_and_check(ways)
            if not checks.failures(result.checks):
                claim.restore()
                self._run_command()
            claim.after_failure(None)
        except AgentError as error:
            result.check("restore" if result.method else "reset", Result.FAIL, str(error))
            claim.after_failure(error)
        how = f"reset by {result.method}" if result.method else "not reset"
        if failed := checks.failures(result.checks):
            result.message = f"{claim.address} was {how}, and has failed its cleaning. {failed}"
            result.fail(Refused("CleaningFailed", result.message, "It is not offered."))
            outcome = replace(begun, stage=Stage.FAILED, since=time.time(), note=one_line(failed))
        elif self._may_have_been_used(begun):
            result.message = f"{claim.address} was {how}, but may have been used meanwhile."
            result.record(self._agent, Kind.CLEANING, self._printed)
            return False
        else:
            result.message = f"{claim.address} was {how}, and has passed its checks."
            result.passed, outcome = True, Use(idle_as=self._mark)
        claim.at_the_end = lambda c: reuse.with_use(c, outcome) if _is_still(c, begun) else c
        result.record(self._agent, Kind.CLEANING, self._printed)
        return True

    def _make_dirty(self) -> Use:
        """Record the intent, so that a crash leaves the card to be cleaned again."""
        earlier = self._claim.card.use or Use()
        since = earlier.since if earlier.stage is Stage.WAITING else time.time()
        boot = earlier.boot if earlier.is_dirty else self._claim.boot
        use = Use(Stage.WAITING, since, earlier.guests, boot, idle_as=self._mark)
        if use != earlier:
            change = on_card(self._claim.address, lambda card: reuse.with_use(card, use))
            self._agent.scan(change, anew=False, save=True)
        return use

    def _reset_and_check(self, ways: Sequence[Method]) -> None:
        claim, result = self._claim, self._result
        setup, before = claim.begin(), claim.probe.before()
        claim.device.detach()
        method = self._reset(ways, setup) if ways else None
        if method is None:
            result.method = "a reboot"
            result.check("reset", Result.SKIP, "It cannot be reset, but the host has rebooted.")
        result.checks += judge(claim, before, method, self._first_rom)

    def _reset(self, ways: Sequence[Method], setup: Setup) -> Method:
        """Use the first method that the kernel accepts."""
        refused = ""
        for method in ways:
            try:
                self._claim.device.reset(method, setup)
            except Refused as error:
                if error.reason != Reason.DEVICE_REFUSED or method == ways[-1]:
                    raise
                refused += f" The kernel has refused {method}."
                continue
            self._result.method = str(method)
            self._result.check("reset", Result.PASS, f"It was reset by {method}.{refused}")
            break
        return method

    def _run_command(self) -> None:
        options, result = self._agent.settings.of(CleaningOptions), self._result
        if not options.command:
            result.check("command", Result.SKIP, "[cleaning] command is not set.")
            return
        command = [
            *options.command,
            str(self._claim.address),
            self._mark.uuid if self._mark else "",
        ]
        try:
            output = programs.run(command, options.timeout, _OUTPUT_BYTES, [self._claim.lock])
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

    def _may_have_been_used(self, begun: Use) -> bool:
        agent, address, mark = self._agent, self._claim.address, self._mark
        found = agent.reread(holders=True).usage
        asker = usage.Asker(
            resets=True, does_without=frozenset({Topic.ALLOCATIONS}), ignores=_is_no_tenant
        )
        return (
            bool(usage.why_not_reconfigure(found, usage.Unit((address,)), asker))
            or not _is_still(card_at(agent, address), begun)
            or bool(mark and agent.activity_of(mark.uuid) != (mark.generation, False))
        )


def _is_no_tenant(holding: Holding) -> bool:
    """Allocations are asked for apart, and the site's command may leave a process on the card."""
    return holding.holder.kind in (HolderKind.ALLOCATION, HolderKind.PROCESS)


def _is_still(card: Card, begun: Use) -> bool:
    return bool(card.use and (card.use.stage, card.use.since) == (begun.stage, begun.since))
