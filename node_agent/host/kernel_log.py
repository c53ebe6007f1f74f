"""Follows the kernel log, through /dev/kmsg or, in a container, the syslog call."""

import contextlib
import logging
import os
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator

from node_agent.host import saved_log
from node_agent.host.kernel_messages import RECORD_BYTES, hides_xid, join_syslog_lines, parse
from node_agent.host.sysroot import Sysroot
from node_agent.model.signals import LogEntry, LogReading
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

KMSG = "dev/kmsg"

_MOST_ENTRIES = 4096
_SYSLOG_READ_ALL = 3
_SYSLOG_BYTES = 8 << 20
_SYSLOG_TAIL_BYTES = 1 << 20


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
        self._last_syslog_line = b""
        self._on_entry: Callable[[LogEntry], None] | None = None

    def follow(self, on_entry: Callable[[LogEntry], None]) -> None:
        """Call `on_entry` for each new entry, starting once a `read` has opened the log."""
        self._on_entry = on_entry

    def read(self) -> LogReading | None:
        """Return the entries so far, or None if the sysroot has no log."""
        with self._lock:
            try:
                if self._descriptor is None and self._is_saved():
                    return self._read_saved()
                self._catch_up()
            except OSError as error:
                problem = (
                    f"The kernel log cannot be read ({error.strerror}), so Xids go unseen. It "
                    "needs root with CAP_SYSLOG, which the shipped unit and DaemonSet have."
                )
                return LogReading(problem=problem)
            return LogReading(tuple(self._latest.values()))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _catch_up(self) -> None:
        if self._descriptor is not None:
            self._drain(self._descriptor)
        elif self._root.origin == "/":
            try:
                self._open()
            except OSError:  # Only a privileged container may open the device.
                self._read_syslog()
        else:
            self._open()

    def _is_saved(self) -> bool:
        return self._root.origin != "/" and not _is_device(self._path)

    def _read_saved(self) -> LogReading | None:
        """Read a saved log anew. What can be read of it counts, even if the rest cannot."""
        name = f"The saved kernel log {self._path}"
        try:
            raw = self._root.read(KMSG, saved_log.MAX_BYTES + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            cause = f"{name} cannot be read ({error.strerror}), so Xids go unseen."
            return LogReading(problem=f"{cause} Make it a plain file that this user may read.")
        self._latest, problem = {}, None
        for number, line in saved_log.lines(raw):
            if not self._keep(parse(line, number)) and not problem and hides_xid(line):
                problem = (
                    f"{name} names an Xid in line {number + 1}, whose format is unknown, so it "
                    "is not counted. Save the log with `dmesg` or `journalctl -k`."
                )
        if len(raw) > saved_log.MAX_BYTES:
            problem = (
                f"{name} is larger than {saved_log.MAX_BYTES >> 20} MiB, so Xids past that go "
                "unseen. Save less of it, as with `dmesg --level warn,err,crit,alert,emerg`."
            )
        return LogReading(tuple(self._latest.values()), problem)

    def _open(self) -> None:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            self._drain(descriptor, uptime=time.monotonic())
        except OSError:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        if self._on_entry:
            spawn("kernel-log", self._follow)

    def _read_syslog(self) -> None:
        """Read the lines that have come since the last call. Nothing announces a new one."""
        last = self._last_syslog_line
        text = _syslog(_SYSLOG_TAIL_BYTES if last else _SYSLOG_BYTES)
        lines = (text.rpartition(last)[2] if last else text).splitlines()
        if lines and b">[" not in lines[-1][:6] and lines[-1]:
            raise OSError(0, "it has no timestamps; boot with printk.time=1")
        uptime = None if last else time.monotonic()
        for message in join_syslog_lines(each.decode(errors="replace") for each in lines if each):
            self._keep(parse(message, None, uptime))
        self._last_syslog_line = next(filter(None, reversed(lines)), last)

    def _drain(self, descriptor: int, uptime: float | None = None) -> list[LogEntry]:
        # Only a record's first line is the message. The rest are keys and values.
        lines = (each.decode(errors="replace").partition("\n")[0] for each in _records(descriptor))
        return [entry for line in lines if (entry := self._keep(parse(line, 0, uptime)))]

    def _keep(self, entry: LogEntry | None) -> LogEntry | None:
        if entry:
            key = entry.kind, entry.device, entry.xid, entry.is_fatal, entry.action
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


def all_lines(root: Sysroot) -> Iterator[str]:
    """Yield every message that the log has now. One that cannot be read has none."""
    path = os.path.join(root.origin, KMSG)
    with contextlib.suppress(OSError):
        if root.origin != "/" and not _is_device(path):
            yield from (
                line for _, line in saved_log.lines(root.read(KMSG, saved_log.MAX_BYTES + 1), bool)
            )
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            yield from (
                each.decode(errors="replace").partition("\n")[0] for each in _records(descriptor)
            )
            return
        finally:
            os.close(descriptor)
    with contextlib.suppress(OSError):
        if root.origin == "/":
            yield from join_syslog_lines(
                _syslog(_SYSLOG_BYTES).decode(errors="replace").splitlines()
            )


def _is_device(path: str) -> bool:
    try:
        return stat.S_ISCHR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _syslog(size: int) -> bytes:
    """Return the end of the kernel's ring buffer, and leave it as it is."""
    import ctypes
    import mmap

    with mmap.mmap(-1, size) as memory:  # Only the pages that the kernel fills take up memory.
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        length = ctypes.CDLL(None, use_errno=True).klogctl(_SYSLOG_READ_ALL, start, size)
        if length < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return memory[:length]


def _records(descriptor: int) -> Iterator[bytes]:
    while True:
        try:
            record = os.read(descriptor, RECORD_BYTES)
        except BlockingIOError:
            return
        except BrokenPipeError:
            continue  # The ring buffer overwrote the next record. Reading resumes at the oldest.
        if not record:  # A container can have /dev/null in its place.
            raise OSError(0, "it is not the kernel's log device")
        yield record
