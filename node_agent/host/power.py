"""Tells whether reading a device would wake it."""

from node_agent.host.attributes import Attributes


def is_suspended(attributes: Attributes, path: str) -> bool:
    power = attributes.raw(f"{path}/power_state")
    runtime = attributes.raw(f"{path}/power/runtime_status")
    if power == b"D3cold" and runtime in (b"active", b"error"):
        return False  # The kernel notes a device that has stopped answering as D3cold.
    return power in (b"D1", b"D2", b"D3hot", b"D3cold") or runtime in (b"suspended", b"suspending")
