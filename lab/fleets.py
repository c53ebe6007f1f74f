"""Hypervisor objects as agents publish them, for fleets too large to build host by host."""

from collections.abc import Iterable, Sequence
from typing import Any

from node_agent.features.fleet import reader
from node_agent.model.hypervisor import ZONE_LABEL

Json = dict[str, Any]

A2, A100 = "10de:25b6", "10de:20f1"
_MODELS = {A2: "NVIDIA A2", A100: "NVIDIA A100 40GB"}
CURRENT = {"libvirt": "10.0.0", "qemu": "8.2.2", "kernel": "6.12.9-cloud-amd64", "nova": "2025.1"}


def whole_card(free: int = 1, **fields: object) -> Json:
    slots = [{"form": "whole", "used": 1 - free, "free": free}]
    return {"id": A100, "model": _MODELS[A100], "held": not free, "slots": slots, **fields}


def vgpu_card(free: dict[str, int], **fields: object) -> Json:
    slots = [{"form": "mdev", "type": kind, "used": 0, "free": n} for kind, n in free.items()]
    return {"id": A2, "model": _MODELS[A2], "slots": slots, **fields}


def guest(
    name: str, *devices: str, vcpus: int = 1, memory: int = 1024, running: bool = True
) -> Json:
    """Each device is an mdev type, or "whole"."""
    needs = [
        {"form": "whole", "card": A100, "model": _MODELS[A100], "obstacle": "it is on vfio-pci"}
        if device == "whole"
        else {"form": "mdev", "card": A2, "model": _MODELS[A2], "type": device}
        for device in devices
    ]
    sizes = {"vcpus": vcpus, "memoryMiB": memory}
    return {"id": f"id-{name}", "name": name, "running": running, **sizes, "needs": needs}


def hypervisor(
    name: str,
    cards: Sequence[Json] = (),
    guests: Sequence[Json] = (),
    *,
    zone: str | None = None,
    capacity: tuple[int, int] | None = None,
    maintenance: str | None = None,
    **versions: str | None,
) -> Json:
    """`capacity` is what is free, in vCPUs and MiB."""
    have = {**CURRENT, **versions}
    details = {
        "kernel": have["kernel"],
        "libvirt": {
            "backend": "qemu",
            "version": have["libvirt"],
            "hypervisorVersion": have["qemu"],
        },
        "mobility": {"novaVersion": have["nova"], "cards": list(cards), "guests": list(guests)},
    }
    status: Json = {"gpu": details}
    if capacity:
        status["capacity"] = {"cpu": capacity[0] + 2, "memory": f"{capacity[1] + 1024}Mi"}
        status["allocation"] = {"cpu": "2000m", "memory": "1Gi"}
    metadata = {"name": name, "labels": {ZONE_LABEL: zone} if zone else {}}
    spec = {"maintenance": maintenance} if maintenance else {}
    return {"kind": "Hypervisor", "metadata": metadata, "spec": spec, "status": status}


def parsed(documents: Iterable[Json]) -> reader.Fleet:
    return reader.parse(documents, reader.everyone)


def busy_host(name: str, cards: int, sizes: Sequence[int], **options: Any) -> Json:
    """A host of A100s, with a guest for each of `sizes` that holds so many."""
    held = [whole_card(int(number >= sum(sizes))) for number in range(cards)]
    residents = [guest(f"{name}-{n}", *["whole"] * size) for n, size in enumerate(sizes)]
    return hypervisor(name, held, residents, **options)


L40S, L40S_MODEL = "10de:26b9", "NVIDIA L40S"
L40S_TYPES = {"L40S-12Q": ("1153", 4), "L40S-24Q": ("1155", 2), "L40S-48Q": ("1156", 1)}
"""Each type's id, and how many fit on a card."""


def sliced_host(name: str, cards: Sequence[tuple[str, int]], **options: Any) -> Json:
    """A host of L40S that takes orders. Each card is a type or "L40S", and its number of guests."""
    described, reshapable = [], []
    residents: list[Json] = []
    for index, (kind, used) in enumerate(cards):
        address = f"0000:{index + 16:02x}:00.0"
        number, size = L40S_TYPES.get(kind, (None, 1))
        form = {"form": "vgpu", "type": number} if number else {"form": "whole"}
        slots = form | {"used": used, "free": size - used, "liveMigratable": bool(number)}
        slots |= {"label": f"NVIDIA {kind}"} if number else {}
        card = {"gpu": address, "id": L40S, "model": L40S_MODEL, "held": used > 0}
        described.append(card | {"slots": [slots]})
        abilities = {"canShare": True, "canPassThrough": True}
        reshapable.append({"gpu": address, "tag": f"{name} {index}", **abilities})
        needs = {"needs": [form | {"card": L40S, "model": L40S_MODEL}], "cards": [address]}
        residents += (guest(f"{name}-{index}-{n}") | needs for n in range(used))
    document = hypervisor(name, described, residents, **options)
    types = [
        {"model": L40S_MODEL, "id": number, "name": kind, "count": size}
        for kind, (number, size) in L40S_TYPES.items()
    ]
    document["status"]["gpu"]["reshapable"] = {"cards": reshapable, "types": types}
    return document
