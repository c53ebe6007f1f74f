"""Tells which reads would wake a device."""

from node_agent.host.attributes import Attributes

_LIGHT_SLEEP = (b"D1", b"D2", b"D3hot")


def is_suspended(attributes: Attributes, path: str) -> bool:
    """Whether the device sleeps, so that reading its link's state would wake it."""
    power = attributes.raw(f"{path}/power_state")
    runtime = attributes.raw(f"{path}/power/runtime_status")
    if power == b"D3cold" and runtime in (b"active", b"error"):
        return False  # The kernel notes a device that has stopped answering as D3cold.
    return power in (*_LIGHT_SLEEP, b"D3cold") or runtime in (b"suspended", b"suspending")


def answers_asleep(attributes: Attributes, path: str) -> bool:
    """Whether a suspended device's config space can be read. Only D3cold makes that wake it."""
    return attributes.raw(f"{path}/power_state") in _LIGHT_SLEEP
