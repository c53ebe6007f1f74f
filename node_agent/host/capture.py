"""Saves a host as a tarball that replays to the same result.

Only what is named here is copied. That leaves out VPD, DMI, MAC addresses, the kernel command
line and guests' names, and the extended config space where a device keeps its serial number.
"""

import gzip
import io
import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from node_agent import __version__, files
from node_agent.host import (
    archive,
    framebuffers,
    mdevctl,
    nameplates,
    nvidia,
    pci_names,
    refusals,
    scan,
    vgpu,
)
from node_agent.host.attributes import Attributes
from node_agent.host.card import IOMMU_GROUPS
from node_agent.host.evidence import Evidence
from node_agent.host.memory_tree import Link
from node_agent.host.power import answers_asleep, is_suspended
from node_agent.host.recording import Manifest
from node_agent.host.sysroot import ATTRIBUTE_LIMIT, PCI_DEVICES, Sysroot
from node_agent.model.errors import BadInput
from node_agent.model.gpu import Gpu

_FUNCTION_FILES = (
    *("class", "vendor", "device", "subsystem_vendor", "subsystem_device", "revision"),
    *("numa_node", "local_cpulist", "driver_override", "reset_method", "boot_vga"),
    *("irq", "resource", "power_state", "power/runtime_status"),
    *("sriov_totalvfs", "sriov_numvfs", "sriov_offset", "sriov_stride", "sriov_vf_device"),
    *("aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"),
    *(f"aer_rootport_total_err_{kind}" for kind in ("cor", "nonfatal", "fatal")),
    *(f"{vgpu.VENDOR_VFIO}/{name}" for name in ("creatable_vgpu_types", "current_vgpu_type")),
)
# The kernel reads these from the device, which wakes it.
_WAKING_FILES = ("current_link_speed", "current_link_width", "max_link_speed", "max_link_width")
_CONFIG_HEADER_BYTES = 64
_MDEV_TYPE_FILES = ("name", "description", "device_api", "available_instances")
_LINK_FOLDERS = (scan.MDEV_PARENTS, "sys/bus/mdev/devices")


@dataclass(frozen=True, slots=True)
class Captured:
    """A summary of a saved capture. `size` is in bytes."""

    functions: int
    size: int
    warnings: tuple[str, ...]


def capture(
    root: Sysroot, target: Path, gpus: Sequence[Gpu], evidence: Evidence | None = None
) -> Captured:
    recorder, evidence = _Recorder(root), evidence or Evidence()
    functions = scan.list_functions(root)
    for name in functions:
        recorder.add_function(f"{PCI_DEVICES}/{name}")
    recorder.add_machine()
    recorder.add_nameplates(gpus)
    if names := pci_names.excerpt(root, (gpu.id for gpu in gpus)):
        recorder.entries[pci_names.LOCATIONS[0]] = names.encode()
    manifest = Manifest(
        archive.FORMAT_VERSION,
        __version__,
        evidence.recorded_at,
        evidence.nova_files,
        evidence.nova_release,
    )
    recorder.entries |= {**evidence.files, archive.MANIFEST: msgspec.json.encode(manifest) + b"\n"}
    _save(recorder.entries, target)
    warnings = tuple(dict.fromkeys((*recorder.attributes.warnings, *evidence.warnings)))
    return Captured(len(functions), target.stat().st_size, warnings)


class _Recorder:
    def __init__(self, root: Sysroot) -> None:
        self.root = root
        self.attributes = Attributes(root)
        self.entries: dict[str, bytes | Link | None] = dict.fromkeys(("dev", "proc", PCI_DEVICES))
        """The content of each entry by its real path, with None for a folder."""

    def add_function(self, link: str) -> None:
        self._add_links(*posixpath.split(link))
        path = self._enter(link)
        if path is None:
            return
        names = self.attributes.names(path)
        self._add_files(path, _FUNCTION_FILES)
        is_awake = not is_suspended(self.attributes, path)
        if is_awake:
            self._add_files(path, _WAKING_FILES)
        if is_awake or answers_asleep(self.attributes, path):
            self._add_files(path, ["config"], _CONFIG_HEADER_BYTES)
        virtual = (name for name in names if name.startswith("virtfn"))
        self._add_links(path, "driver", "iommu_group", "physfn", *virtual)
        for kind in self._subfolders(f"{path}/{vgpu.MDEV_TYPES}"):
            self._add_files(kind, _MDEV_TYPE_FILES)
            self._add_folder_of_links(f"{kind}/devices")
        self._subfolders(f"{path}/{vgpu.VFIO_DEVICE}")
        for name in filter(vgpu.UUID.fullmatch, names):
            if mdev := self._enter(f"{path}/{name}"):
                self._add_links(mdev, "mdev_type", "iommu_group", "driver")

    def add_machine(self) -> None:
        for folder in _LINK_FOLDERS:
            self._add_folder_of_links(folder)
        for group in self._subfolders(IOMMU_GROUPS):
            self._add_files(group, ("name", "type", "reserved_regions"))
            self._add_folder_of_links(f"{group}/devices")
        for driver in self._subfolders("sys/bus/pci/drivers"):
            self._add_links(driver, "module", *(n for n in self.root.listdir(driver) if ":" in n))
        for node in scan.numa_node_ids(self.attributes):
            if real := self._enter(f"{scan.NUMA_NODES}/node{node}"):
                self._add_files(real, ("cpulist", "distance", "meminfo"))
        self._enter(scan.VGPU_MANAGER)
        for folder in filter(None, map(self._enter, refusals.PARAMETER_FOLDERS)):
            self._add_files(folder, [refusals.UNSAFE_INTERRUPTS])
        kernel, release = posixpath.split(scan.KERNEL_RELEASE)
        if real := self._enter(kernel):
            self._add_files(real, [release])
        for mdev in mdevctl.read_definitions(self.root):
            self.entries[f"{mdevctl.DEFINITIONS}/{mdev.parent}/{mdev.uuid}"] = mdevctl.render(mdev)
        if claims := framebuffers.excerpt(self.root):
            self.entries[framebuffers.IOMEM] = claims
        vfio_folders = (scan.VFIO_NODES, f"{scan.VFIO_NODES}/devices")
        for folder in filter(None, map(self._enter, vfio_folders)):
            # Opening a VFIO node can make a guest fail to start, so only its name is recorded.
            for path in (f"{folder}/{name}" for name in self.attributes.names(folder)):
                self.entries[path] = None if self.root.is_dir(path) else b""

    def add_nameplates(self, gpus: Sequence[Gpu]) -> None:
        """Record the slots and the versions. Of what NVIDIA's driver says, the UUID is left out."""
        for slot in self._subfolders(nameplates.SLOTS):
            self._add_files(slot, ["address"])
        for gpu, plate in zip(
            gpus, nameplates.Nameplates(self.root).read(gpus).values(), strict=True
        ):
            if plate.driver_version and (
                module := self._enter(f"{nameplates.MODULES}/{gpu.driver}")
            ):
                self._add_files(module, ["version"])
            if gpu.driver == "nvidia":
                self.entries |= nvidia.excerpt(self.root, gpu.address, plate.firmware)
            elif plate.firmware and (path := self._enter(f"{PCI_DEVICES}/{gpu.address}")):
                self.entries[f"{path}/{nameplates.AMD_FIRMWARE}"] = plate.firmware.encode()

    def _enter(self, path: str) -> str | None:
        """Record a folder and return its real path, or None if there is no such folder."""
        real = self.root.resolve(path) if self.root.is_dir(path) else None
        if real:
            self.entries[real] = None
        return real

    def _subfolders(self, path: str) -> list[str]:
        real = self._enter(path)
        names = self.attributes.names(real) if real else []
        return [folder for name in names if (folder := self._enter(f"{real}/{name}"))]

    def _add_files(self, folder: str, names: Iterable[str], limit: int = ATTRIBUTE_LIMIT) -> None:
        for path in (f"{folder}/{name}" for name in names):
            try:
                self.entries[path] = self.root.read(path, limit)
            except FileNotFoundError:
                continue
            except OSError as error:
                self.attributes.warn(path, f"is left out: {error.strerror}")

    def _add_folder_of_links(self, path: str) -> None:
        if real := self._enter(path):
            self._add_links(real, *self.attributes.names(real))

    def _add_links(self, folder: str, *names: str) -> None:
        for path in (f"{folder}/{name}" for name in names):
            try:
                self.root.readlink(path)
            except OSError:
                continue
            if target := self._enter(path) or self.root.resolve(path):
                self.entries[path] = Link(posixpath.relpath(f"/{target}", f"/{folder}"))
            else:
                self.attributes.warn(path, "is left out: it points outside the sysroot")


def _save(entries: dict[str, bytes | Link | None], target: Path) -> None:
    """Write the tarball atomically, so that a failure leaves an earlier capture intact."""
    remedy = "Name a file in a folder that you can write to."
    try:
        if target.exists() and not target.is_file():
            raise BadInput("CaptureFailed", f"{target} is not a regular file", remedy)
        with (
            tempfile.TemporaryDirectory(prefix=".capture-", dir=target.parent) as scratch,
            files.replacing(target, Path(scratch, "draft")) as file,
        ):
            _write_tarball(entries, file)
    except OSError as error:
        cause = f"Cannot write {target}: {error.strerror}"
        raise BadInput("CaptureFailed", cause, remedy) from None


def _write_tarball(entries: dict[str, bytes | Link | None], file: BinaryIO) -> None:
    """Write the entries without times or owners, so that the same host gives the same bytes."""
    with (
        gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tarball,
    ):
        for path, content in sorted(entries.items()):
            member = tarfile.TarInfo(path)
            if isinstance(content, bytes):
                member.size = len(content)
                tarball.addfile(member, io.BytesIO(content))
                continue
            if content is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            else:
                member.type, member.linkname = tarfile.SYMTYPE, content.target
            tarball.addfile(member)
