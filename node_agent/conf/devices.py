"""The option of [lifecycle] that applies to every change of a device."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Seconds


class DeviceOptions(Group, section="lifecycle"):
    """How long the kernel may take to change a device."""

    device_timeout: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=20,
        mutable=True,
        help="Seconds to wait for the kernel to create or remove one vGPU, or to unbind a driver.",
    )
