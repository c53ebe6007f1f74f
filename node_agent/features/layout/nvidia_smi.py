"""Asks nvidia-smi about one card, and parses its tables."""

import re
from collections.abc import Iterator
from functools import cached_property

from node_agent.control.programs import Output
from node_agent.features.layout.model import (
    GpuInstance,
    Mig,
    MigProfile,
    Modes,
    NotReady,
    VgpuKind,
)
from node_agent.features.layout.policy.target import is_on_host_driver
from node_agent.features.layout.programs import NVIDIA_SMI, Programs
from node_agent.model.errors import Refused
from node_agent.model.gpu import Gpu
from node_agent.model.text import one_line
from node_agent.model.usage import Holder, HolderKind
from node_agent.policy.catalogue import NVIDIA

NOT_FOUND = 6
_NO_DRIVER = (NOT_FOUND, 9, 12)

_MODES = re.compile(r"^\s*\[?([\w/ ]+?)\]?\s*,\s*\[?([\w/ ]+?)\]?\s*$", re.MULTILINE)
_PROFILE = re.compile(r"^\|\s*\d+\s+MIG\s+(\d+g\.\S+)\s+(\d+)\s+\d+/(\d+)\s", re.MULTILINE)
_PLACEMENTS = re.compile(r"Profile ID\s+(\d+)\s+Placements?\s*:\s*\{([\d, ]*)\}:(\d{1,2})")
_INSTANCE = re.compile(r"^\|\s*\d+\s+MIG\s+(\d+g\.\S+)\s+\d+\s+(\d+)\s+(\d+):(\d+)", re.MULTILINE)
_COMPUTE = re.compile(r"^\|\s*\d+\s+(\d+)\s+MIG\s+(?:(\d)c\.)?(\d)g\.", re.MULTILINE)
_PROCESS = re.compile(r"^\s*(\d{1,10}),[ \t]*(.*?)\s*$", re.MULTILINE)
_PAIR = re.compile(r"^[ \t]*(\S[^:\n]*?)[ \t]*:[ \t]*(\S.*?)\s*$", re.MULTILINE)
_TRUTH = {"Enabled": True, "Disabled": False, "Supported": True, "Not Supported": False}


class NvidiaSmi:
    """The DriverView of one card. Each answer is kept, so a changed card needs a new one."""

    def __init__(self, programs: Programs, gpu: Gpu) -> None:
        self._programs = programs
        self._address = gpu.address
        self._is_visible = gpu.id.vendor == NVIDIA and is_on_host_driver(gpu)

    @property
    def _can_ask(self) -> bool:
        return self._is_visible and bool(self._programs.find(NVIDIA_SMI))

    @cached_property
    def mig(self) -> Mig | None:
        if not self._can_ask:
            return None
        query = "--query-gpu=mig.mode.current,mig.mode.pending", "--format=csv,noheader"
        answer = _succeeded(self._run("-i", self._address, *query))
        if not (found := _MODES.search(answer.text)):
            raise Refused("ProgramGarbled", f"{answer}, which is no MIG mode", "")
        current, pending = map(_TRUTH.get, found.groups())
        if current is not True:
            return Mig(current if found[1] != "Not Supported" else None, pending)
        return Mig(True, pending, tuple(self._profiles()), tuple(self._instances()))

    @cached_property
    def modes(self) -> Modes:
        if not self._can_ask:
            return Modes()
        values = dict(_PAIR.findall(_succeeded(self._run("-q", "-i", self._address)).text))
        mode = values.get("Host VGPU Mode")
        return Modes(
            sriov=None if mode is None else mode == "SR-IOV",
            # "Heterogenous Multi-vGPU" is the driver's capability, and says nothing of the card.
            can_mix=_TRUTH.get(values.get("Heterogeneous Time-Slice Sizes", "")),
            mixes=_TRUTH.get(values.get("vGPU Heterogeneous Mode", "")),
        )

    @cached_property
    def kinds(self) -> tuple[VgpuKind, ...]:
        """The vGPU types, or none if it does not say. sysfs often knows enough."""
        if not self._can_ask:
            return ()
        answer = self._run("vgpu", "-s", "-v", "-i", self._address)
        return tuple(parse_kinds(answer.text)) if answer.status == 0 else ()

    def compute_processes(self) -> list[Holder]:
        """Return the processes that run on the card. It sees them even from inside a pod."""
        if not self._can_ask:
            return []
        query = "--query-compute-apps=pid,process_name", "--format=csv,noheader"
        answer = self._run("-i", self._address, *query)
        rows = _PROCESS.findall(answer.text) if answer.status == 0 else []
        return [
            Holder(HolderKind.PROCESS, pid, one_line(path.rpartition("/")[2], 80))
            for pid, path in rows
        ]

    def _profiles(self) -> Iterator[MigProfile]:
        places = {
            int(number): (tuple(map(int, re.findall(r"\d+", starts))), int(size))
            for number, starts, size in _PLACEMENTS.findall(_succeeded(self._list("-lgipp")).text)
        }
        for name, number, total in _PROFILE.findall(_succeeded(self._list("-lgip")).text):
            if int(number) in places:
                yield MigProfile(int(number), name, *places[int(number)], int(total))

    def _instances(self) -> Iterator[GpuInstance]:
        if (answer := self._list("-lgi")).status == NOT_FOUND:
            return
        listing = self._list("-lci")
        parts = _COMPUTE.findall(listing.text)
        is_known = bool(parts) or listing.status == NOT_FOUND
        for name, number, start, size in _INSTANCE.findall(_succeeded(answer).text):
            slices = sorted(int(part or whole) for owner, part, whole in parts if owner == number)
            compute = tuple(slices) if is_known else None
            yield GpuInstance(int(number), name, int(start), int(size), compute)

    def _list(self, flag: str) -> Output:
        return self._run("mig", "-i", self._address, flag)

    def _run(self, *arguments: object) -> Output:
        return self._programs.run(NVIDIA_SMI, *arguments)


def parse_kinds(text: str) -> Iterator[VgpuKind]:
    for block in re.split(r"(?=vGPU Type ID)", text)[1:]:
        values = dict(reversed(_PAIR.findall(block)))

        def number(key: str, values: dict[str, str] = values) -> int | None:
            found = re.match(r"0x[0-9a-fA-F]{1,8}|[1-9][0-9]{0,8}|0", values.get(key, ""))
            return int(found[0], 0) if found else None

        if (type_id := number("vGPU Type ID")) and "Name" in values:
            yield VgpuKind(
                str(type_id),
                one_line(values["Name"], 200),
                number("Max Instances"),
                number("FB Memory"),
                number("GPU Instance Profile ID"),
                number("Max Instances Per GI"),
            )


def _succeeded(answer: Output) -> Output:
    if answer.status in _NO_DRIVER:
        raise NotReady("DriverMissing", str(answer), "NVIDIA's driver is not ready for the card.")
    if answer.status:
        raise Refused("ProgramFailed", str(answer), "")
    return answer
