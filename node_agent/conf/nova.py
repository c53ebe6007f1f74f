"""The [nova] group."""

from node_agent.conf.group import Group, items, text
from node_agent.model.nova import Release

USUAL_FILES = ("/etc/nova/nova.conf", "/etc/nova/nova-compute.conf")
USUAL_FOLDERS = ("/etc/nova/nova.conf.d", "/etc/nova/nova-compute.conf.d")


class NovaOptions(Group, section="nova"):
    """Where nova-compute's configuration is, and which release it is."""

    config_files: tuple[str, ...] | None = items(
        "nova-compute's configuration files and folders, in the order that it reads them. By "
        f"default, those of {', '.join(USUAL_FOLDERS + USUAL_FILES)} that exist, and none under "
        "a sysroot. With no files, the agent assumes that Nova does not run here.",
        default=None,
        mutable=True,
    )
    version: str | None = text(
        "The release of Nova and Placement, such as 2025.1. `generate` omits whatever needs a "
        "newer release. From 2025.2, a fence also reserves what guests are using.",
        regex=r"^(20[0-9]{2}\.[12])?$",
        mutable=True,
    )
    endpoint: str | None = text(
        "Nova's API, from which `explain --flavor` reads a flavor with the credentials in "
        "[placement]. By default, the one in Keystone's catalog.",
        regex=r"^(https?://[^@\s]+)?$",
    )
    other_aliases: tuple[str, ...] = items(
        "PCI aliases that are meant for other hosts, and so need not match a device here.",
        mutable=True,
    )

    @property
    def release(self) -> Release | None:
        year, _, half = (self.version or "").partition(".")
        return (int(year), int(half)) if year else None
