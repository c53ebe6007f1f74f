"""The [koordinator] group."""

from oslo_config import cfg

GROUP = "koordinator"
OPTIONS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="Publish this node's Device object, with the credentials of [kubernetes].",
    ),
]
