"""The [libvirt] group."""

from oslo_config import cfg

from node_agent.conf.types import Seconds

GROUP = "libvirt"
OPTIONS = [
    cfg.BoolOpt(
        "enabled",
        default=True,
        help="Set it to false on a node that has no libvirt, and so none of its guests.",
    ),
    cfg.StrOpt(
        "uri",
        regex=r"^([a-z][a-z0-9+]*:.*)?$",
        help="libvirt's address, such as qemu:///system, ch:///system or "
        "qemu+tcp://127.0.0.1/system. By default, whichever of the first two answers.",
    ),
    cfg.Opt(
        "timeout",
        type=Seconds(600),
        default=10,
        help="Seconds that one reading of libvirt may take before it counts as unreachable.",
    ),
]
