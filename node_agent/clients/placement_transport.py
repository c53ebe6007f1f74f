"""Carries keystoneauth's requests, with the agent's TLS set-up, deadlines and limits."""

import os
import ssl
from typing import Any

import requests
from keystoneauth1 import exceptions
from keystoneauth1.session import TCPKeepAliveAdapter

from node_agent.clients import deadlines, replies, tls
from node_agent.conf.placement_login import PlacementLogin
from node_agent.model.errors import BadInput

_CREDENTIAL_HEADERS = ("Authorization", "X-Auth-Token")
_TLS_VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}


class PlacementTransport(TCPKeepAliveAdapter):
    """The adapter for every request to Keystone and Placement."""

    def __init__(self, login: PlacementLogin) -> None:
        super().__init__()
        deadlines.enforce(self.poolmanager)
        self._login = login
        self._sent = dict.fromkeys(_CREDENTIAL_HEADERS, "")
        self._context: tuple[object, ssl.SSLContext] | None = None

    @property
    def secrets(self) -> list[str]:
        """The configured secrets and the latest tokens, which a server's error could repeat."""
        return [*self._login.secrets, *self._sent.values()]

    def send(  # type: ignore[override]
        self, request: requests.PreparedRequest, stream: bool = False, **arguments: Any
    ) -> requests.Response:
        for name in _CREDENTIAL_HEADERS:
            if value := request.headers.get(name):
                self._sent[name] = str(value).removeprefix("Basic ").removeprefix("Bearer ")
        try:
            response = super().send(request, stream, **arguments)
        except requests.exceptions.SSLError:
            self._context = None  # The system's store may have been corrected by the next try.
            raise
        if not stream or response.is_redirect:  # requests would read these without a limit.
            with response:
                response._content = replies.read_json(response.iter_content(replies.CHUNK_BYTES))
        is_discovery = request.method == "GET" and not stream
        if is_discovery and response.status_code == 401:
            # keystoneauth would log in to ask again, and wait for ever for the lock that it holds.
            raise exceptions.DiscoveryFailure("its version document needs a login")
        return response

    def proxy_manager_for(self, proxy: str, **arguments: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **arguments)
        deadlines.enforce(manager)
        return manager

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        if host["scheme"] != "https":
            return host, {}
        context = self._current_context(verify, cert)
        return host, {"ssl_context": context, "cert_reqs": context.verify_mode}

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Leave verification to the context. requests would add certifi's bundle to it."""

    def _current_context(self, verify: bool | str, cert: Any) -> ssl.SSLContext:
        """Return the TLS context, which is built again when one of its files has been replaced."""
        cert_file, key_file = cert if isinstance(cert, tuple) else (cert, None)
        paths = (verify if isinstance(verify, str) else None, cert_file, key_file)
        key = verify, [os.path.getmtime(each) for each in paths if each and os.path.exists(each)]
        if (known := self._context) and known[0] == key:
            return known[1]
        try:
            context = tls.client_context(*paths, verify=bool(verify))
            if self._login.tls_ciphers:
                context.set_ciphers(self._login.tls_ciphers)
        except tls.TlsFileError as error:
            remedy = "Check cafile, certfile and keyfile in [placement]."
            cause = f"Cannot set up TLS for Placement: {error}"
            raise BadInput("BadConfiguration", cause, remedy) from None
        except ssl.SSLError:
            cause = "[placement] tls_ciphers selects no cipher"
            raise BadInput("BadConfiguration", cause, "See `openssl ciphers`.") from None
        if self._login.tls_min_version:
            context.minimum_version = _TLS_VERSIONS[self._login.tls_min_version]
        self._context = key, context
        return context
