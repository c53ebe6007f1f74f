"""Judges a card by what is read from it before and after a reset."""

import struct
from collections.abc import Iterable

from node_agent.features.cleaning.model import Baseline, Method, Reading, Unread
from node_agent.features.cleaning.policy import nvidia_flags
from node_agent.model import signals
from node_agent.model.check import Check, Result
from node_agent.model.history import Card
from node_agent.model.text import listed

_Outcome = tuple[Result, str]

_OF_IDENTITY = ("ids", "config_space", "rom")
_FIRST_RETRY = 10
_LONGEST_RETRY = 3600
_NO_ANSWER = {0xFFFFFFFF: "all ones", 0xFFFF0001: "not ready"}
_BAR0 = slice(0x10, 0x14)
# The kernel and drivers change the rest of the header, and a rescan may move the BARs.
_FIXED_FIELDS = {
    "revision": slice(0x08, 0x09),
    "class": slice(0x09, 0x0C),
    "header type": slice(0x0E, 0x0F),
    "subsystem": slice(0x2C, 0x30),
}


def after_reset(
    card: Card, before: Reading, after: Reading, baseline: Baseline, method: Method | None
) -> list[Check]:
    if not answers(after):
        baseline = Baseline()  # That it does not answer says it all.
    found = [
        ("ids", _ids(card, after)),
        ("config_space", _config_space(before, after)),
        ("link_width", _link(max(before.link_width or 0, card.widest_link or 0), after)),
        ("aer", _errors(before, after)),
        ("rom", _rom(baseline.rom, after)),
        *nvidia_flags.judge(card.id, after.registers, method, baseline.settings),
    ]
    return [Check(name, card.address, *outcome) for name, outcome in found]


def failed(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.result is Result.FAIL]


def failures(checks: Iterable[Check]) -> str:
    """Return the failed checks in one text, which is empty if there are none."""
    return " ".join(f"{check.name}: {check.message}" for check in failed(checks))


def retry_delay(checks: Iterable[Check], has_answered: bool, failures_so_far: int) -> float | None:
    """Return the seconds until the next cleaning, or None if the card is no longer what it was."""
    names = {check.name for check in failed(checks)}
    if has_answered and names.intersection(_OF_IDENTITY):
        return None
    if has_answered and "settings" in names and "command" not in names:
        return None  # Only the site's command could have set them back.
    return float(min(_FIRST_RETRY * 2 ** min(failures_so_far, 20), _LONGEST_RETRY))


def answers(reading: Reading) -> bool:
    return isinstance(reading.header, bytes) and _first_word(reading.header) not in _NO_ANSWER


def _first_word(header: bytes) -> int:
    return int.from_bytes(header[:4], "little")


def _ids(card: Card, after: Reading) -> _Outcome:
    if isinstance(after.header, Unread):
        return Result.FAIL, f"{after.header.why}."
    if state := _NO_ANSWER.get(_first_word(after.header)):
        return Result.FAIL, f"It does not answer: its config space reads {state}."
    found = "{:04x}:{:04x}".format(*struct.unpack("<HH", after.header[:4]))
    if found != str(card.id):
        return Result.FAIL, f"It says that it is {found}, and was {card.id}."
    return Result.PASS, f"It answers as {found}."


def _config_space(before: Reading, after: Reading) -> _Outcome:
    if not answers(after):
        return Result.SKIP, "It did not answer after the reset."
    if not answers(before):
        return Result.SKIP, "It did not answer before the reset."
    assert isinstance(before.header, bytes)
    assert isinstance(after.header, bytes)
    old = before.header
    new = after.header
    unset = (bytes(4), b"\xff" * 4)
    if changed := [name for name, field in _FIXED_FIELDS.items() if old[field] != new[field]]:
        return Result.FAIL, f"Its {listed(changed)} has changed."
    if new[_BAR0] in unset and old[_BAR0] not in unset:
        return Result.FAIL, "It has lost the address of BAR0."
    return Result.PASS, "Its header is as before."


def _link(expected: int, after: Reading) -> _Outcome:
    if not after.link_width:
        return Result.SKIP, "The kernel shows no link width."
    if after.link_width < expected:
        return Result.FAIL, f"Its link is x{after.link_width}, and was x{expected}."
    return Result.PASS, f"Its link is x{after.link_width}."


def _errors(before: Reading, after: Reading) -> _Outcome:
    """A port corrects a few errors whenever its link comes up again, so those do not count."""
    if not after.errors:
        return Result.SKIP, "The kernel counts no PCIe errors for it."
    risen = [
        f"{count - before.errors[place, severity]} {severity} at the {place}"
        for (place, severity), count in after.errors.items()
        if count > before.errors.get((place, severity), count)
        and (place == "card" or severity != signals.CORRECTABLE)
    ]
    if risen:
        return Result.FAIL, f"There are new PCIe errors: {listed(risen)}."
    return Result.PASS, "There is no new PCIe error."


def _rom(first: str | None, after: Reading) -> _Outcome:
    remedy = "If its firmware was updated on purpose, add --accept-rom."
    if isinstance(after.rom, Unread):
        if first and not after.rom.is_forbidden:
            return Result.FAIL, f"{after.rom.why}. Its hash was {first[:16]}. {remedy}"
        return Result.SKIP, f"{after.rom.why}."
    if not first:
        return Result.SKIP, f"No earlier hash is known. It is {after.rom[:16]} from now on."
    if after.rom != first:
        return Result.FAIL, f"Its hash is {after.rom[:16]}, and was {first[:16]}. {remedy}"
    return Result.PASS, f"Its hash is still {first[:16]}."
