"""The one option in [lifecycle] that belongs to the core, since every device change uses it."""

from node_agent.conf.group import Group, seconds


class DeviceOptions(Group, section="lifecycle"):
    """How long the kernel may take to change a device."""

    device_timeout: float = seconds(
        "Seconds to wait for the kernel to create or remove one vGPU, or to unbind a driver.",
        default=20,
        max=600,
        mutable=True,
    )
