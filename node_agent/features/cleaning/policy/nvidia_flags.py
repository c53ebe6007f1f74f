"""Where NVIDIA's cards say in BAR0 that they have booted, and have cleared their memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from node_agent.features.cleaning.model import Level, Method, Register, Unread
from node_agent.features.cleaning.policy.methods import is_among
from node_agent.model.check import Result
from node_agent.model.pci import PciId
from node_agent.policy.catalogue import NVIDIA

_CHIP = Register(0)
_DEAD = (0xFFFFFFFF, 0xBADF0200, 0xBAD00200)
_CLEARED = Register(0x100B20, 1, 5)
_CLEARED_ON_BLACKWELL = Register(0x8A004C, 1, 5)


@dataclass(frozen=True, slots=True)
class Flags:
    """The registers of one generation."""

    booted: Register
    cleared: Register
    recovery: Register | None = None
    recovery_bits: int = 0
    """The bits of which any says that the firmware is in recovery."""
    is_blocked_at_first: bool = False

    @property
    def registers(self) -> list[Register]:
        return [self.booted, self.cleared, *filter(None, [self.recovery]), _CHIP]


def _blackwell(booted_at: int) -> Flags:
    return Flags(
        Register(booted_at, 0xFF, 10), _CLEARED_ON_BLACKWELL, Register(0x8AA128), 0xFE, True
    )


_GENERATIONS = (
    (((0x22F0, 0x237F),), Flags(Register(0x200BC, 0xFF, 5), _CLEARED, Register(0x20120), 1 << 30)),
    (((0x1E00, 0x28FF),), Flags(Register(0x118234, 0x3FF, 5), _CLEARED)),
    (((0x2900, 0x29FF), (0x3180, 0x327F)), _blackwell(0x200BC)),
    (((0x2B80, 0x2C7F), (0x2D00, 0x2DFF), (0x2F00, 0x2F7F)), _blackwell(0xAD00BC)),
)


def of(pci_id: PciId) -> Flags | None:
    return next((flags for ids, flags in _GENERATIONS if is_among(pci_id, NVIDIA, ids)), None)


def judge(
    pci_id: PciId, words: Mapping[int, int] | Unread, method: Method | None
) -> Iterator[tuple[str, Result, str]]:
    """Yield the name, the result and the message of both checks."""
    flags = of(pci_id)
    if flags is None or isinstance(words, Unread):
        why = "Only NVIDIA's cards from Turing on are known to have this flag"
        why = words.why if flags and isinstance(words, Unread) else why
        yield from ((name, Result.SKIP, f"{why}.") for name in ("booted", "memory_cleared"))
        return
    booted, cleared = words[flags.booted.offset], words[flags.cleared.offset]
    if (chip := words[_CHIP.offset]) in _DEAD:
        yield "booted", Result.FAIL, f"BAR0 starts with {chip:#x}, as on a dead card."
    elif flags.recovery and words[flags.recovery.offset] & flags.recovery_bits:
        yield "booted", Result.FAIL, "Its firmware is in recovery mode."
    elif booted != flags.booted.wanted:
        yield "booted", Result.FAIL, f"Its boot flag reads {booted:#x}, so it has not booted."
    else:
        yield "booted", Result.PASS, "Its boot flag is set."
    if cleared != flags.cleared.wanted:
        yield "memory_cleared", Result.FAIL, f"Its memory-cleared flag reads {cleared:#x}, not 1."
    elif method and method.level is Level.BUS:
        yield "memory_cleared", Result.PASS, "Its memory-cleared flag is set."
    else:
        message = "Its memory-cleared flag is set. NVIDIA relies on that only after a bus reset."
        yield "memory_cleared", Result.PASS, message
