"""The node's Device object, in the form that Koordinator's scheduler parses."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.model.gpu import Gpu, Health
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind, Topic
from node_agent.model.vendor import VendorDevice
from node_agent.policy import status, usage
from node_agent.policy.usage import Unit

PARTITIONS = "scheduling.koordinator.sh/gpu-partitions"

_LABELS = "node.koordinator.sh/gpu-"
OWN_METADATA = (PARTITIONS, *(_LABELS + name for name in ("vendor", "model", "partition-policy")))
_WHOLE = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
_UNPREFIXED = ("gpu-core", "gpu-memory", "gpu-memory-ratio")
_HEALTHY = Verdict(True, "DeviceHealthy", "No fault is known.")
_SCHEDULER = usage.Asker(
    chooses=True,
    does_without=frozenset(Topic) - {Topic.FENCES},
    ignores=lambda holding: holding.holder.kind in (HolderKind.POD, HolderKind.PROCESS),
)


@dataclass(frozen=True, slots=True)
class Wanted:
    """The desired content of the Device object, and notes on what was left out."""

    labels: dict[str, str]
    annotations: dict[str, str]
    devices: list[Json]
    notes: list[str]


def wanted(snapshot: Snapshot, earlier: Sequence[Json], now: str) -> Wanted:
    """Return the desired object. Conditions keep their times from the `earlier` devices."""
    notes: list[str] = []
    devices = list(_numbered(_all_devices(snapshot), notes))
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
    return Wanted({_LABELS + k: v for k, v in labels.items() if v}, annotations, described, notes)


def _all_devices(snapshot: Snapshot) -> list[VendorDevice]:
    vendor = snapshot.host.vendor
    plain = (
        VendorDevice(
            "", gpu.vendor, gpu.model, str(address), address=address, numa_node=gpu.numa_node
        )
        for address, gpu in snapshot.health.gpus.items()
        if not vendor.at(address)
    )
    return [*vendor.devices, *plain]


def _numbered(devices: Sequence[VendorDevice], notes: list[str]) -> Iterator[VendorDevice]:
    """Yield the devices with unique minors, since the scheduler knows a device by nothing else."""
    stated, taken = {each.minor for each in devices}, set[int | None]()
    unused = (minor for minor in itertools.count() if minor not in stated)
    for device in devices:
        if device.minor is None:
            yield replace(device, minor=next(unused))
        elif device.minor in taken:
            notes.append(
                f"{device.uuid} of {device.file} is left out: minor {device.minor} is taken."
            )
        else:
            taken.add(device.minor)
            yield device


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
    obstacle = usage.why_not_give_out(snapshot.usage, Unit((device.address,)), _SCHEDULER)
    if obstacle is None:
        return _HEALTHY
    if health.health is Health.UNHEALTHY or health.reason == "NotAnswering":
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
