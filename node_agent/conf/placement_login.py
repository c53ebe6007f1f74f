"""keystoneauth's options in [placement]. keystoneauth is slow to import, so that is deferred."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oslo_config import cfg

from node_agent import __version__
from node_agent.conf import credentials
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

if TYPE_CHECKING:
    from keystoneauth1.session import Session

LOG = logging.getLogger(__name__)

GROUP = "placement"
PLUGIN_OPTIONS = ("auth_type", "auth_plugin", "auth_section")
OLDER_NAMES = ("tenant_id", "tenant_name", "user_name", "tenant-id", "tenant-name")
CHECK_CREDENTIALS = "Check the credentials in [placement]; they need the service or admin role."
# A login can take two timeouts, and a command must give up on all its servers within 30 s.
_TIMEOUT_SECONDS = 5
_LONGEST_TIMEOUT = 86400
_INTERFACES = {"public", "internal", "admin"}

_OWN_RETRIES = "the service retries with its own backoff, and a command gives up within 30 s"
_OWN_VERSION = "the agent always asks for the same microversion"
_UNUSED = {
    "connect_retries": _OWN_RETRIES,
    "connect_retry_delay": _OWN_RETRIES,
    "status_code_retries": _OWN_RETRIES,
    "status_code_retry_delay": _OWN_RETRIES,
    "retriable_status_codes": _OWN_RETRIES,
    "version": _OWN_VERSION,
    "min_version": _OWN_VERSION,
    "max_version": _OWN_VERSION,
    "service_type": "the agent always looks for the service type placement",
    "collect_timing": "the agent's metrics have the timings",
    "split_loggers": "keystoneauth's log is not kept, since it can hold credentials",
}
"""The options that a section copied from nova.conf may have, and why each has no effect."""


@dataclass(frozen=True, slots=True, repr=False)
class Catalog:
    """Which of the catalog's endpoints to use, and those that are given in their place."""

    interface: Sequence[str] | str | None
    region_name: str | None
    placement_name: str | None = None
    placement_endpoint: str | None = None
    compute_endpoint: str | None = None


@dataclass(frozen=True, slots=True, repr=False)
class PlacementLogin:
    """An authenticating session, where to find the services, and TLS options."""

    session: "Session"
    catalog: Catalog
    tls_ciphers: str | None
    tls_min_version: str | None
    secrets: tuple[str, ...]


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
    for each in options:
        if each.dest == "insecure":  # keystoneauth's own text says the opposite.
            each.help = "Do not verify the certificates of Keystone and Placement."
    return options


def sample_options() -> list[cfg.Opt]:
    """Return the options of a login by password, and the client's options that have an effect."""
    from keystoneauth1 import loading

    return [
        *loading.get_auth_common_conf_options(),
        *loading.get_auth_plugin_conf_options("password"),
        *(each for each in client_options() if each.dest not in _UNUSED),
    ]


def warn_of_unused(conf: cfg.ConfigOpts) -> None:
    for each in client_options():
        if each.dest in _UNUSED and conf[GROUP][each.dest] not in (each.default, None, ""):
            LOG.warning("[%s] %s has no effect: %s.", GROUP, each.dest, _UNUSED[each.dest])
    if conf[GROUP].keyfile and not conf[GROUP].certfile:
        LOG.warning("[%s] keyfile has no effect without certfile.", GROUP)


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
        cause = f"[{section}] auth_type is not a keystoneauth plugin"
        raise BadInput("BadConfiguration", cause, remedy) from None


def log_in(conf: cfg.ConfigOpts) -> PlacementLogin:
    """Build the session. It does not contact Keystone until its first request."""
    from keystoneauth1 import exceptions, loading

    options = conf[GROUP]
    if not 0 < (options.timeout or 0) <= _LONGEST_TIMEOUT:
        remedy = "Set it to a number of seconds above 0, and of at most a day."
        raise BadInput("BadConfiguration", "[placement] timeout is out of range", remedy)
    if not _INTERFACES.issuperset(options.valid_interfaces or ()):
        cause = "[placement] valid_interfaces has an unknown interface"
        raise BadInput("BadConfiguration", cause, "Choose from public, internal and admin.")
    login = conf[options.auth_section or GROUP]
    # A secret that an environment variable takes from a file ends in that file's newline.
    secrets = {
        name: value.strip() if name.endswith("token") else value.rstrip("\r\n")
        for name, value in login.items()
        if credentials.is_secret(name) and value
    }
    try:
        auth = loading.load_auth_from_conf_options(conf, GROUP, **secrets)
    except (exceptions.AuthPluginException, exceptions.ClientException) as error:
        cause = f"[placement] is incomplete: {one_line(str(error))}"
        raise BadInput("BadConfiguration", cause, CHECK_CREDENTIALS) from None
    session = loading.load_session_from_conf_options(
        conf,
        GROUP,
        auth=auth,
        app_name="node-agent",
        app_version=__version__,
        collect_timing=False,  # Its list of timings would grow for as long as the service runs.
        tls_ciphers=None,
        tls_min_version=None,
    )
    # openstacksdk would do no more than pass these on, and importing it takes 15 MiB.
    catalog = Catalog(
        options.valid_interfaces or None,
        options.region_name or None,
        options.service_name or None,
        options.endpoint_override or None,
    )
    in_addresses = (
        secret
        for name, value in (*login.items(), *options.items())
        if credentials.is_address(name) and value
        for secret in credentials.secrets_in(value)
    )
    hidden = (*secrets.values(), *in_addresses)
    return PlacementLogin(session, catalog, options.tls_ciphers, options.tls_min_version, hidden)


def has_client_login() -> bool:
    """Whether the environment has credentials for the `openstack` client."""
    return bool(os.environ.get("OS_CLOUD") or os.environ.get("OS_AUTH_URL"))


def log_in_as_client() -> PlacementLogin:
    """Build a session as the `openstack` client would, for a command at a desk."""
    import openstack.config
    from keystoneauth1 import exceptions
    from openstack.exceptions import SDKException

    try:
        region = openstack.config.get_cloud_region(app_name="node-agent", app_version=__version__)
        session = region.get_session()
    except (SDKException, exceptions.ClientException, exceptions.AuthPluginException) as error:
        cause = f"The OpenStack credentials in the environment are wrong ({type(error).__name__})"
        raise BadInput("BadConfiguration", cause, "Try `openstack flavor list`.") from None
    session.timeout = session.timeout or _TIMEOUT_SECONDS
    secrets = (str(v) for name, v in region.auth.items() if credentials.is_secret(name) and v)
    catalog = Catalog(
        region.get_interface("compute"),
        region.get_region_name("compute") or None,
        compute_endpoint=region.config.get("compute_endpoint_override"),
    )
    return PlacementLogin(session, catalog, None, None, tuple(secrets))
