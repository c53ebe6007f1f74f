"""Follows the kernel log for NVIDIA's Xids and for fatal PCIe errors."""

import logging
import os
import re
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress
from node_agent.model.signals import LogEntry, Logged, LogReading
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

KMSG = "dev/kmsg"
SAVED_LOG_LIMIT = 8 << 20

_RECORD_BYTES = 8192
_MOST_ENTRIES = 4096
_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]"
# This matches the prefix of a /dev/kmsg record, or of a line from dmesg or the journal.
_PREFIX = re.compile(
    r"[0-9]{1,4},(?P<position>[0-9]{1,19}),(?P<microseconds>[0-9]{1,19}),[^;]*;"
    r"|(?:[^\[;]{0,80}? kernel: )?(?:\[[^\]]{1,40}\] )?"
)
# These match only at the start, since a message can end in a process name that anyone can choose.
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?({_ADDRESS})(?:\.([0-7]))?[^)]*\): ([0-9]{{1,4}})\b(.*)", re.I
)
_XID_DETAIL = re.compile(r"\s(Nonfatal|Fatal)\s+XC|changed from .* to 0x0 \((None)\)")
_FATAL = r"Uncorrect(?:ed|able) \(Fatal\)"
_FATAL_PCIE = re.compile(
    rf"\S+ ({_ADDRESS}\.[0-7]): (?:AER: )?PCIe Bus Error: severity={_FATAL}"
    rf"|pcieport \S+ AER: (?:Multiple )?{_FATAL} error (?:message )?received(?::| from) "
    rf"({_ADDRESS}\.[0-7])"
)
_DRIVER_LOADED = "NVRM: loading NVIDIA"


def parse(line: str, number: int, uptime: float | None = None) -> LogEntry | None:
    """Parse a line, if it is of interest. `number` is its position if it has no sequence number."""
    prefix = _PREFIX.match(line)
    assert prefix
    message = line[prefix.end() : _RECORD_BYTES]
    position = int(prefix["position"] or number)
    if found := _XID.match(message):
        device = PciAddress.parse(f"{found[1]}.{found[2] or 0}")
        word = _XID_DETAIL.search(found[4])
        detail = (word[1] or word[2]) if word else ""
        entry = LogEntry(position, Logged.XID, device, int(found[3]), detail)
    elif found := _FATAL_PCIE.match(message):
        entry = LogEntry(position, Logged.FATAL_PCIE_ERROR, PciAddress.parse(found[1] or found[2]))
    elif message.startswith(_DRIVER_LOADED):
        entry = LogEntry(position, Logged.DRIVER_LOADED)
    else:
        return None
    if uptime and prefix["microseconds"]:
        return replace(entry, age=max(0, uptime - int(prefix["microseconds"]) / 1e6))
    return entry


class KernelLog:
    """A reader of the kernel log.

    It keeps only the latest entry of each kind for each device, so a flood costs no memory.
    """

    def __init__(self, root: Sysroot) -> None:
        self._root = root
        self._path = os.path.join(root.origin, KMSG)
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._latest: dict[tuple[object, ...], LogEntry] = {}
        self._on_entry: Callable[[LogEntry], None] | None = None

    def follow(self, on_entry: Callable[[LogEntry], None]) -> None:
        """Call `on_entry` for each new entry, starting once a `read` has opened the log."""
        self._on_entry = on_entry

    def read(self) -> LogReading | None:
        """Return the entries so far, or None if the sysroot has no log."""
        with self._lock:
            try:
                self._catch_up()
            except OSError as error:
                if isinstance(error, FileNotFoundError) and self._root.origin != "/":
                    return None
                problem = (
                    f"The kernel log cannot be read ({error.strerror}), so Xids go unseen. Give "
                    "the service the drop-in kernel-log.conf, or set [health] kernel_log = false."
                )
                return LogReading(problem=problem)
            return LogReading(tuple(sorted(self._latest.values(), key=lambda e: e.position)))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _catch_up(self) -> None:
        if self._descriptor is not None:
            self._drain(self._descriptor)
        elif _is_device(self._path):
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            self._drain(self._descriptor, uptime=time.monotonic())
            if self._on_entry:
                spawn("kernel-log", self._follow)
        else:
            self._latest = {}
            raw = self._root.read(KMSG, SAVED_LOG_LIMIT + 1)
            if len(raw) > SAVED_LOG_LIMIT:
                raise OSError(0, f"it is larger than {SAVED_LOG_LIMIT >> 20} MiB")
            for number, line in enumerate(raw.decode("utf-8-sig", errors="replace").split("\n")):
                self._keep(parse(line, number))

    def _drain(self, descriptor: int, uptime: float | None = None) -> list[LogEntry]:
        # Only a record's first line is the message. The rest are keys and values.
        lines = (each.decode(errors="replace").partition("\n")[0] for each in _records(descriptor))
        return [entry for line in lines if (entry := self._keep(parse(line, 0, uptime)))]

    def _keep(self, entry: LogEntry | None) -> LogEntry | None:
        if entry:
            key = entry.kind, entry.device, entry.xid, entry.detail
            self._latest.pop(key, None)
            self._latest[key] = entry
            if len(self._latest) > _MOST_ENTRIES:
                del self._latest[next(iter(self._latest))]
        return entry

    def _follow(self) -> None:
        assert self._descriptor is not None
        assert self._on_entry
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        while waiting.poll():
            try:
                with self._lock:
                    entries = self._drain(self._descriptor)
            except OSError as error:
                LOG.warning("Stopped following the kernel log: %s", error.strerror)
                return
            for entry in entries:
                self._on_entry(entry)


def _is_device(path: str) -> bool:
    try:
        return stat.S_ISCHR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _records(descriptor: int) -> Iterator[bytes]:
    while True:
        try:
            record = os.read(descriptor, _RECORD_BYTES)
        except BlockingIOError:
            return
        except BrokenPipeError:
            continue  # The ring buffer overwrote the next record. Reading resumes at the oldest.
        if not record:  # A container can have /dev/null in its place.
            raise OSError(0, "it is not the kernel's log device")
        yield record
