"""The [placement] group."""

from oslo_config import cfg

from node_agent.model.errors import BadInput

GROUP = "placement"
OPTIONS = [
    cfg.BoolOpt("enabled", default=True, help="Publish to Placement."),
    cfg.StrOpt(
        "owner",
        default="nova",
        choices=[
            ("nova", "nova-compute builds the provider tree; the agent keeps its GPU traits."),
            ("agent", "No nova-compute runs here; the agent builds the whole tree."),
        ],
        help="Who creates this host's providers.",
    ),
    cfg.StrOpt(
        "root_provider",
        max_length=200,
        help="The root provider's name, where it is not [DEFAULT] host.",
    ),
    cfg.StrOpt(
        "root_uuid",
        regex=r"^([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})?$",
        help="With owner = agent, the UUID for a new root provider. Nova can take the tree "
        "over later only if this is the UUID in its compute_id file.",
    ),
    cfg.ListOpt(
        "mdev_types",
        default=[],
        mutable=True,
        help="With owner = agent, the mdev types to offer, such as nvidia-746. A card that has "
        "no mdev yet carries the first of them that it supports.",
    ),
]

# A login can take two of these, and a command must give up on all its servers within 30 s.
_TIMEOUT_SECONDS = 5


def client_options() -> list[cfg.Opt]:
    """keystoneauth's session and adapter options. Only a command that syncs imports it."""
    from keystoneauth1 import loading

    options: list[cfg.Opt] = [
        *loading.get_session_conf_options(),
        *loading.get_adapter_conf_options(include_deprecated=False),
    ]
    cfg.set_defaults(
        options,
        timeout=_TIMEOUT_SECONDS,
        service_type="placement",
        valid_interfaces=["internal", "public"],
    )
    return options


def sample_auth_options() -> list[cfg.Opt]:
    from keystoneauth1 import loading

    return [
        *loading.get_auth_common_conf_options(),
        *loading.get_auth_plugin_conf_options("password"),
    ]


def register_client_opts(conf: cfg.ConfigOpts) -> None:
    from keystoneauth1 import exceptions, loading

    conf.register_opts(client_options(), group=GROUP)
    loading.register_auth_conf_options(conf, GROUP)
    section = conf[GROUP].auth_section or GROUP
    auth_type = conf[section].auth_type
    remedy = (
        f"Give [{section}] the credentials as in nova.conf (auth_type = password, auth_url, "
        f"username and so on), or set [{GROUP}] enabled = false."
    )
    if not auth_type:
        raise BadInput("BadConfiguration", f"[{section}] auth_type is not set", remedy)
    try:
        conf.register_opts(loading.get_auth_plugin_conf_options(auth_type), group=section)
    except exceptions.NoMatchingPlugin:
        cause = f"[{section}] auth_type {auth_type!r} is not a keystoneauth plugin"
        raise BadInput("BadConfiguration", cause, remedy) from None
