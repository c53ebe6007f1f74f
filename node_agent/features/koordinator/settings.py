"""The [koordinator] group."""

from node_agent.conf.group import Group, flag


class KoordinatorOptions(Group, section="koordinator"):
    """Whether the Device object is published."""

    enabled: bool = flag(
        "Publish this node's Device object, with the credentials of [kubernetes].", default=False
    )
