"""Reads a flavor from Nova's API, with the credentials in [placement] or the environment."""

import math
from collections.abc import Iterator

import msgspec
import requests
from keystoneauth1 import exceptions

from node_agent.clients import replies
from node_agent.clients.failures import network_cause
from node_agent.clients.placement_transport import PlacementTransport
from node_agent.conf import placement_login
from node_agent.conf.settings import Settings
from node_agent.features.fleet.policy.request import Flavor
from node_agent.model.errors import AgentError, BadInput, Unreachable
from node_agent.model.text import nearest, one_line

# From this microversion on, a flavor comes with its extra specs.
_HEADERS = {"Accept": "application/json", "OpenStack-API-Version": "compute 2.61"}
_PAGE_SIZE, _MOST_PAGES = 200, 100
_INSTEAD = "or give its extra specs with --property KEY=VALUE."


class _Listed(msgspec.Struct):
    id: str
    name: str
    vcpus: int
    ram: int
    extra_specs: dict[str, str] | None = None
    disk: int = 0
    ephemeral: int = msgspec.field(default=0, name="OS-FLV-EXT-DATA:ephemeral")
    swap: int | str = 0
    """It is in MiB, and an empty text for none."""

    def flavor(self) -> Flavor:
        swap_gb = math.ceil(self.swap / 1024) if isinstance(self.swap, int) else 0
        return Flavor(
            self.extra_specs or {}, self.vcpus, self.ram, self.disk + self.ephemeral + swap_gb
        )


class _Page(msgspec.Struct):
    flavors: list[_Listed]
    flavors_links: list[object] = []


def has_credentials(settings: Settings) -> bool:
    return settings.placement_login is not None or placement_login.has_client_login()


def find(settings: Settings, name: str) -> Flavor:
    """Return the flavor that has this name or id."""
    names = []
    for each in _all(settings, one_line(name)):
        if name in (each.name, each.id):
            if each.extra_specs is None:
                cause = f"Nova does not show these credentials the extra specs of {one_line(name)}"
                raise BadInput("NovaDenied", cause, f"Give them the reader role, {_INSTEAD}")
            return each.flavor()
        names.append(one_line(each.name))
    remedy = nearest(name, names) or "See `openstack flavor list --all`."
    raise BadInput("NoSuchFlavor", f"Nova has no flavor {one_line(name)}", remedy)


def every(settings: Settings) -> list[tuple[str, Flavor]]:
    """Return every flavor with its name."""
    listed = list(_all(settings, "list"))
    if listed and all(each.extra_specs is None for each in listed):
        cause = "Nova does not show these credentials the flavors' extra specs"
        raise BadInput("NovaDenied", cause, "Give them the reader role.")
    return [(one_line(each.name, 255), each.flavor()) for each in listed]


def _all(settings: Settings, wanted: str) -> Iterator[_Listed]:
    def no_nova(cause: str) -> AgentError:
        remedy = f"Check the credentials in [placement] and [nova] endpoint, {_INSTEAD}"
        return BadInput("NovaNotFound", f"The flavor {wanted} cannot be read: {cause}", remedy)

    if not has_credentials(settings):
        raise no_nova("there are no credentials for OpenStack")
    login = (settings.placement_login or placement_login.log_in_as_client)()
    session, transport = login.session, PlacementTransport(login)
    for scheme in ("http://", "https://"):
        session.mount(scheme, transport)
    try:
        endpoint = _endpoint(settings, login)
        if not endpoint:
            raise no_nova("Keystone's catalog has no Nova")
        url = f"{endpoint.rstrip('/')}/flavors/detail"
        query: dict[str, object] = {"is_public": "None", "limit": _PAGE_SIZE}
        for _ in range(_MOST_PAGES):
            with session.get(
                url, params=query, headers=dict(_HEADERS), raise_exc=False, stream=True, log=False
            ) as reply:
                if reply.status_code >= 500:
                    raise _unreachable(f"it answers {reply.status_code}")
                if reply.status_code != 200:
                    raise no_nova(f"the endpoint answers {reply.status_code}")
                body = replies.read_json(reply.iter_content(replies.CHUNK_BYTES))
            page = msgspec.json.decode(body, type=_Page)
            yield from page.flavors
            if not (page.flavors and page.flavors_links):
                return
            query["marker"] = page.flavors[-1].id
    except (exceptions.Unauthorized, exceptions.Forbidden, exceptions.CatalogException):
        raise no_nova("Keystone refuses the login, or has no Nova in its catalog") from None
    except (exceptions.ClientException, requests.RequestException, OSError) as error:
        raise _unreachable(network_cause(error, transport.secrets)) from None
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
    ):
        raise no_nova("another kind of server answers") from None


def _endpoint(settings: Settings, login: placement_login.PlacementLogin) -> str | None:
    named = settings.nova.endpoint or login.catalog.compute_endpoint
    return named or login.session.get_endpoint(
        service_type="compute",
        interface=login.catalog.interface,
        region_name=login.catalog.region_name,
    )


def _unreachable(cause: str) -> AgentError:
    remedy = f"Check the network and [nova] endpoint, {_INSTEAD}"
    return Unreachable("NovaUnreachable", f"Nova cannot be reached ({cause})", remedy)
