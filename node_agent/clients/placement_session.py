"""Sends authenticated requests to Placement, and turns its failures into AgentErrors."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import requests
from keystoneauth1 import exceptions

from node_agent.clients import replies
from node_agent.clients.failures import network_cause, parse_reply
from node_agent.conf.placement_login import CHECK_CREDENTIALS, PlacementLogin
from node_agent.model.errors import BadInput, Refused, Stale, Unreachable
from node_agent.model.text import one_line

# Reserving a whole inventory needs 1.26, which openstacksdk's typed resources do not reach.
MICROVERSION = "1.39"

_HEADERS = {"Accept": "application/json", "OpenStack-API-Version": f"placement {MICROVERSION}"}


class PlacementSession:
    """A keystoneauth session with the Placement endpoint, which it looks up on first use."""

    def __init__(self, login: PlacementLogin) -> None:
        self._session, self._region, self._timeout = login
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
        address = _origin(response)
        return parse_reply(content, lambda: _unreachable(address, "another kind of server answers"))

    def status(self, method: str, path: str) -> int:
        return self._exchange(method, path, ())[0].status_code

    def stream(self, path: str) -> Iterator[bytes]:
        with self._translating(), self._send("GET", path) as response:
            if response.status_code >= 300:
                _check(f"GET {path}", response, self._read(response))
            yield from response.iter_content(replies.CHUNK_BYTES)

    def _exchange(
        self, method: str, path: str, allow: tuple[int, ...], **arguments: Any
    ) -> tuple[requests.Response, bytes]:
        with self._translating(), self._send(method, path, **arguments) as response:
            content = self._read(response)
        if response.status_code not in allow:
            _check(f"{method} {path}", response, content)
        return response, content

    def _read(self, response: requests.Response) -> bytes:
        return replies.read_body(response.iter_content(replies.CHUNK_BYTES), self._timeout)

    def _send(self, method: str, path: str, **arguments: Any) -> requests.Response:
        # The SDK's proxy is avoided, since its version discovery hides why a server is unreachable.
        self._endpoint = endpoint = self._endpoint or self._region.get_session_endpoint("placement")
        if not endpoint:
            raise exceptions.EndpointNotFound("the catalog has no such endpoint")
        return self._session.request(
            endpoint.rstrip("/") + path,
            method,
            headers=dict(_HEADERS),
            raise_exc=False,
            stream=True,
            log=False,  # Logging would read the body, however large.
            **arguments,
        )

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.Unauthorized, exceptions.Forbidden, exceptions.BadRequest) as error:
            cause = f"Keystone refused the login with {error.http_status}: {_stable(error.message)}"
            raise BadInput("PlacementDenied", cause, CHECK_CREDENTIALS) from None
        except exceptions.DiscoveryFailure as error:
            raise _unreachable(self._address(error), "Keystone does not answer there") from None
        except (exceptions.CatalogException, exceptions.AuthorizationFailure) as error:
            self._forget()
            remedy = "Check region_name, valid_interfaces and the project in [placement]."
            cause = f"Cannot find Placement's endpoint through Keystone: {_stable(str(error))}"
            raise BadInput("PlacementNotInCatalog", cause, remedy) from None
        except (exceptions.ClientException, requests.RequestException, OSError) as error:
            self._endpoint = None
            raise _unreachable(self._address(error), _stable(network_cause(error))) from None

    def _forget(self) -> None:
        """Drop the endpoint and the token, since a corrected catalog needs a new token."""
        self._endpoint = None
        if self._auth:
            self._auth.invalidate()

    def _address(self, error: Exception) -> str:
        named = re.search(r"https?://[^/\s'\"]+", str(error))
        configured = getattr(self._auth, "auth_url", None) or getattr(self._auth, "endpoint", None)
        return named[0].rstrip(":.,") if named else str(configured)


def _check(request: str, response: requests.Response, content: bytes) -> None:
    status = response.status_code
    if status < 300:
        return
    if status == 429 or status >= 500:
        outage = _unreachable(_origin(response), f"it answers {status}")
        outage.retry_after = replies.retry_after(response.headers.get("Retry-After"))
        raise outage
    try:
        error = json.loads(content)["errors"][0]
        # The first paragraph only restates the status.
        detail = _stable(str(error["detail"]).split("\n\n", 1)[-1])
    except (ValueError, LookupError, TypeError):
        detail = response.reason
    cause = f"Placement answered {request} with {status}: {detail}"
    if status in (401, 403):
        raise BadInput("PlacementDenied", cause, CHECK_CREDENTIALS)
    if status == 406:
        raise Refused("PlacementTooOld", cause, f"The agent needs microversion {MICROVERSION}.")
    gone = "No such trait" in detail or "Unknown resource class" in detail or "parent" in detail
    if status in (404, 409) or (status == 400 and gone):
        remedy = "Find out what else writes to this host's providers, or uses their names."
        raise Stale("PlacementConflict", cause, remedy)
    raise Refused("PlacementRefused", cause, "Check [placement] and [DEFAULT] host.")


def _origin(response: requests.Response) -> str:
    return "/".join(response.url.split("/")[:3])


def _stable(text: str) -> str:
    """Remove request ids and object addresses, which differ each time."""
    return one_line(re.sub(r"\s*\(Request-ID: [^)]*\)| at 0x[0-9a-f]+", "", text), 300)


def _unreachable(address: str, cause: str) -> Unreachable:
    return Unreachable(
        "PlacementUnreachable",
        f"Placement cannot be reached through {address} ({cause})",
        "Check the network, and the addresses in [placement].",
    )
