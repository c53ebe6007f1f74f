"""Reads a device's config space without waking it."""

from node_agent.host.attributes import Attributes
from node_agent.model.gpu import Health


def is_suspended(attributes: Attributes, path: str) -> bool:
    if attributes.raw(f"{path}/power_state") in (b"D1", b"D2", b"D3hot", b"D3cold"):
        return True
    return attributes.raw(f"{path}/power/runtime_status") in (b"suspended", b"suspending")


def bus_health(attributes: Attributes, path: str) -> Health:
    """Whether a physical function answers on the bus. One that has fallen off reads all ones."""
    if is_suspended(attributes, path):
        return Health.UNKNOWN
    try:
        ids = attributes.root.read(f"{path}/config", 4)
    except FileNotFoundError:
        return Health.UNKNOWN
    except OSError as error:
        attributes.warn(f"{path}/config", f"cannot be read: {error.strerror}")
        return Health.UNKNOWN
    if len(ids) < 4:
        return Health.UNKNOWN
    return Health.UNHEALTHY if ids == b"\xff" * 4 else Health.HEALTHY
