"""The [placement] group."""

from node_agent.conf.group import Group, flag, items, seconds, text


class PlacementOptions(Group, section="placement"):
    """Who owns this host's providers. keystoneauth's options are in placement_login.py."""

    enabled: bool = flag("Publish to Placement.", default=True)
    owner: str = text(
        "Who creates this host's providers.",
        default="nova",
        choices=[
            ("nova", "nova-compute builds the provider tree; the agent keeps its GPU traits."),
            ("agent", "No nova-compute runs here; the agent builds the whole tree."),
        ],
    )
    root_provider: str | None = text(
        "The root provider's name, if it differs from [DEFAULT] host.", max_length=200
    )
    root_uuid: str | None = text(
        "With owner = agent, the UUID for a new root provider. Nova can take the tree "
        "over later only if this is the UUID in its compute_id file.",
        regex=r"^([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$",
    )
    mdev_types: tuple[str, ...] = items(
        "With owner = agent, the mdev types to offer, such as nvidia-746. A card that has no mdev "
        "yet is offered with the first of them that it supports.",
        mutable=True,
    )
    start_spread: float = seconds(
        "The service waits for a random time of up to this many seconds before its first request, "
        "so that hosts which start together do not all ask at once. A fence, a card that awaits "
        "cleaning or a command ends the wait, and it never exceeds [discovery] interval. A host's "
        "very first sync waits for multiples of it while Placement answers slowly.",
        default=30,
        min=0,
        max=600,
    )

    @property
    def builds_tree(self) -> bool:
        """Whether the agent, rather than nova-compute, creates the providers."""
        return self.owner == "agent"
