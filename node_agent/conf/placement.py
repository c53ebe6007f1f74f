"""The [placement] group."""

from oslo_config import cfg

from node_agent.conf.group import Group, option


class PlacementOptions(Group, section="placement"):
    """Who owns this host's providers. keystoneauth's options are in placement_login.py."""

    enabled: bool = option(cfg.BoolOpt, default=True, help="Publish to Placement.")
    owner: str = option(
        cfg.StrOpt,
        default="nova",
        choices=[
            ("nova", "nova-compute builds the provider tree; the agent keeps its GPU traits."),
            ("agent", "No nova-compute runs here; the agent builds the whole tree."),
        ],
        help="Who creates this host's providers.",
    )
    root_provider: str | None = option(
        cfg.StrOpt,
        max_length=200,
        help="The root provider's name, where it is not [DEFAULT] host.",
    )
    root_uuid: str | None = option(
        cfg.StrOpt,
        regex=r"^([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$",
        help="With owner = agent, the UUID for a new root provider. Nova can take the tree "
        "over later only if this is the UUID in its compute_id file.",
    )
    mdev_types: tuple[str, ...] = option(
        cfg.ListOpt,
        default=[],
        mutable=True,
        help="With owner = agent, the mdev types to offer, such as nvidia-746. A card that has "
        "no mdev yet carries the first of them that it supports.",
    )

    @property
    def builds_tree(self) -> bool:
        """Whether the agent creates the providers, and not nova-compute."""
        return self.owner == "agent"
