"""Keeps the Hypervisor's status small enough to be stored, whatever the sources have given."""

import json
from typing import Any

from node_agent.documents import fingerprint
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json
from node_agent.model.text import listed

MAX_BYTES = 768 << 10
"""Half of what etcd stores by default. The rest is for the conditions and for other writers."""
LIST_BYTES = 64 << 10
"""The limit on each list that is still of use when it is cut short."""

_LISTS = ("vendorDevices", "findings")
_ESSENTIAL = ("fences", "fencesKnown", "guestsKnown", "count")
_TYPE_LISTS = ("mdevTypes", "vgpuTypes")


def fit(fields: Json, limit: int = MAX_BYTES) -> tuple[Json, Verdict | None]:
    """Return the fields cut to `limit`, and a verdict that names what is left out, if anything.

    Every GPU's entry and every fence stay. Of the other parts, the largest go first, and go whole:
    a reader takes an absent part for unknown, and would take a shortened one for the truth.
    """
    fields, gpu = dict(fields), dict(fields["gpu"])
    fields["gpu"], left_out = gpu, []
    for name in _LISTS:
        whole = gpu.get(name, [])
        if _size(whole) > LIST_BYTES:
            gpu[name] = _first(sorted(whole, key=_is_routine))
            left_out.append(f"{len(whole) - len(gpu[name])} of the {len(whole)} gpu.{name}")
    if _size(fields["gpuDevices"]) > MAX_BYTES // 2:
        no_types: Json = {name: [] for name in _TYPE_LISTS}
        fields["gpuDevices"] = [each | no_types for each in fields["gpuDevices"]]
        left_out.append("the vGPU types of gpuDevices")
    parts = [(gpu, name, f"gpu.{name}") for name in gpu if name not in _ESSENTIAL]
    parts += ((fields, name, name) for name in fields if name not in ("gpu", "gpuDevices"))
    if _is_plainly_within(fields, limit):
        parts = []
    for parent, name, path in sorted(parts, key=lambda part: -_size(part[0][part[1]])):
        if _size(fields) <= limit:
            break
        del parent[name]
        left_out.append(path)
    if "gpu.guests" in left_out:
        gpu["guestsKnown"] = False
    if not left_out:
        return fields, None
    message = (
        f"The status would be too large, so this is left out: {listed(left_out, 20)}. Every GPU's "
        "health and every fence are published. `node-agent discover` and `doctor` show the rest. "
        "Remove what has grown, such as surplus vendor files."
    )
    return fields, Verdict(False, "StatusTooLarge", message)


def _is_plainly_within(fields: Json, limit: int) -> bool:
    """Tell quickly that the fields fit, by an encoder that escapes less than the server does."""
    text = fingerprint(fields)
    return text.isascii() and len(text) + 5 * sum(map(text.count, b"<>&\x7f")) <= limit


def _is_routine(entry: Json) -> tuple[bool, bool]:
    """Order vendors' devices with the broken ones first, and then those on the PCI bus."""
    return entry.get("healthy") is not False, "pciAddress" not in entry


def _first(entries: list[Json]) -> list[Json]:
    kept, room = [], LIST_BYTES - 1
    for entry in entries:
        if (size := _size(entry) + 1) <= room:
            kept.append(entry)
            room -= size
    return kept


def _size(value: Any) -> int:
    """Return the size as the API server stores it. Go writes each of <, > and & in six bytes."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&"))
