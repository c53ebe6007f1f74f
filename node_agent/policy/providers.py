"""The names and UUIDs of a host's providers. The names are Nova's."""

import contextlib
import functools
import uuid
from dataclasses import dataclass

from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider

# The agent's UUIDs derive from this, which proves a provider its own even without a state file.
_NAMESPACE = uuid.UUID("6f0c3a52-8d1e-4b57-9a44-2e7b5c91d0a3")


@dataclass(frozen=True, slots=True)
class Device:
    """The function that a child provider stands for, according to its name."""

    function: PciAddress
    is_mdev_parent: bool


def own_uuid(name: str, parent_uuid: str | None = None) -> str:
    return str(uuid.uuid5(_NAMESPACE, f"{parent_uuid or ''}/{name}"))


def fence_consumer(root_uuid: str) -> str:
    """Return the consumer of the agent's own allocation in a tree."""
    return own_uuid("fence consumer", root_uuid)


def closing_consumer(root_uuid: str, number: int) -> str:
    """Return one of the consumers that take the root's free memory while Nova is restarted."""
    return own_uuid(f"closing consumer {number}", root_uuid)


def is_own(provider: Provider) -> bool:
    return provider.uuid == own_uuid(provider.name, provider.parent_uuid)


def child_name(root_name: str, device: Device) -> str:
    if device.is_mdev_parent:
        return f"{root_name}_{device.function.node_device}"
    return f"{root_name}_{str(device.function).upper()}"


@functools.lru_cache(maxsize=4096)  # Each snapshot asks for every provider, several times.
def device_of(root_name: str, name: str) -> Device | None:
    if not name.startswith(f"{root_name}_"):
        return None
    suffix = name[len(root_name) + 1 :]
    if function := PciAddress.from_node_device(suffix):
        return Device(function, is_mdev_parent=True)
    with contextlib.suppress(ValueError):
        return Device(PciAddress.parse(suffix), is_mdev_parent=False)
    return None


def same_host(one: str, other: str) -> bool:
    """Whether two names mean one host: hv1 and hv1.a.org do, but hv1.a.org and hv1.b.org do not."""
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]


def libvirt_name(host: Host, name: str) -> str:
    """Return libvirt's hostname, which Nova gives its root, if it means `name`; else `name`."""
    view = host.libvirt.view
    return view.hostname if view and view.hostname and same_host(view.hostname, name) else name


def is_novas(root: Provider) -> bool:
    """Whether nova-compute reports to this root. With only dedicated CPUs it has PCPU, not VCPU."""
    return "VCPU" in root.inventories or "PCPU" in root.inventories
