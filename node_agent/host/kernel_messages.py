"""Recognises the kernel's and the drivers' messages about a failing card, port or NVSwitch."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from node_agent.model.pci import PciAddress
from node_agent.model.signals import LogEntry, Logged
from node_agent.model.text import one_line

RECORD_BYTES = 8192
_KEPT_CHARACTERS = 400

_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]{1,9})?"
_ISO_TIME = rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[T ]{_CLOCK}(?:Z|[+-][0-9:]{{2,5}})?"
_BRACKETS = r"\[[^\]]{1,64}\]"
_SYSLOG_TIME = (
    rf"[^\s:]{{1,12}} +[0-9]{{1,2}}(?: [0-9]{{4}})? {_CLOCK}"
    rf"|(?:[^\s:]{{1,12}} )?{_ISO_TIME}(?: [A-Z0-9+-]{{1,6}})?"
    rf"|[0-9]{{1,12}}\.[0-9]{{6}}|{_BRACKETS}"
)
# Each form is spelt out, so that no other program's line passes by having "kernel:" in its text.
_PREFIX = re.compile(
    # A record of /dev/kmsg.
    r"[0-9]{1,4},(?P<position>[0-9]{1,19}),(?P<microseconds>[0-9]{1,19}),[^;]*;"
    # The journal and syslog's files, with or without the host's name and the priority.
    rf"|(?:<[0-9]{{1,4}}>)?(?:{_SYSLOG_TIME}) (?:[\w.-]+ )?(?:kern\.[a-z]+ )?kernel: "
    rf"(?:{_BRACKETS}){{0,2}} ?"
    rf"|<[0-9]{{1,4}}>1 {_ISO_TIME} \S+ kernel:? - - - +(?:{_BRACKETS}){{0,2}} ?"
    # The syslog call, and dmesg -r.
    r"|<[0-9]{1,4}>(?:\[ *(?P<seconds>[0-9]{1,12}\.[0-9]{6})\])?(?: ?\[ *[TC][0-9]+\])? ?"
    # dmesg, with or without the level, any of its times, and the caller.
    rf"|(?:kernel: |[a-z0-9]{{3,8}} *:[a-z]{{3,6}} *: )?(?:{_ISO_TIME} |{_BRACKETS} ?)?"
    r"(?:\[ *[TC][0-9]+\] )?"
)
_SLOT = r"(?P<slot>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[01][0-9a-fA-F])"
_DEVICE = rf"{_SLOT}\.(?P<function>[0-7])"
_FATAL = r"Uncorrect(?:ed|able) \(Fatal\)"
_AMDGPU = rf"amdgpu {_DEVICE}: (?:amdgpu: )?(?:\{{[0-9]+\}} ?)?"
_I915 = rf"i915 {_DEVICE}: (?:\[drm\] )?(?:\*ERROR\* )?(?:GT[0-9]+: )?"
# AMD's SR-IOV driver writes an address without padding, and with a colon before the function.
_GIM = (
    r"gim \w+ libgv: \[(?P<domain>[0-9a-f]{1,8}):(?P<bus>[0-9a-f]{1,2}):(?P<device>1?[0-9a-f])"
    r":(?P<function>[0-7])\](?:\[[^\]]{1,80}\]){1,2} "
)
_NEW_LINE = r"(?:\\x0a|#012)"
_UNCORRECTABLE = (
    r"(?:socket: [0-9]+, die: [0-9]+,? )?(?:[1-9][0-9]* (?:new )?)?uncorrectable hardware error"
)
_XID = rf"\((?:PCI:)?{_SLOT}(?:\.(?P<function>[0-7]))?[^)]*\): (?P<xid>[0-9]{{1,5}})\b"

# These match only at the start, since a message can end in a process name that anyone can choose.
_WORDINGS = {
    Logged.XID: [rf"NVRM: Xid {_XID}"],
    Logged.FATAL_SXID: [rf"nvidia-nvswitch[0-9]*: SXid {_XID}, Fatal\b"],
    Logged.FATAL_PCIE_ERROR: [
        rf"\S+ {_DEVICE}: (?:AER: )?PCIe Bus Error: severity={_FATAL}",
        rf"pcieport \S+ AER: (?:Multiple )?{_FATAL} error (?:message )?received(?::| from) "
        + _DEVICE,
    ],
    # Whatever triggers it, the port takes its link down. Older kernels log the event at level
    # info and its reason as a warning, so a filtered log may have only the reason.
    Logged.CONTAINMENT: [
        rf"\S+ {_DEVICE}(?::pcie[0-9]+)?: DPC:? (?:containment event"
        r"|(?:ERR_(?:NON)?FATAL|unmasked uncorrectable error|RP PIO error) detected)"
    ],
    Logged.DRIVER_GAVE_UP: [
        rf"NVRM: GPU (?:at )?{_DEVICE}:? (?:RmInitAdapter failed|rm_init_adapter failed"
        r"|rm_init_private_state\(\) failed|(?:GPU )?has fallen off the bus"
        r"|GPU does not have the necessary power cables)",
        rf"{_AMDGPU}(?:Fatal error during GPU init|device lost from bus)",
        rf"xe {_DEVICE}: \[drm\] \*ERROR\* CRITICAL: Xe has declared device \S+ as wedged",
        rf"\S+ {_DEVICE}: \[drm\] device wedged, needs recovery",
        rf"{_I915}(?:Failed to [\w -]+, declaring (?:it )?wedged"
        r"|Device initialization failed \(-(?!517))",
        rf"{_GIM}(?:Device disappeared from bus|Failed to HW init|Firmware boot failed"
        r"|Timeout waiting for PSP Bootloader|Post VBIOS failed|Driver disabled runtime services"
        r"|socket: .* (?:training|test|firmware load) failed)",
    ],
    Logged.PROBE_FAILED: [rf"NVRM: The NVIDIA GPU {_DEVICE}{_NEW_LINE}.*fallen off the bus"],
    Logged.BAR_UNASSIGNED: [
        rf"(?:NVRM: This PCI I/O region .*{_NEW_LINE})?NVRM: BAR[0-9] is [0-9]+M @ 0x[0-9a-f]+ "
        rf"\(PCI:{_DEVICE}\)"
    ],
    Logged.INACCESSIBLE: [
        rf"\S+ {_DEVICE}: (?:Unable to|can't) change power state from \w+ to \w+"
        r"(?:, device| \(config space) inaccessible"
    ],
    Logged.UNBIND_STUCK: [rf"NVRM: Attempting to remove device {_DEVICE} with non-zero usage"],
    Logged.UNBIND_ENDED: [rf"NVRM: Continuing with GPU removal for device {_DEVICE}"],
    Logged.NO_ROOM_FOR_VFS: [
        rf"\S+ {_DEVICE}: (?:not enough MMIO resources for SR-IOV"
        r"|can't enable [0-9]+ VFs \(bus \w+ out of range|SR-IOV: bus number out of range)"
    ],
    Logged.NO_INTERRUPT_REMAPPING: [
        r"(?:vfio_iommu_type1: )?vfio_iommu_type1_attach_group: No interrupt remapping support",
        r"\S+ \S+: MSI interrupts are not secure",
    ],
    Logged.UNCORRECTABLE_ERROR: [_AMDGPU + _UNCORRECTABLE, _GIM + _UNCORRECTABLE],
    Logged.TOO_MANY_BAD_PAGES: [
        rf"{_AMDGPU}(?:RAS records:[0-9]+ exceed|Saved bad pages [0-9]+ reaches) threshold",
        rf"{_GIM}(?:GPU is in RMA state|ECC record reach threshold|RAS EEPROM cannot hold"
        r"|(?P<times>[0-9]+) time out of (?P=times) threshold - ECC)",
    ],
    Logged.RESET_FAILED: [
        rf"{_AMDGPU}GPU reset(?:\([0-9]+\) failed| end with ret = -)",
        rf"\S+ {_DEVICE}: not ready [0-9]+ms after [\w >-]+; giving up",
        rf"{_GIM}(?:Whole GPU reset failed|Unable to perform Whole GPU reset)",
        rf"{_I915}(?:Failed to reset chip|Failed to initiali[sz]e HW following reset)",
        rf"habanalabs \S+ {_DEVICE} Failed to reset! Device is NOT usable",
        rf"habanalabs {_DEVICE}: Failed to reset! Device is NOT usable",
    ],
    Logged.RESET_SUCCEEDED: [rf"{_AMDGPU}GPU reset\([0-9]+\) succeeded"],
    Logged.DRIVER_LOADED: ["NVRM: loading NVIDIA"],
}
# Most lines are of no interest, and most commands read no log, so the patterns compile late.
_OF_INTEREST = re.compile(
    r"NVRM|SXid|\(Fatal\)|DPC|amdgpu|i915|libgv|wedged|giving up|NOT usable|inaccessible"
    r"|SR-IOV|VFs \(bus|interrupt remapping|MSI interrupts"
)
_NAMES = (
    r"(?<=name=).*?(?=, |$)",
    r"(?:(?<=[Pp]rocess )|(?<=thread ))(?:.*?(?= pid [0-9])|\S+)",
    r"(?:(?<= in )|(?<=Process: )).{1,32}?(?= \[-?[0-9]+\])",
    r"(?:(?<=\[drm\] )|(?<=\.[0-7]: )(?!\[drm\])).{1,32}(?=\[[0-9]+\] context reset)",
    r"(?<=\.[0-7]:)[^ ].{0,31}(?=\[[0-9]+\]:)",
    r"(?<=\bcomm[:=]).*",
)
_FATAL_NVLINK = re.compile(r"\sFatal\s+XC")
_ACTION = re.compile(r"changed from .* to 0x([0-9a-fA-F]{1,2})\b")


def is_of_interest(text: str) -> bool:
    """Whether the text can hold a message that `parse` knows. This is a cheap first test."""
    return bool(_OF_INTEREST.search(text))


def hides_xid(line: str) -> bool:
    """Whether the line names an Xid after a start that is in none of the known formats."""
    prefix = _PREFIX.match(line)
    return bool(prefix and not prefix.end() and line.find("NVRM: Xid (") > 0)


def parse(line: str, number: int | None, uptime: float | None = None) -> LogEntry | None:
    """Parse a line, if it is of interest. `number` is its position if it has no sequence number."""
    prefix = _PREFIX.match(line)
    assert prefix
    message = line[prefix.end() : RECORD_BYTES]
    if not (_OF_INTEREST.search(message) and (entry := _recognise(message))):
        return None
    stamp = prefix["microseconds"] or (prefix["seconds"] or "").replace(".", "")
    return replace(
        entry,
        position=int(prefix["position"]) if prefix["position"] else number,
        line=one_line(line, _KEPT_CHARACTERS),
        microseconds=int(stamp) if stamp else None,
        age=max(0, uptime - int(stamp) / 1e6) if uptime and stamp else 0,
    )


def without_names(line: str) -> str:
    """Hide the names of processes, which can be a tenant's."""
    for pattern in _NAMES:
        line = re.sub(pattern, "*", line)
    return line


def continues(message: str, line: str) -> str | None:
    """Return the line's text if it is a later line of this message of NVIDIA's driver."""
    if "NVRM: The NVIDIA GPU" not in message and "NVRM: This PCI I/O region" not in message:
        return None
    text = split(line)[1].strip()
    is_indented = line[:1].isspace() and text.startswith("NVRM: ")
    is_known = re.match(r"(?:NVRM: )?(?:\(PCI ID: |fallen off the bus|BAR[0-9] is )", text)
    return text if is_indented or is_known else None


def split(line: str) -> tuple[float | None, str]:
    """Return the seconds since the boot, if the line has them, and its message."""
    prefix = _PREFIX.match(line)
    assert prefix
    message = line[prefix.end() : RECORD_BYTES]
    if prefix["microseconds"]:
        return int(prefix["microseconds"]) / 1e6, message
    found = re.search(r"\[ *([0-9]{1,12}\.[0-9]{6})\]", prefix[0])
    return float(found[1]) if found else None, message


def _recognise(message: str) -> LogEntry | None:
    for kind, patterns in _WORDINGS.items():
        for found in filter(None, (re.match(pattern, message) for pattern in patterns)):
            if not (parts := found.groupdict()):
                return LogEntry(kind)
            device = _device(parts)
            if "xid" not in parts:
                return LogEntry(kind, device)
            action = _ACTION.search(message)
            is_fatal = bool(_FATAL_NVLINK.search(message))
            return LogEntry(
                kind, device, int(parts["xid"]), is_fatal, int(action[1], 16) if action else None
            )
    return None


def _device(parts: Mapping[str, str]) -> PciAddress:
    if "slot" in parts:
        return PciAddress.parse(f"{parts['slot']}.{parts['function'] or 0}")
    return PciAddress(*(int(parts[name], 16) for name in ("domain", "bus", "device", "function")))


def join_syslog_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield whole messages. The syslog call repeats a message's prefix on each of its lines."""
    for _, group in itertools.groupby(lines, key=lambda line: line.partition("] ")[0]):
        first, *rest = group
        if "NVRM: The NVIDIA GPU" in first:
            yield "\\x0a".join((first, *(each.partition("] ")[2] for each in rest)))
        else:
            yield from (first, *rest)
