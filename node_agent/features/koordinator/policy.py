"""The node's Device object, in the form that Koordinator's scheduler parses."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.model.gpu import Gpu, Health
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.reasons import FaultReason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.usage import Unit
from node_agent.model.vendor import VendorDevice
from node_agent.policy import status, usage

PARTITIONS = "scheduling.koordinator.sh/gpu-partitions"
# By default etcd takes objects of 1.5 MiB, and Kubernetes allows 256 KiB for all annotations.
DEVICES_BYTES = 1 << 20
PARTITIONS_BYTES = 192 << 10

_LABELS = "node.koordinator.sh/gpu-"
OWN_METADATA = (PARTITIONS, *(_LABELS + name for name in ("vendor", "model", "partition-policy")))
_WHOLE = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
_UNPREFIXED = ("gpu-core", "gpu-memory", "gpu-memory-ratio")
_HEALTHY = Verdict(True, "DeviceHealthy", "No fault is known.")


@dataclass(frozen=True, slots=True)
class Wanted:
    """The desired content of the Device object, and notes on what was left out."""

    labels: dict[str, str]
    annotations: dict[str, str]
    devices: list[Json]
    notes: list[str]
    oversized_files: list[str]
    """The vendor files that are left out, since the object would be too large with them."""


def wanted(
    snapshot: Snapshot,
    earlier: Sequence[Json],
    now: str,
    minors: Mapping[PciAddress, int] | None = None,
) -> Wanted:
    """Return the desired object.

    Conditions keep their times from the `earlier` devices. `minors` are the driver's own.
    """
    notes: list[str] = []
    oversized = _oversized_files(snapshot, now)
    devices = _numbered(_all_devices(snapshot, oversized), minors or {}, notes)
    labels, annotations = {}, {}
    if devices:
        first = next((each for each in devices if each.file), devices[0])
        labels = {"vendor": _label(first.vendor.lower()), "model": _label(first.model)}
    if table := _partitions(devices):
        annotations[PARTITIONS] = json.dumps(table, separators=(",", ":"))
        honored = any(each.must_honor_partition for each in devices)
        labels["partition-policy"] = "Honor" if honored else "Prefer"
    conditions = {each.get("id"): each.get("conditions") or () for each in earlier}
    gpus = {gpu.address: gpu for gpu in snapshot.host.gpus}
    described = []
    for device in sorted(devices, key=lambda each: each.minor or 0):
        gpu = gpus.get(device.address) if device.address else None
        verdict = _verdict(device, snapshot)
        last = {each.get("type"): each for each in conditions.get(device.uuid, ())}
        described.append(_describe(device, gpu, verdict, last, now))
    labels = {_LABELS + name: value for name, value in labels.items() if value}
    return Wanted(labels, annotations, described, notes, oversized)


def _all_devices(snapshot: Snapshot, without_files: Collection[str]) -> list[VendorDevice]:
    vendor = snapshot.host.vendor
    plain = (
        VendorDevice(
            "", gpu.vendor, gpu.model, str(address), address=address, numa_node=gpu.numa_node
        )
        for address, gpu in snapshot.health.gpus.items()
        if not vendor.at(address)
    )
    return [*(each for each in vendor.devices if each.file not in without_files), *plain]


def _oversized_files(snapshot: Snapshot, now: str) -> list[str]:
    """Return the vendor files for which there is no room. The smallest are given room first."""
    by_file: dict[str, list[VendorDevice]] = {}
    for device in snapshot.host.vendor.devices:
        by_file.setdefault(device.file, []).append(device)
    sizes = {
        file: (
            sum(_size(_describe(each, None, _verdict(each, snapshot), {}, now)) for each in found),
            _size(_partitions(found)),
        )
        for file, found in by_file.items()
    }
    oversized, used, used_by_table = [], 0, 0
    for file in sorted(sizes, key=lambda each: sum(sizes[each])):
        devices, table = sizes[file]
        if used + devices > DEVICES_BYTES or used_by_table + table > PARTITIONS_BYTES:
            oversized.append(file)
        else:
            used, used_by_table = used + devices, used_by_table + table
    return sorted(oversized)


def _size(document: object) -> int:
    return len(json.dumps(document, separators=(",", ":")))


def _numbered(
    devices: Sequence[VendorDevice], minors: Mapping[PciAddress, int], notes: list[str]
) -> list[VendorDevice]:
    """Return the devices whose minor is known and their own.

    koordlet gives a container the GPU that has the minor, so a guess would give it another's.
    """
    by_driver = [each for each in devices if each.address in minors]
    corrections: dict[tuple[str, int], int] = {}
    for each in by_driver:
        if each.address and each.minor is not None and each.minor != minors[each.address]:
            corrections[each.vendor, each.minor] = minors[each.address]
            notes.append(
                f"{each.file} gives {each.address} the minor {each.minor}, and the driver's "
                f"{minors[each.address]} is used instead."
            )
    numbered: dict[int, VendorDevice] = {}
    unknown, repeated = [], []
    for device in (*by_driver, *(each for each in devices if each.address not in minors)):
        minor = minors.get(device.address, device.minor) if device.address else device.minor
        if minor is None:
            unknown.append(device.uuid)
        elif minor in numbered:
            repeated.append(f"{device.uuid} ({minor})")
        else:
            links = tuple(
                replace(k, minors=tuple(corrections.get((device.vendor, m), m) for m in k.minors))
                for k in device.links
            )
            numbered[minor] = replace(device, minor=minor, links=links)
    if unknown:
        notes.append(
            f"Left out, since neither NVIDIA's driver nor a vendor file gives a minor: "
            f"{listed(unknown, 8)}."
        )
    if repeated:
        notes.append(f"Left out, since another device has the same minor: {listed(repeated, 8)}.")
    return list(numbered.values())


def _partitions(devices: Sequence[VendorDevice]) -> dict[str, list[Json]]:
    groups: dict[tuple[int, ...], str] = {}
    for device in devices:
        for link in device.links:
            groups.setdefault(tuple(sorted({device.minor or 0, *link.minors})), link.type)
    table: dict[str, list[Json]] = {}
    for minors in sorted(groups, key=lambda each: (len(each), each)):
        # The score must be a number: with a string, the scheduler drops the whole table.
        entry = known(minors=list(minors), gpuLinkType=groups[minors] or None, allocationScore=1)
        table.setdefault(str(len(minors)), []).append(entry)
    return table


def _verdict(device: VendorDevice, snapshot: Snapshot) -> Verdict:
    """Say whether Koordinator may schedule the device. Pods are ignored: it tracks those itself."""
    if device.healthy is False:
        return Verdict(False, _reason(device.error_code), device.complaint)
    if device.address is None:
        return _HEALTHY
    if (health := snapshot.health.gpus.get(device.address)) is None:
        return Verdict(False, "DeviceGone", f"There is no GPU at {device.address}.")
    obstacle = usage.why_not_give_out(
        snapshot.usage, Unit((device.address,)), usage.Handout.POD_SCHEDULER
    )
    if obstacle is None:
        return _HEALTHY
    if health.health is Health.UNHEALTHY or health.reason == FaultReason.NOT_ANSWERING:
        return Verdict(False, health.reason or "Unknown", health.message or "")
    if health.fence and health.is_fenced:
        return Verdict(False, "Fenced", health.fence.reason)
    return Verdict(False, obstacle.reason, str(obstacle.error()))


def _describe(
    device: VendorDevice, gpu: Gpu | None, verdict: Verdict, last: Mapping[str, Json], now: str
) -> Json:
    resources = {(f"koordinator.sh/{k}" if k in _UNPREFIXED else k): v for k, v in device.resources}
    node = gpu.numa_node if gpu and gpu.numa_node is not None else device.numa_node
    topology = known(
        socketID=-1 if device.socket is None else device.socket,
        nodeID=-1 if node is None else node,
        pcieID=gpu.upstream[0] if gpu and gpu.upstream else device.pcie or "",
        busID=str(device.address) if device.address else None,
    )
    return known(
        type="gpu",
        id=device.uuid,
        minor=device.minor,
        health=bool(verdict.ok),
        resources=_WHOLE | resources,
        topology=topology if device.address or node is not None or device.pcie else None,
        conditions=status.conditions({"Healthy": verdict}, last, now),
    )


def _reason(code: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_]", "", code)
    return word if word[:1].isalpha() else f"Error{word}" if word else "Unknown"


def _label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:63].rstrip("._-")
