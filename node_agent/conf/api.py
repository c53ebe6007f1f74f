"""The [api] group."""

import re
from typing import Any

from oslo_config import cfg, types

from node_agent.conf.group import Group, flag, option, text


def host_and_port(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{text!r} is not of the form 127.0.0.1:9415 or [::1]:9415")
    return found[1] or found[2], int(found[3])


class _Listener(types.String):
    def __call__(self, value: object) -> str:
        if address := super().__call__(value):
            host_and_port(address)
        return address


def listener(help: str, default: str | None = None) -> Any:
    """Declare an option that is HOST:PORT or empty."""
    return option(cfg.Opt, help=help, type=_Listener(), default=default)


class ApiOptions(Group, section="api"):
    """Where the service serves its HTTP API and its metrics."""

    enabled: bool = flag("Serve the HTTP API and the metrics.", default=True)
    socket: str | None = text(
        "The API's unix socket. The service's user and group may use it.",
        sample_default="$state_path/api.sock",
    )
    metrics_listen: str | None = listener(
        "HOST:PORT for only /metrics, /healthz and /readyz, in plain HTTP."
    )
    listen: str | None = listener("HOST:PORT for the whole API. It needs the three TLS options.")
    tls_cert_file: str | None = text("The server's certificate chain, as PEM.")
    tls_key_file: str | None = text("The server's private key, as PEM without a passphrase.")
    tls_client_ca_file: str | None = text(
        "The CA that signs client certificates, as PEM. Any client with such a certificate may "
        "fence this host's GPUs and decommission it."
    )
