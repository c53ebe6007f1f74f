"""The [nova] group."""

from oslo_config import cfg

from node_agent.model.nova import Release

GROUP = "nova"
USUAL_FILES = (
    "/etc/nova/nova.conf",
    "/etc/nova/nova-compute.conf",
    "/etc/nova/nova.conf.d",
    "/etc/nova/nova-compute.conf.d",
)
OPTIONS = [
    cfg.ListOpt(
        "config_files",
        mutable=True,
        help="nova-compute's own configuration files and folders, in its order. By default "
        f"those of {', '.join(USUAL_FILES)} that exist, and none under a sysroot. With none, "
        "there is no Nova.",
    ),
    cfg.StrOpt(
        "version",
        regex=r"^(20[0-9]{2}\.[12])?$",
        mutable=True,
        help="Nova's release, such as 2025.1. What needs a newer one is not generated.",
    ),
    cfg.ListOpt(
        "other_aliases",
        default=[],
        mutable=True,
        help="PCI aliases that are meant for other hosts' devices, and need match none here.",
    ),
]


def release(conf: cfg.ConfigOpts) -> Release | None:
    year, _, half = (conf.nova.version or "").partition(".")
    return (int(year), int(half)) if year else None
