"""Reads the file in which the kubelet records the devices that it has given to each container."""

import os

import msgspec

from node_agent import files
from node_agent.features.kubelet.model import PodDevices
from node_agent.model.errors import Unreachable
from node_agent.model.text import one_line

FILE = "kubelet_internal_checkpoint"


class _Entry(msgspec.Struct, rename="pascal"):
    pod_uid: str = msgspec.field(name="PodUID")
    container_name: str
    resource_name: str
    ids_by_numa_node: dict[str, list[str]] = msgspec.field(name="DeviceIDs")


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


def read(directory: str) -> tuple[PodDevices, ...]:
    """Return each container's devices, with the pod's UID for its name. Some may have ended."""
    path = os.path.join(directory, FILE)
    try:
        entries = msgspec.json.decode(files.read_bytes(path), type=_Checkpoint).data
    except FileNotFoundError:  # The kubelet writes it when the first plugin registers.
        return ()
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        why = one_line(getattr(error, "strerror", None) or str(error), 200)
        cause = f"The kubelet's checkpoint {path} cannot be read ({why})"
        remedy = "Check [kubelet] directory, and that the agent may read the file."
        raise Unreachable("KubeletUnreachable", cause, remedy) from None
    return tuple(
        PodDevices(
            "",
            one_line(each.pod_uid, 64),
            each.container_name,
            each.resource_name,
            tuple(sorted({device for ids in each.ids_by_numa_node.values() for device in ids})),
        )
        for each in entries.pod_device_entries or ()
    )
