"""The [nova] group."""

import shlex

from oslo_config import cfg

from node_agent.conf.group import Group, flag, integer, items, option, seconds, text
from node_agent.conf.types import Parsed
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
        "Nova's API, from which `explain` and `report` read flavors with the credentials in "
        "[placement]. By default, the one in Keystone's catalog.",
        regex=r"^(https?://[^@\s]+)?$",
    )
    zone: str | None = text(
        "The host's availability zone, for `node-agent status`. Guests are planned to move only "
        "within a zone. In a cluster, the Hypervisor's label topology.kubernetes.io/zone says it.",
        mutable=True,
    )
    other_aliases: tuple[str, ...] = items(
        "PCI aliases that are meant for other hosts, and so need not match a device here.",
        mutable=True,
    )

    skips_hypervisor_version_check: bool = flag(
        "Whether Nova's conductors have [workarounds] skip_hypervisor_version_check_on_lm. A guest "
        "may then be planned live to a host with an older hypervisor.",
        default=False,
        mutable=True,
    )

    managed_file: str | None = text(
        "The one file of nova-compute's that the agent may write, such as "
        "/etc/nova/nova.conf.d/gpu.conf. With it and restart_command, the agent brings Nova along "
        "when a layout changes a card.",
        regex=r"^(/.*)?$",
    )
    restart_command: tuple[str, ...] | None = option(
        cfg.Opt,
        type=Parsed(lambda line: tuple(shlex.split(line))),
        help="The command that restarts nova-compute, such as `systemctl restart nova-compute`. It "
        "is run without a shell.",
        mutable=True,
    )
    restart_timeout: float = seconds(
        "Seconds that the host may take to get quiet, that restart_command may take, and that Nova "
        "may then take to report the cards.",
        default=300,
        max=3600,
        mutable=True,
    )
    max_restarts: int = integer(
        "How many hosts of the cluster may restart nova-compute at a time. A host that has failed "
        "counts until it is mended. Give every host the same number.",
        default=3,
        min=1,
        mutable=True,
    )

    @property
    def release(self) -> Release | None:
        year, _, half = (self.version or "").partition(".")
        return (int(year), int(half)) if year else None
