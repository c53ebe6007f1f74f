"""keystoneauth's options in [placement]. keystoneauth is slow to import, so that is deferred."""

from typing import TYPE_CHECKING, NamedTuple

from oslo_config import cfg

from node_agent import __version__
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

if TYPE_CHECKING:
    from keystoneauth1.session import Session
    from openstack.config.cloud_region import CloudRegion

GROUP = "placement"
CHECK_CREDENTIALS = "Check the credentials in [placement]; they need the service or admin role."
# A login can take two timeouts, and a command must give up on all its servers within 30 s.
_TIMEOUT_SECONDS = 5


class PlacementLogin(NamedTuple):
    """An authenticating session, the region whose catalog names Placement, and a timeout."""

    session: "Session"
    region: "CloudRegion"
    timeout: float


def client_options() -> list[cfg.Opt]:
    """Return keystoneauth's session and adapter options."""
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


def log_in(conf: cfg.ConfigOpts) -> PlacementLogin:
    """Build the session. It does not contact Keystone until its first request."""
    from keystoneauth1 import exceptions, loading
    from openstack.config import cloud_region

    if not conf.placement.timeout or conf.placement.timeout <= 0:
        remedy = "Set it to a number of seconds above 0."
        raise BadInput("BadConfiguration", "[placement] timeout is not positive", remedy)
    try:
        auth = loading.load_auth_from_conf_options(conf, GROUP)
    except (exceptions.AuthPluginException, exceptions.ClientException) as error:
        cause = f"[placement] is incomplete: {one_line(str(error))}"
        raise BadInput("BadConfiguration", cause, CHECK_CREDENTIALS) from None
    session = loading.load_session_from_conf_options(
        conf, GROUP, auth=auth, app_name="node-agent", app_version=__version__
    )
    region = cloud_region.from_conf(conf, session, service_types=["placement"])
    return PlacementLogin(session, region, conf.placement.timeout)
