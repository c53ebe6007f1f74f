"""The [vendor_files] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option


class VendorFileOptions(Group, section="vendor_files"):
    """Where the vendors' device files are."""

    directory: str | None = option(
        cfg.StrOpt,
        help="A folder in which vendors describe their devices in JSON, as Koordinator's "
        "/var/run/koordlet/xpu-device-infos.",
    )
