"""The [vendor_files] group."""

from node_agent.conf.group import Group, text


class VendorFileOptions(Group, section="vendor_files"):
    """Where the vendors' device files are."""

    directory: str | None = text(
        "A folder in which vendors describe their devices in JSON, such as Koordinator's "
        "/var/run/koordlet/xpu-device-infos."
    )
