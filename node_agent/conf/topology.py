"""The [topology] group."""

from oslo_config import cfg

GROUP = "topology"
OPTIONS = [
    cfg.StrOpt(
        "nvlink_file",
        mutable=True,
        help="Saved output of `nvidia-smi topo -m`, for the NVLinks, which sysfs does not show.",
    ),
]
