"""What each NVIDIA Xid means for the card, going by the action that NVIDIA's catalogue advises."""

from dataclasses import dataclass

from node_agent.model.gpu import Health
from node_agent.model.health import HealthRules
from node_agent.model.history import Lasts
from node_agent.model.signals import LogEntry


@dataclass(frozen=True, slots=True)
class Meaning:
    """The fault that an Xid causes."""

    health: Health
    lasts: Lasts
    text: str


_RECOVERY_ACTION = 154
_NVLINK_5 = range(144, 151)

# The catalogue advises restarting the application, or nothing. A tenant can cause these.
_HARMLESS = frozenset(
    {
        *(8, 11, 13, 25, 31, 32, 37, 39, 40, 41, 43, 44, 45, 60, 66, 67, 68, 69, 70, 71, 72),
        *(75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, *range(96, 108), *range(126, 136)),
        *(137, 139, 141, 151, 152, 153, 162, _RECOVERY_ACTION),
    }
)
_SUSPECT = {
    38: "a firmware error",
    63: "a memory row was remapped",
    78: "a vGPU did not start",
    92: "a high rate of single-bit ECC errors",
    93: "the InfoROM is wearing out",
    94: "a contained memory error",
    109: "a context switch timed out",  # Applications cause it too, so it fences nothing.
    121: "a corrected chip-to-chip error",
}
_NEEDS_RESET = {
    46: "it stopped processing",
    62: "its micro-controller halted",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its GSP timed out",
    120: "a GSP error",
    136: "link training failed",
    143: "it did not initialise",
    155: "an NVLink went down",
    156: "a resource was retired",
    158: "a fatal timeout",
    167: "a fatal PCIe timeout",
    169: "its micro-controller halted",
}
_NEEDS_SERVICE = {
    48: "a double-bit ECC error",
    54: "its auxiliary power is not connected",
    64: "a memory row could not be remapped",
    140: "an unrecovered ECC error",
    171: "an uncorrectable DRAM error",
    172: "an uncorrectable SRAM error",
}


def meaning(entry: LogEntry, rules: HealthRules) -> Meaning | None:
    """Return the fault that the Xid causes, or None if it is harmless or ignored."""
    xid = entry.xid
    if xid in rules.ignored_xids:
        return None
    if xid in _NEEDS_SERVICE:
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_UNFENCE, _NEEDS_SERVICE[xid])
    if xid in _NEEDS_RESET or xid in rules.unhealthy_xids:
        text = _NEEDS_RESET.get(xid) or _SUSPECT.get(xid, "listed in [health] unhealthy_xids")
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, text)
    if xid in _NVLINK_5 and entry.detail == "Fatal":
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, "a fatal NVLink error")
    if xid in _HARMLESS:
        return None
    text = "an NVLink error" if xid in _NVLINK_5 else _SUSPECT.get(xid, "of unknown weight")
    return Meaning(Health.DEGRADED, Lasts.UNTIL_QUIET, text)


def announces_recovery(entry: LogEntry) -> bool:
    """Whether the driver says that the card needs no further recovery action."""
    return entry.xid == _RECOVERY_ACTION and entry.detail == "None"
