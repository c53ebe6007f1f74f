"""Sends authenticated requests to Placement, and turns its failures into AgentErrors."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import requests
from keystoneauth1 import exceptions

from node_agent.clients import replies
from node_agent.clients.failures import is_hang_up, network_cause, parse_reply, retry_read
from node_agent.clients.pace import Pace
from node_agent.clients.placement_transport import PlacementTransport
from node_agent.conf.placement_login import CHECK_CREDENTIALS, PlacementLogin
from node_agent.model.errors import (
    AgentError,
    BadInput,
    ConnectionClosed,
    Refused,
    Stale,
    Unreachable,
)
from node_agent.model.text import one_line, without_credentials, without_secrets

LOG = logging.getLogger(__name__)

# Reserving a whole inventory needs 1.26, which openstacksdk's typed resources do not reach.
MICROVERSION = "1.39"

_HEADERS = {"Accept": "application/json", "OpenStack-API-Version": f"placement {MICROVERSION}"}
_OTHER_SERVER = "another kind of server answers"


class _Error(msgspec.Struct):
    detail: str


class _Errors(msgspec.Struct):
    errors: list[_Error]


class PlacementSession:
    """A keystoneauth session with the Placement endpoint, which it looks up on first use."""

    def __init__(self, login: PlacementLogin, pace: Pace) -> None:
        self._pace = pace
        self._session = login.session
        self._catalog = login.catalog
        self._transport = PlacementTransport(login)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, self._transport)
        self._auth = self._session.auth
        self._endpoint: str | None = None

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: dict[str, str] | None = None,
        allow: tuple[int, ...] = (),
    ) -> Any:
        """Return the reply's JSON, or None for an empty reply or a status in `allow`."""
        response, content = self._exchange(method, path, allow, json=body, params=params)
        if response.status_code in allow or (method != "GET" and not content):
            return None
        return _parse(response, content)

    def read_dated(
        self, path: str, params: dict[str, str], allow: tuple[int, ...]
    ) -> tuple[Any, str | None]:
        """Return a GET's JSON as `request` does, and its Last-Modified header."""
        response, content = self._exchange("GET", path, allow, params=params)
        document = None if response.status_code in allow else _parse(response, content)
        return document, response.headers.get("Last-Modified")

    def status(self, method: str, path: str) -> int:
        return self._exchange(method, path, ())[0].status_code

    def stream(self, path: str) -> Iterator[bytes]:
        with self._translating(), self._send("GET", path) as response:
            if response.status_code >= 300:
                self._check("GET", path, response, _read(response), ())
            yield from response.iter_content(replies.CHUNK_BYTES)

    def _exchange(
        self, method: str, path: str, allow: tuple[int, ...], **arguments: Any
    ) -> tuple[requests.Response, bytes]:
        def send() -> tuple[requests.Response, bytes]:
            with (
                self._pace.request(),
                self._translating(),
                self._send(method, path, **arguments) as response,
            ):
                return response, _read(response)

        response, content = retry_read(method, send)
        self._check(method, path, response, content, allow)
        return response, content

    def _check(
        self,
        method: str,
        path: str,
        response: requests.Response,
        content: bytes,
        allow: tuple[int, ...],
    ) -> None:
        status = response.status_code
        if status < 300:
            return
        detail = _detail(content)
        if status == 404 and not _is_about(path, detail):
            self._endpoint = None
            if detail:
                raise _unreachable(_origin(response), "the endpoint's path leads to a 404")
            raise _unreachable(_origin(response), f"{_OTHER_SERVER} 404")
        if status not in allow:
            raise _failure(f"{method} {path}", response, self._shown(detail or response.reason))

    def _send(self, method: str, path: str, **arguments: Any) -> requests.Response:
        try:
            response = self._session.request(
                self._find_endpoint().rstrip("/") + path,
                method,
                headers=dict(_HEADERS),
                raise_exc=False,
                stream=True,
                log=False,  # Logging would read the body, however large.
                **arguments,
            )
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            # keystoneauth takes the shape of Keystone's answers on trust.
            self._forget()
            raise _unreachable(self._address(), _OTHER_SERVER) from None
        LOG.debug("Placement answers %s %s with %d", method, path, response.status_code)
        return response

    def _find_endpoint(self) -> str:
        # No version is asked for, since version discovery hides why a server is unreachable.
        catalog = self._catalog
        endpoint = self._endpoint or catalog.placement_endpoint
        self._endpoint = endpoint = endpoint or self._session.get_endpoint(
            service_type="placement",
            service_name=catalog.placement_name,
            interface=catalog.interface,
            region_name=catalog.region_name,
        )
        if not endpoint:
            raise exceptions.EndpointNotFound("the catalog has no such endpoint")
        return endpoint

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.Unauthorized, exceptions.Forbidden, exceptions.BadRequest) as error:
            reason = self._shown(error.message)
            cause = f"Keystone refused the login with {error.http_status}: {reason}"
            raise BadInput("PlacementDenied", cause, CHECK_CREDENTIALS) from None
        except exceptions.DiscoveryFailure as error:
            raise _unreachable(self._address(error), "Keystone does not answer there") from None
        except (exceptions.CatalogException, exceptions.AuthorizationFailure) as error:
            self._forget()
            remedy = "Check region_name, valid_interfaces and the project in [placement]."
            cause = f"Cannot find Placement's endpoint through Keystone: {self._shown(str(error))}"
            raise BadInput("PlacementNotInCatalog", cause, remedy) from None
        except (exceptions.ClientException, requests.RequestException, OSError) as error:
            self._endpoint = None
            cause = self._shown(network_cause(error, self._transport.secrets))
            kind = ConnectionClosed if is_hang_up(error) else Unreachable
            raise _unreachable(self._address(error), cause, kind) from None

    def _forget(self) -> None:
        """Drop the endpoint and the token, since a corrected catalog needs a new token."""
        self._endpoint = None
        if self._auth:
            self._auth.invalidate()

    def _address(self, error: Exception | None = None) -> str:
        """Return the server that the error names, or else the configured one."""
        configured = getattr(self._auth, "auth_url", None) or getattr(self._auth, "endpoint", None)
        # An HTTP error's text is the server's own, so an address in it could be any.
        named = error.url if isinstance(error, exceptions.HttpError) else error
        text = without_credentials(f"{named} {configured}")
        found = re.search(r"https?://[^/?\s'\"]+", text)
        return found[0].rstrip(":.,") if found else "its endpoint"

    def _shown(self, text: str) -> str:
        """Remove secrets, and the request ids and object addresses that differ each time."""
        text = without_secrets(text, self._transport.secrets)
        return one_line(re.sub(r"\s?\(Request-ID: [^)]{0,99}\)| at 0x[0-9a-f]+", "", text), 300)


def _read(response: requests.Response) -> bytes:
    return replies.read_json(response.iter_content(replies.CHUNK_BYTES))


def _parse(response: requests.Response, content: bytes) -> Any:
    address = _origin(response)
    return parse_reply(content, lambda: _unreachable(address, _OTHER_SERVER))


def _detail(content: bytes) -> str | None:
    """Return the explanation in an error of Placement's, or None for any other body."""
    try:
        detail = msgspec.json.decode(content, type=_Errors).errors[0].detail
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError):
        return None
    return detail.split("\n\n", 1)[-1]  # The first paragraph only restates the status.


def _is_about(path: str, detail: str | None) -> bool:
    """Whether a 404 names the provider or consumer that is missing, as Placement's own does."""
    subject = path.split("/")[2:3]
    return bool(detail and subject and subject[0] in detail and path not in detail)


def _failure(request: str, response: requests.Response, detail: str) -> AgentError:
    status = response.status_code
    if status == 429 or status >= 500:
        outage = _unreachable(_origin(response), f"it answers {status}")
        outage.retry_after = replies.retry_after(response.headers.get("Retry-After"))
        return outage
    cause = f"Placement answered {request} with {status}: {detail}"
    if status in (401, 403):
        return BadInput("PlacementDenied", cause, CHECK_CREDENTIALS)
    if status == 406:
        return Refused("PlacementTooOld", cause, f"The agent needs microversion {MICROVERSION}.")
    gone = "No such trait" in detail or "Unknown resource class" in detail or "parent" in detail
    if status in (404, 409) or (status == 400 and gone):
        remedy = "Find out what else writes to this host's providers, or uses their names."
        return Stale("PlacementConflict", cause, remedy)
    return Refused("PlacementRefused", cause, "Check [placement] and [DEFAULT] host.")


def _origin(response: requests.Response) -> str:
    return "/".join(without_credentials(response.url).partition("?")[0].split("/")[:3])


def _unreachable(address: str, cause: str, kind: type[Unreachable] = Unreachable) -> Unreachable:
    return kind(
        "PlacementUnreachable",
        f"Placement cannot be reached through {address} ({cause})",
        "Check the network, and the addresses in [placement].",
    )
