"""The messages of the device plugin API v1beta1 and of PodResources v1, as far as they are used.

They are built from this table, so no generated code ties the agent to one version of protobuf.
A field's number is its place in the list. `*` marks one that repeats.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELDS = {
    "Empty": (),
    "DevicePluginOptions": ("pre_start_required bool", "get_preferred_allocation_available bool"),
    "RegisterRequest": (
        "version string",
        "endpoint string",
        "resource_name string",
        "options DevicePluginOptions",
    ),
    "NUMANode": ("id int64",),
    "TopologyInfo": ("nodes *NUMANode",),
    "Device": ("id string", "health string", "topology TopologyInfo"),
    "ListAndWatchResponse": ("devices *Device",),
    "Ids": ("ids *string",),
    "IdsByContainer": ("containers *Ids",),
    "ContainerPreferredAllocationRequest": (
        "available *string",
        "must_include *string",
        "size int32",
    ),
    "PreferredAllocationRequest": ("containers *ContainerPreferredAllocationRequest",),
    # On the wire a map is a list of its entries.
    "Variable": ("name string", "value string"),
    "DeviceSpec": ("container_path string", "host_path string", "permissions string"),
    "ContainerAllocateResponse": ("environment *Variable", "mounts *Empty", "devices *DeviceSpec"),
    "AllocateResponse": ("containers *ContainerAllocateResponse",),
    "ContainerDevices": ("resource_name string", "ids *string"),
    "ContainerResources": ("name string", "devices *ContainerDevices"),
    "PodResources": ("name string", "namespace string", "containers *ContainerResources"),
    "ListPodResourcesResponse": ("pods *PodResources",),
}


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, (field, written) in enumerate(map(str.split, fields), 1):
            kind = written.removeprefix("*")
            message.field.add(
                name=field,
                number=number,
                label=kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED,
                type=getattr(kinds, f"TYPE_{'MESSAGE' if kind in _FIELDS else kind.upper()}"),
                type_name=f".{kind}" if kind in _FIELDS else None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _FIELDS}


MESSAGES = _build()
