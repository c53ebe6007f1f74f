"""The [nova] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option
from node_agent.model.nova import Release

USUAL_FILES = (
    "/etc/nova/nova.conf",
    "/etc/nova/nova-compute.conf",
    "/etc/nova/nova.conf.d",
    "/etc/nova/nova-compute.conf.d",
)


class NovaOptions(Group, section="nova"):
    """Where nova-compute's configuration is, and which release it is."""

    config_files: tuple[str, ...] | None = option(
        cfg.ListOpt,
        mutable=True,
        help="nova-compute's own configuration files and folders, in its order. By default "
        f"those of {', '.join(USUAL_FILES)} that exist, and none under a sysroot. With none, "
        "there is no Nova.",
    )
    version: str | None = option(
        cfg.StrOpt,
        regex=r"^(20[0-9]{2}\.[12])?$",
        mutable=True,
        help="Nova's release, such as 2025.1. What needs a newer one is not generated.",
    )
    other_aliases: tuple[str, ...] = option(
        cfg.ListOpt,
        default=[],
        mutable=True,
        help="PCI aliases that are meant for other hosts' devices, and need match none here.",
    )

    @property
    def release(self) -> Release | None:
        year, _, half = (self.version or "").partition(".")
        return (int(year), int(half)) if year else None
