"""The API server's address, the credentials for it, and a connection pool that trusts its CA."""

import urllib3
from kubernetes import client, config

from node_agent import __version__
from node_agent.clients import deadlines, kubeconfig, tls
from node_agent.conf import credentials
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line, without_credentials


class KubernetesLogin:
    """What a kubeconfig, or else the pod's service account, gave when it was loaded."""

    def __init__(self, path: str | None, key_folder: str) -> None:
        self._path = path
        self._settings = settings = client.Configuration()
        self.secrets: list[str] = []
        """The latest token, which a server's error could repeat."""
        try:
            if path:
                kubeconfig.load(path, settings, key_folder)
            else:
                config.load_incluster_config(client_configuration=settings)
            self._check_server()
            self.server = without_credentials(settings.host).partition("?")[0]
            self.pool = self._make_pool()
        except (kubeconfig.KubeconfigError, tls.TlsFileError) as error:
            raise self._unusable(str(error)) from None
        except (config.ConfigException, OSError, UnicodeError):
            cause = "[kubernetes] kubeconfig is not set, and the agent is not in a pod"
            raise _bad_configuration(cause) from None
        self.headers()

    def headers(self) -> dict[str, str]:
        """Return the headers of every request. The library renews a token that has expired."""
        headers = {"Accept": "application/json", "User-Agent": f"node-agent/{__version__}"}
        for each in self._settings.auth_settings().values():
            if each["value"]:
                scheme, _, token = each["value"].partition(" ")
                try:
                    self.secrets = [token := credentials.check_token(token)]
                except ValueError as error:
                    raise self._unusable(f"its token is wrong: {error}") from None
                headers[each["key"]] = f"{scheme} {token}"
        return headers

    def _make_pool(self) -> urllib3.PoolManager:
        settings = self._settings
        try:
            pool: urllib3.PoolManager = client.rest.RESTClientObject(settings).pool_manager
        except Exception:  # The library's error quotes the proxy's address.
            raise self._unusable("its proxy-url, or the environment's proxy, is wrong") from None
        deadlines.enforce(pool)
        if self.server.lower().startswith("https"):
            context = tls.client_context(
                settings.ssl_ca_cert, settings.cert_file, settings.key_file, settings.verify_ssl
            )
            pool.connection_pool_kw.update(ssl_context=context, cert_file=None, key_file=None)
        return pool

    def _check_server(self) -> None:
        try:
            credentials.check_address(self._settings.host)
        except ValueError as error:
            raise self._unusable(f"its server is wrong: {error}") from None

    def _unusable(self, problem: str) -> BadInput:
        source = f"the kubeconfig {self._path}" if self._path else "the pod's service account"
        return _bad_configuration(f"Cannot use {source}: {problem}")


def _bad_configuration(cause: str) -> BadInput:
    remedy = "Name a working one in [kubernetes] kubeconfig, or set enabled = false there."
    return BadInput("BadConfiguration", one_line(cause), remedy)
