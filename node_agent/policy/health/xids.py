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
    is_site_rule: bool = False


REBOOT = "a reboot"
"""The last words of a fault that a reset will not cure."""

_RECOVERY_ACTION = 154
_NVLINK_5 = range(144, 151)

# The catalogue advises restarting the application or the guest. A tenant can cause these.
_OF_APPLICATIONS = (
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 45, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80),
    *(82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139, 151),
)
_TO_IGNORE = (
    *(14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157),
    *(160, 161, 162),
)
_NEEDS_RESET = {
    46: "it stopped processing",
    62: "its micro-controller halted",
    74: "an NVLink error",
    79: f"it fell off the bus, and the host needs {REBOOT}",
    95: "an uncontained memory error",
    109: "a context switch timed out",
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
# These speak of the card's memory or its power, which a reset does not mend.
_NEEDS_SERVICE = {
    48: "a double-bit ECC error",
    54: "its auxiliary power is not connected",
    64: "a memory row could not be remapped",
    140: "an unrecovered ECC error",
    171: "an uncorrectable DRAM error",
    172: "an uncorrectable SRAM error",
}
_SUSPECT = {
    78: "a vGPU did not start, which asks for newer software",
    **dict.fromkeys(_NVLINK_5, "an NVLink error"),
}
# Xid 154's labels vary between drivers, so its actions go by number. The others ask for a reset.
_NO_ACTION = 0
_REBOOTS = (2, 7)
_ACTIONS_FOR_PEERS = {3: "to drain peer traffic", 5: "to recover the IMEX domain"}

_FATAL_TO_FABRIC = frozenset({10003, 12020, 22003, 22011, *range(23001, 23018)})


def meaning(entry: LogEntry, rules: HealthRules) -> Meaning | None:
    """Return the fault that the Xid causes, or None if it is harmless or ignored."""
    if entry.xid in rules.ignored_xids:
        return None
    found = _in_catalogue(entry)
    if entry.xid in rules.unhealthy_xids and not (found and found.health is Health.UNHEALTHY):
        text = "listed in [health] unhealthy_xids"
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, text, is_site_rule=True)
    return found


def announces_recovery(entry: LogEntry) -> bool:
    """Whether the driver says that the card needs no further recovery action."""
    return entry.xid == _RECOVERY_ACTION and entry.action == _NO_ACTION


def stops_fabric(sxid: int) -> bool:
    """Whether this fatal SXid takes the whole NVSwitch fabric down, and not just one link."""
    return sxid in _FATAL_TO_FABRIC


def _in_catalogue(entry: LogEntry) -> Meaning | None:
    xid = entry.xid
    if xid in _OF_APPLICATIONS or xid in _TO_IGNORE or announces_recovery(entry):
        return None
    if xid in _NEEDS_SERVICE:
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_UNFENCE, _NEEDS_SERVICE[xid])
    if xid in _NEEDS_RESET:
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, _NEEDS_RESET[xid])
    if xid in _NVLINK_5 and entry.is_fatal:
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, "a fatal NVLink error")
    if xid == _RECOVERY_ACTION and entry.action is not None:
        if request := _ACTIONS_FOR_PEERS.get(entry.action):
            return Meaning(Health.DEGRADED, Lasts.UNTIL_RESET, f"which asks {request}")
        step = REBOOT if entry.action in _REBOOTS else "a reset"
        return Meaning(Health.UNHEALTHY, Lasts.UNTIL_RESET, f"which asks for {step}")
    return Meaning(Health.DEGRADED, Lasts.UNTIL_QUIET, _SUSPECT.get(xid, "a case for support"))
