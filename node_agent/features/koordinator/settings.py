"""The [koordinator] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option


class KoordinatorOptions(Group, section="koordinator"):
    """Whether the Device object is published."""

    enabled: bool = option(
        cfg.BoolOpt,
        default=False,
        help="Publish this node's Device object, with the credentials of [kubernetes].",
    )
