"""Turns one scan's evidence about a card into its faults. Missing evidence changes nothing."""

from collections.abc import Iterable
from dataclasses import replace

from node_agent.model import signals
from node_agent.model.gpu import Gpu, Health
from node_agent.model.health import HealthRules
from node_agent.model.history import (
    ABSENT_AT_BOOT,
    Card,
    Fault,
    Lasts,
    SwitchFault,
)
from node_agent.model.reasons import FaultReason
from node_agent.model.signals import DcgmValues, LogEntry, Logged, Vitals
from node_agent.model.vendor import VendorDevice
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.health import fences, xids

DOUBLE_BIT, SINGLE_BIT = "DoubleBitEcc", "SingleBitEcc"
REMAP_FAILED = "RowRemapFailed"
VENDOR_REPORTED, FABRIC_DOWN = "VendorReported", "FabricDown"

_HYSTERESIS_DEGREES = 3
"""How far a card must cool below the limit, so that one that hovers there does not flap."""
_STALE_ENTRY_SECONDS = 60
_ONE_LOAD_MICROSECONDS = 30_000_000
"""NVIDIA's driver probes every card first, and prints its banner within this time."""
_OUTLAST_A_NEW_DRIVER = {FaultReason.RESET_FAILED, FaultReason.INACCESSIBLE}
LINK_NARROWED = "LinkNarrowed"
_DRIVER_GAVE_UP = ("DriverGaveUp", "Its driver has given up on it", Lasts.UNTIL_RESET)
_LOGGED_FAULTS = {
    Logged.CONTAINMENT: (
        "FatalPcieError",
        "A port above it contained an error, and took the link down",
        Lasts.UNTIL_QUIET,
    ),
    Logged.DRIVER_GAVE_UP: _DRIVER_GAVE_UP,
    Logged.PROBE_FAILED: _DRIVER_GAVE_UP,
    Logged.BAR_UNASSIGNED: (
        FaultReason.NO_ADDRESS_SPACE,
        "The firmware has given a part of its memory no address, so no driver can use it",
        Lasts.WHILE_SEEN,
    ),
    Logged.INACCESSIBLE: (
        FaultReason.INACCESSIBLE,
        "It did not answer when the kernel changed its power state",
        Lasts.UNTIL_RESET,
    ),
    Logged.UNBIND_STUCK: (
        FaultReason.UNBIND_STUCK,
        "NVIDIA's driver cannot let go of it, since a process has it open",
        Lasts.WHILE_SEEN,
    ),
    Logged.RESET_FAILED: (
        FaultReason.RESET_FAILED,
        "It did not come back from a reset",
        Lasts.UNTIL_RESET,
    ),
    Logged.UNCORRECTABLE_ERROR: (
        "UncorrectableError",
        "The driver logged an uncorrectable hardware error",
        Lasts.UNTIL_UNFENCE,
    ),
    Logged.TOO_MANY_BAD_PAGES: (
        "TooManyBadPages",
        "The driver has retired more of its memory than is allowed",
        Lasts.UNTIL_UNFENCE,
    ),
}


class FaultTracker:
    """Updates one card's faults and counters during one scan, a source at a time."""

    def __init__(self, card: Card, rules: HealthRules, now: float) -> None:
        self._card = card
        self._rules = rules
        self._now = now
        self._counters = dict(card.counters)
        self._faults = {
            fault.reason: fault
            for fault in (replace(each, at=min(each.at, now)) for each in card.faults)
            if (end := fences.expiry(card, fault, rules)) is None or now < end
        }

    def result(self) -> Card:
        faults = tuple(self._faults[reason] for reason in sorted(self._faults))
        return replace(self._card, counters=self._counters, faults=faults)

    def after_reboot(self) -> None:
        self._counters = {}
        self._was_reset()
        # Time in which the host was down is not time in which the card failed to answer.
        if not any(fault.is_absence for fault in self._card.faults):
            self._card = replace(self._card, silent_since=None)
            return
        self._counters[ABSENT_AT_BOOT] = 1
        if FaultReason.OFF_BUS in self._faults:
            self._faults[FaultReason.GONE] = replace(
                self._faults.pop(FaultReason.OFF_BUS), reason=FaultReason.GONE
            )

    def mark_missing(self) -> None:
        self._not_answering(FaultReason.GONE, "It is gone from the PCI bus")

    def check_sysfs(self, gpu: Gpu) -> None:
        card, vitals = self._card, gpu.vitals
        if vitals.answers is False:
            text = "Its config space reads all ones: it has fallen off the bus"
            self._not_answering(FaultReason.OFF_BUS, text)
        elif card.silent_since is not None and (
            vitals.answers or FaultReason.OFF_BUS not in self._faults
        ):
            self._card = replace(card, silent_since=None)
            self._clear(FaultReason.GONE, FaultReason.OFF_BUS)
            self._counters.pop(ABSENT_AT_BOOT, None)
            self._was_reset()
        if gpu.driver and gpu.driver != card.driver:
            self._card = replace(self._card, driver=gpu.driver)
            self._was_reset(only_driver=True)
            if gpu.driver == "nvidia":
                self._clear(FaultReason.NO_ADDRESS_SPACE)
        if vitals.answers:
            self._clear(FaultReason.INACCESSIBLE)
        self._check_link(vitals)
        self._check_errors(vitals)

    def check_log(self, entries: Iterable[LogEntry], gpu: Gpu | None) -> None:
        failed_probe = None
        for entry in entries:
            if entry.kind in (Logged.PROBE_FAILED, Logged.BAR_UNASSIGNED):
                failed_probe = entry
            if entry.kind is Logged.FATAL_PCIE_ERROR:
                self._fatal_error(entry.age)
            elif entry.kind in _LOGGED_FAULTS and not _is_over(entry, gpu):
                reason, text, lasts = _LOGGED_FAULTS[entry.kind]
                self._add(reason, text, Health.UNHEALTHY, lasts, entry.age)
            elif entry.kind is Logged.UNBIND_ENDED:
                self._clear(FaultReason.UNBIND_STUCK)
            elif entry.kind is Logged.DRIVER_LOADED:
                if gpu and gpu.driver == "nvidia" and not _is_same_load(failed_probe, entry):
                    cured = set(self._lasting(Lasts.UNTIL_RESET)) - _OUTLAST_A_NEW_DRIVER
                    self._clear(*cured, FaultReason.NO_ADDRESS_SPACE, FaultReason.UNBIND_STUCK)
            elif entry.kind is Logged.RESET_SUCCEEDED or xids.announces_recovery(entry):
                self._clear(*self._lasting(Lasts.UNTIL_RESET))
            elif entry.kind is Logged.XID:
                self._check_xid(entry)

    def check_fabric(self, faults: Iterable[SwitchFault]) -> None:
        down = next((each for each in faults if xids.stops_fabric(each.sxid)), None)
        if down and self._card.id.vendor == NVIDIA:
            text = f"The NVSwitch {down.switch} logged SXid {down.sxid}, which stops the fabric"
            self._add(FABRIC_DOWN, text, Health.UNHEALTHY, Lasts.WHILE_SEEN)
        else:
            self._clear(FABRIC_DOWN)

    def check_dcgm(self, values: DcgmValues) -> None:
        rules = self._rules
        if self._has_new_errors(DOUBLE_BIT, values.double_bit_errors, rules.max_double_bit_errors):
            text = "DCGM counts double-bit ECC errors"
            self._add(DOUBLE_BIT, text, Health.UNHEALTHY, Lasts.UNTIL_UNFENCE)
        if self._has_new_errors(REMAP_FAILED, values.remap_failures, 0):
            text = "DCGM says that a memory row could not be remapped"
            self._add(REMAP_FAILED, text, Health.UNHEALTHY, Lasts.UNTIL_UNFENCE)
        if values.single_bit_errors is not None:
            too_many = values.single_bit_errors > rules.max_single_bit_errors
            self._degrade(too_many, SINGLE_BIT, "DCGM counts single-bit ECC errors")
        if values.temperature is not None:
            limit = rules.max_temperature
            margin = _HYSTERESIS_DEGREES if "Overheated" in self._faults else 0
            hot = values.temperature > limit - margin
            self._degrade(hot, "Overheated", f"Its temperature has risen above {limit} °C")
        if values.licensed is not None:
            self._degrade(not values.licensed, "Unlicensed", "It is a vGPU without a licence")

    def check_vendor_file(self, device: VendorDevice | None) -> None:
        if device and device.healthy is False:
            text = f"Its vendor's file {device.file} calls it unhealthy: {device.complaint}"
            self._add(VENDOR_REPORTED, text, Health.UNHEALTHY, Lasts.WHILE_SEEN, is_site_rule=True)
        else:
            self._clear(VENDOR_REPORTED)

    def _check_xid(self, entry: LogEntry) -> None:
        reason, found = f"Xid{entry.xid}", xids.meaning(entry, self._rules)
        earlier = self._faults.get(reason)
        # One number covers mild and fatal errors, and a mild one does not undo a fatal one.
        was_fatal = earlier and earlier.health is Health.UNHEALTHY
        if found and (found.health is Health.UNHEALTHY or not was_fatal):
            text = f"The driver logged Xid {entry.xid}, {found.text}"
            self._add(reason, text, found.health, found.lasts, entry.age, found.is_site_rule)

    def _not_answering(self, reason: str, text: str) -> None:
        earlier = self._card.silent_since
        since = self._now if earlier is None else min(earlier, self._now)
        self._card = replace(self._card, silent_since=since)
        faulty = any(fault.is_absence for fault in self._faults.values())
        if faulty or self._now - since >= self._rules.grace:
            self._clear(*{FaultReason.GONE, FaultReason.OFF_BUS} - {reason})
            self._add(reason, text, Health.UNHEALTHY, Lasts.WHILE_SEEN)

    def _was_reset(self, only_driver: bool = False) -> None:
        """Clear what a reset cures, and DCGM's faults, since DCGM may never see the card again.

        A new driver says nothing about a card whose reset has failed: vfio-pci takes any card.
        """
        measured = set(self._lasting(Lasts.WHILE_SEEN)) - {
            FaultReason.GONE,
            FaultReason.OFF_BUS,
            LINK_NARROWED,
        }
        cured = measured.union(self._lasting(Lasts.UNTIL_RESET))
        if only_driver:
            cured -= {*_OUTLAST_A_NEW_DRIVER, FaultReason.NO_ADDRESS_SPACE}
        self._clear(*cured)

    def _check_link(self, vitals: Vitals) -> None:
        """Compare the link with its widest so far, since a healthy card may be in a narrow slot."""
        if width := vitals.link_width:
            widest = max(width, self._card.widest_link or 0)
            self._card = replace(self._card, widest_link=widest)
            text = f"Its PCIe link is x{width}, and was x{widest}"
            self._degrade(width < widest, LINK_NARROWED, text)

    def _check_errors(self, vitals: Vitals) -> None:
        for (place, severity), count in vitals.errors.items():
            name = f"{place}/{severity}"
            before, self._counters[name] = self._counters.get(name, count), count
            if count > before and severity == signals.FATAL:
                self._fatal_error()
            elif count > before:
                text = "The count of PCIe errors on it or its ports is rising"
                self._add("PcieErrors", text, Health.DEGRADED, Lasts.UNTIL_QUIET)

    def _fatal_error(self, age: float = 0) -> None:
        text = "It or its port had a fatal PCIe error"
        self._add("FatalPcieError", text, Health.UNHEALTHY, Lasts.UNTIL_QUIET, age)

    def _has_new_errors(self, name: str, count: int | None, allowed: int) -> bool:
        """Whether the count is over the limit and has changed since the last scan.

        A count that `unfence` has accepted stays until a reset, and must not raise the fault again.
        """
        if count is None:
            return False
        before = self._counters.pop(name, 0)
        if count > allowed:
            self._counters[name] = count
        return count > allowed and count != before

    def _degrade(self, applies: bool, reason: str, text: str) -> None:
        if applies:
            self._add(reason, text, Health.DEGRADED, Lasts.WHILE_SEEN)
        else:
            self._clear(reason)

    def _add(
        self,
        reason: str,
        text: str,
        health: Health,
        lasts: Lasts,
        age: float = 0,
        is_site_rule: bool = False,
    ) -> None:
        at = self._now
        if lasts is not Lasts.UNTIL_QUIET:
            at = self._faults[reason].at if reason in self._faults else at
        elif age > max(self._rules.hold_down, _STALE_ENTRY_SECONDS):
            return
        self._faults[reason] = Fault(reason, text, health, lasts, at, is_site_rule)

    def _clear(self, *reasons: str) -> None:
        for reason in reasons:
            self._faults.pop(reason, None)

    def _lasting(self, lasts: Lasts) -> list[str]:
        return [reason for reason, fault in self._faults.items() if fault.lasts is lasts]


def _is_over(entry: LogEntry, gpu: Gpu | None) -> bool:
    """Whether the card shows that what the entry tells of has passed."""
    if gpu and entry.kind is Logged.INACCESSIBLE:
        return bool(gpu.vitals.answers)
    # The kernel takes the link to the driver away before it waits for the driver.
    return bool(gpu and entry.kind is Logged.UNBIND_STUCK and gpu.driver not in (None, "nvidia"))


def _is_same_load(failed_probe: LogEntry | None, banner: LogEntry) -> bool:
    if failed_probe is None:
        return False
    if banner.microseconds is None or failed_probe.microseconds is None:
        return True
    return banner.microseconds - failed_probe.microseconds < _ONE_LOAD_MICROSECONDS
