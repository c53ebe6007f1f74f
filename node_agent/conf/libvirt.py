"""The [libvirt] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.conf.types import Seconds


class LibvirtOptions(Group, section="libvirt"):
    """How to reach libvirt."""

    enabled: bool = option(
        cfg.BoolOpt,
        default=True,
        help="Set it to false on a node that has no libvirt, and so none of its guests.",
    )
    uri: str | None = option(
        cfg.StrOpt,
        regex=r"^([a-z][a-z0-9+]*:.*)?$",
        help="libvirt's address, such as qemu:///system, ch:///system or "
        "qemu+tcp://127.0.0.1/system. By default, whichever of the first two answers.",
    )
    timeout: float = option(
        cfg.Opt,
        type=Seconds(600),
        default=10,
        help="Seconds that one reading of libvirt may take before it counts as unreachable.",
    )
