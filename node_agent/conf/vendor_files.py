"""The [vendor_files] group."""

from oslo_config import cfg

GROUP = "vendor_files"
OPTIONS = [
    cfg.StrOpt(
        "directory",
        help="A folder in which vendors describe their devices in JSON, as Koordinator's "
        "/var/run/koordlet/xpu-device-infos.",
    ),
]
