"""Reads a card that is fenced and that nobody holds: its config space, its ROM and its BAR0."""

import contextlib
import errno
import functools
import hashlib
import struct
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from node_agent.agent.agent import Agent
from node_agent.control import programs
from node_agent.control.sysfs import PCI_DEVICES
from node_agent.features.cleaning.model import Reading, Unread
from node_agent.features.cleaning.policy import checks, nvidia_flags
from node_agent.host.attributes import Attributes
from node_agent.host.vitals import extended_capabilities, read_vitals
from node_agent.model.errors import AgentError, Refused
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.reasons import Reason
from node_agent.model.text import one_line

_HEADER_BYTES = 64
_ROM_BYTES = 16 << 20
_COMMAND = 0x04
_DECODES_MEMORY = 0x02
_VENDOR_CAPABILITY = 0x0023
_BAR0_IS_BLOCKED = 1 << 20
_UNBLOCKING_SECONDS = 5.0
_SPARE_SECONDS = 10.0
_LOCKED_DOWN = Unread("The kernel's lockdown forbids reading that", is_forbidden=True)


class Probe:
    """The reads of one card. Each wakes it, and leaves it as it was."""

    def __init__(self, agent: Agent, address: PciAddress, pci_id: PciId) -> None:
        self._machine = agent.machine
        self._root = agent.sources.root
        self._address = address
        self._id = pci_id
        self._path = f"{PCI_DEVICES}/{address}"

    @property
    def has_baseline(self) -> bool:
        """Whether it shows anything that outlasts a reset: a ROM, or NVIDIA's settings."""
        return self._has("rom") or bool(nvidia_flags.of(self._id) and self._has("resource0"))

    def before(self) -> Reading:
        with self._awake():
            return self._bus()

    def after(self) -> Reading:
        with self._awake():
            reading = self._bus()
            if not checks.answers(reading):
                silent = Unread("It does not answer")
                return replace(reading, rom=silent, registers=silent)
            with self._decoding_memory() as is_decoding:
                registers = self._registers() if is_decoding else _LOCKED_DOWN
                rom = self._rom()
            if not is_decoding and isinstance(rom, Unread) and self._has("rom"):
                rom = _LOCKED_DOWN
            return replace(self._bus(), header=reading.header, rom=rom, registers=registers)

    def _has(self, name: str) -> bool:
        return self._machine.exists(f"{self._path}/{name}")

    def _bus(self) -> Reading:
        def read() -> Reading:
            header = self._root.read(f"{self._path}/config", _HEADER_BYTES)
            _, vitals = read_vitals(Attributes(self._root), self._address)
            return Reading(header.ljust(_HEADER_BYTES, b"\xff"), vitals.link_width, vitals.errors)

        if not self._machine.exists(self._path):
            return Reading(Unread("It is gone from the PCI bus"))
        try:
            return self._machine.with_timeout(f"read /{self._path}/config", read)
        except AgentError as error:
            return Reading(Unread(str(error).rstrip(".")))

    def _rom(self) -> str | Unread:
        """The kernel ends the file at the last PCI image, so this covers only part of the flash."""
        if not self._has("rom"):
            return Unread("It has no ROM")
        file = f"{self._path}/rom"

        def read() -> bytes:
            with open(self._machine.path(file), "rb") as rom:
                return rom.read(_ROM_BYTES)

        def enable_and_read() -> bytes:
            try:
                return read()
            except OSError as error:
                if error.errno != errno.EINVAL:  # That is the answer of a ROM that is disabled.
                    raise
            self._machine.write(file, "1\n")
            try:
                return read()
            finally:
                self._machine.write(file, "0\n")

        try:
            image = self._machine.with_timeout("read its ROM", enable_and_read)
        except AgentError as error:
            return Unread(str(error).rstrip("."))
        return hashlib.sha256(image).hexdigest() if image else Unread("Its ROM is empty")

    def _registers(self) -> Mapping[int, int] | Unread:
        flags = nvidia_flags.of(self._id)
        if flags is None or not self._has("resource0"):
            return Unread("The kernel does not show its BAR0")
        if flags.is_blocked_at_first:
            self._machine.wait_until(lambda: not self._is_bar0_blocked(), _UNBLOCKING_SECONDS)
        registers = flags.registers
        wanted = [f"{r.offset}:{r.wanted}:{r.seconds:g}" for r in registers]
        program = str(Path(__file__).with_name("bar0.py"))
        bar0 = self._machine.path(f"{self._path}/resource0")
        seconds = sum(register.seconds for register in registers) + _SPARE_SECONDS
        output = programs.run([sys.executable, "-IS", program, bar0, *wanted], seconds, 1024, ())
        if output.status == 1 and output.text.startswith(f"[Errno {errno.EPERM}]"):
            return _LOCKED_DOWN
        if output.status == 1:
            return Unread(f"BAR0 cannot be mapped: {one_line(output.text, 100)}")
        # A card that leaves the bus kills the program, and reads as all ones.
        words = map(int, output.text.split()) if output.status == 0 else [0xFFFFFFFF] * len(wanted)
        return dict(zip((register.offset for register in registers), words, strict=True))

    def _is_bar0_blocked(self) -> bool:
        with contextlib.suppress(OSError, struct.error):
            for kind, offset in extended_capabilities(self._root, self._path):
                if kind == _VENDOR_CAPABILITY:
                    raw = self._root.read(f"{self._path}/config", 8, offset + 4)
                    vendor, word = struct.unpack("<H2xI", raw)
                    if f"{vendor:04x}" == self._id.vendor and word & 0xFFFF == 0:
                        return bool(word & _BAR0_IS_BLOCKED)
        return False

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        file = f"{self._path}/power/control"
        may_sleep = Attributes(self._root).line(file) == "auto"
        if may_sleep:
            self._machine.write(file, "on\n")
        try:
            yield
        finally:
            if may_sleep and self._machine.exists(file):
                self._machine.write(file, "auto\n")

    @contextlib.contextmanager
    def _decoding_memory(self) -> Iterator[bool]:
        """Yield whether the card answers at its BARs and its ROM, which is turned on if need be.

        Under lockdown the kernel refuses any write to config space, even one that changes nothing.
        """
        file = f"{self._path}/config"
        read = functools.partial(self._root.read, file, 1, _COMMAND)
        command = self._machine.with_timeout(f"read /{file}", read)
        if command[0] & _DECODES_MEMORY:
            yield True
            return
        try:
            self._machine.write_at(file, _COMMAND, bytes([command[0] | _DECODES_MEMORY]))
        except Refused as error:
            if error.reason != Reason.NOT_PERMITTED:
                raise
            yield False
            return
        try:
            yield True
        finally:
            self._machine.write_at(file, _COMMAND, command)
