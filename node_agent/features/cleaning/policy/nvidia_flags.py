"""What NVIDIA's cards say in BAR0: that they have booted and cleared their memory, and how they
are set. The settings outlast a reset, which also applies any that a tenant has left pending.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from node_agent.features.cleaning.model import MIG_MODE, Level, Method, Register, Unread
from node_agent.features.cleaning.policy.methods import is_among
from node_agent.model.check import Result
from node_agent.model.pci import PciId
from node_agent.policy.catalogue import NVIDIA

Words = Mapping[int, int]
"""The words that were read, by their offset."""
Outcome = tuple[Result, str]

_CHIP = Register(0)
_DEAD = (0xFFFFFFFF, 0xBADF0200, 0xBAD00200)
_CLEARED = Register(0x100B20, 1, 5)
_CLEARED_ON_BLACKWELL = Register(0x8A004C, 1, 5)


@dataclass(frozen=True, slots=True)
class Setting:
    """Some bits of one word, and the name of each of their values."""

    name: str
    offset: int
    lowest_bit: int = 0
    values: tuple[str, ...] = ("off", "on")

    def read(self, words: Words) -> str | None:
        word = words[self.offset]
        return (
            None if _is_error(word) else self.values[(word >> self.lowest_bit) % len(self.values)]
        )


def _confidential_mode(offset: int) -> Setting:
    return Setting("confidential mode", offset, 0, ("off", "on", "invalid", "devtools"))


_ECC = Setting("ECC", 0x9A0470)
_MIG = Setting(MIG_MODE, 0x1404, 15)
_PROTECTED_PCIE = Setting("protected PCIe", 0x1182CC, 5)


@dataclass(frozen=True, slots=True)
class Flags:
    """The registers of one generation."""

    booted: Register
    cleared: Register
    recovery: Register | None = None
    recovery_bits: int = 0
    """The bits of which any says that the firmware is in recovery."""
    is_blocked_at_first: bool = False
    modes: tuple[Setting, ...] = ()
    """The settings that, while on, wall off most of BAR0."""
    others: tuple[Setting, ...] = (_ECC,)

    @property
    def registers(self) -> list[Register]:
        """Return them in the order of reading. A setting is final once the memory is cleared."""
        offsets = dict.fromkeys(setting.offset for setting in (*self.modes, *self.others))
        recovery = [self.recovery] if self.recovery else []
        return [self.booted, self.cleared, *recovery, *map(Register, offsets), _CHIP]


def _blackwell(booted_at: int) -> Flags:
    return Flags(
        booted=Register(booted_at, 0xFF, 10),
        cleared=_CLEARED_ON_BLACKWELL,
        recovery=Register(0x8AA128),
        recovery_bits=0xFE,
        is_blocked_at_first=True,
        modes=(_confidential_mode(0x590),),
    )


_HOPPER = Flags(
    booted=Register(0x200BC, 0xFF, 5),
    cleared=_CLEARED,
    recovery=Register(0x20120),
    recovery_bits=1 << 30,
    modes=(_confidential_mode(0x1182CC), _PROTECTED_PCIE),
)
_BOOTED_UNTIL_ADA = Register(0x118234, 0x3FF, 5)
_GENERATIONS = (
    (((0x22F0, 0x237F),), _HOPPER),
    (((0x2080, 0x20FF),), Flags(_BOOTED_UNTIL_ADA, _CLEARED, others=(_ECC, _MIG))),
    (((0x1E00, 0x28FF),), Flags(_BOOTED_UNTIL_ADA, _CLEARED)),
    (((0x2900, 0x29FF), (0x3180, 0x327F)), _blackwell(0x200BC)),
    (((0x2B80, 0x2C7F), (0x2D00, 0x2DFF), (0x2F00, 0x2F7F)), _blackwell(0xAD00BC)),
)


def of(pci_id: PciId) -> Flags | None:
    return next((flags for ids, flags in _GENERATIONS if is_among(pci_id, NVIDIA, ids)), None)


def settings(pci_id: PciId, words: Words | Unread) -> dict[str, str]:
    """Return the settings that the card shows by now, by name."""
    flags = of(pci_id)
    if flags is None or isinstance(words, Unread) or _booted(flags, words)[0] is Result.FAIL:
        return {}
    shown = list(flags.modes)
    if not _walling_mode(flags, words) and words[flags.cleared.offset] == flags.cleared.wanted:
        shown += flags.others
    return {setting.name: value for setting in shown if (value := setting.read(words))}


def judge(
    pci_id: PciId, words: Words | Unread, method: Method | None, before: Mapping[str, str]
) -> Iterator[tuple[str, Outcome]]:
    """Yield each check's name and outcome. `before` are the settings before the first tenant."""
    flags = of(pci_id)
    if flags is None:
        words = Unread("Only NVIDIA's cards from Turing on are known to show this")
    if flags is None or isinstance(words, Unread):
        assert isinstance(words, Unread)
        skipped = Result.SKIP, f"{words.why}."
        yield "booted", skipped
        yield "memory_cleared", skipped
        is_lost = bool(before) and not words.is_forbidden
        yield (
            "settings",
            (Result.FAIL, f"{words.why}. Its settings could be read before.")
            if is_lost
            else skipped,
        )
        return
    booted = _booted(flags, words)
    cleared = _memory_cleared(flags, words, method)
    yield "booted", booted
    yield "memory_cleared", cleared
    is_final = Result.FAIL not in (booted[0], cleared[0])
    yield (
        "settings",
        compare(settings(pci_id, words), before, is_final and not _walling_mode(flags, words)),
    )


def compare(now: Mapping[str, str], before: Mapping[str, str], shows_all: bool) -> Outcome:
    """Judge the settings. With `shows_all`, the card has no reason to hide one that it showed."""
    differing = [
        f"{name} is {now.get(name, 'unreadable')}, and was {value}"
        for name, value in before.items()
        if now.get(name) != value and (shows_all or name in now)
    ]
    if differing:
        remedy = "Set it back with NVIDIA's gpu-admin-tools, or add --accept-settings."
        return Result.FAIL, f"Its {'; its '.join(differing)}. {remedy}"
    summary = ", ".join(f"{name} {value}" for name, value in now.items())
    if not now:
        return Result.SKIP, "It does not show its settings."
    if before.keys().isdisjoint(now):
        return Result.SKIP, f"No earlier settings are known. They are {summary} from now on."
    return Result.PASS, f"It still has {summary}."


def _is_error(word: int) -> bool:
    """Whether this is the card's way of refusing a read, and so no value."""
    return word == 0xFFFFFFFF or word >> 16 in (0xBADF, 0xBAD0)


def _walling_mode(flags: Flags, words: Words) -> str | None:
    return next((mode.name for mode in flags.modes if mode.read(words) == "on"), None)


def _booted(flags: Flags, words: Words) -> Outcome:
    booted = words[flags.booted.offset]
    recovery = words[flags.recovery.offset] if flags.recovery else 0
    if (chip := words[_CHIP.offset]) in _DEAD:
        return Result.FAIL, f"BAR0 starts with {chip:#x}, as on a dead card."
    if recovery & flags.recovery_bits and not _is_error(recovery):
        return Result.FAIL, "Its firmware is in recovery mode."
    if _is_error(booted):
        return Result.FAIL, f"It refuses to show its boot flag ({booted:#x})."
    if booted != flags.booted.wanted:
        return Result.FAIL, f"Its boot flag reads {booted:#x}, so it has not booted."
    return Result.PASS, "Its boot flag is set."


def _memory_cleared(flags: Flags, words: Words, method: Method | None) -> Outcome:
    cleared = words[flags.cleared.offset]
    if mode := _walling_mode(flags, words):
        return Result.SKIP, f"Its {mode} is on, which hides the memory-cleared flag."
    if _is_error(cleared):
        return Result.FAIL, f"It refuses to show its memory-cleared flag ({cleared:#x})."
    if cleared != flags.cleared.wanted:
        return Result.FAIL, f"Its memory-cleared flag reads {cleared:#x}, not 1."
    if method and method.level is Level.BUS:
        return Result.PASS, "Its memory-cleared flag is set."
    return (
        Result.PASS,
        "Its memory-cleared flag is set. NVIDIA relies on that only after a bus reset.",
    )
